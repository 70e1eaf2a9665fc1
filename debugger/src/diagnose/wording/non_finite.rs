//! A NaN or an Inf that did harm: its reason, and what there is to add about its past and its path.

use super::reason::{self, Words};
use super::terms;
use crate::diagnose::failure::{Failure, Hop, derivative_of};
use crate::diagnose::findings::non_finite::{AtOrigin, NonFinite};
use crate::diagnose::origin::cause::{Cause, Source};
use crate::diagnose::search::incident::{Incident, Severity};
use crate::node::traits_at;
use crate::words::{non_finite, number, ranks};
use crate::{Framework, Node};
use gradtape_kernels::Stats;
use gradtape_ops::aten;

pub fn hops(path: &[Hop<Option<Stats>>]) -> impl Iterator<Item = Hop> {
    let text = |holds: Option<Stats>| holds.map_or("unwritten memory".to_owned(), |stats| non_finite(&stats));
    path.iter().map(move |hop| Hop { place: hop.place.clone(), holds: text(hop.holds), guess: hop.guess })
}

/// Leads with what the derivative does, since nobody wrote a backward op.
fn in_derivative(node: &Node, said: Failure, framework: Framework) -> Failure {
    let Some(forward) = derivative_of(node).filter(|_| node.is_built_in_backward()) else { return said };
    let of_forward = || Some(traits_at(node.rank, node.site_facts().forward?));
    let derivative = node.autograd_node().map(aten::traits_of_node).or_else(of_forward).and_then(|it| it.derivative);
    let (lead, said) = match derivative.map(|derivative| terms::derivative(derivative, framework)) {
        Some((fact, advice)) => {
            let advice = node.is_written_by_user().then(|| advice.to_owned());
            (format!("The derivative of {forward} {fact}."), Failure { advice, ..said })
        }
        None => (format!("This op is part of the derivative of {forward}."), said),
    };
    let mut text = format!("{lead} {}", said.explanation);
    if node.grad {
        text += &format!(
            " With {}, backward is made of differentiable ops, which may lack the fused kernel's care for range.",
            terms::terms(framework).create_graph
        );
    }
    Failure { explanation: text, ..said }
}

impl AtOrigin<'_> {
    fn explain(&self, cause: &Cause) -> Failure {
        let (node, value, framework) = (&self.node, cause.origin.value, Framework::of(self.node.rank));
        let dtype = node.outputs[value.output].tensor.layout.dtype;
        let absent = self.absent.as_deref().map(|absent| (!absent.is_empty()).then(|| ranks(absent)));
        let absent = absent.unwrap_or(Some("the other ranks".to_owned()));
        let mut said = Words { node, kind: value.kind, dtype, framework, absent }.explain(&self.reason);
        if let Some((epsilon, dtype)) = self.vanished_epsilon {
            said.explanation +=
                &format!(" The {} that should have prevented that is itself 0 in {dtype}.", number(epsilon));
            let least = dtype.smallest_normal();
            said = said.advising(format!("keep these tensors in f32, or use an eps of at least {least:.0e}"));
        }
        if matches!(cause.origin.source, Source::Computed | Source::FromMask(_)) {
            said = in_derivative(node, said, framework);
        }
        let Some(last) = self.trend.last() else { return said };
        let (peak, step) = (number(last.peak), last.step);
        let Some(low) = self.growing_since else {
            said.explanation += &format!(" At step {step} its result reached {peak}.");
            return said;
        };
        let text = format!(
            "{} This is no accident of one batch: its result grew from {} at step {} to {peak} at step {step}.",
            said.explanation,
            number(low.peak),
            low.step
        );
        let advice = self
            .is_of_the_model
            .then(|| "lower the learning rate, warm it up for longer, or clip the gradients".to_owned());
        Failure { advice, ..Failure::new("divergence", text) }
    }
}

impl NonFinite<'_> {
    /// What there is to add about the value's path, each with a space before it.
    fn caveats(&self, incident: &Incident) -> String {
        let mut text = String::new();
        text.extend(
            self.place.iteration.map(|turn| format!(" This is iteration {turn} of its loop, counting from 0.")),
        );
        if self.was_discarded {
            text += " The loss stayed finite, but backward reads this value even where the forward pass discarded it.";
        }
        if let Some(back) = self.path.iter().find(|hop| hop.guess) {
            text += &format!(
                " Part of this is a guess: the value left {}, and one like it came back at {}. gradtape cannot see \
                 what happened between.",
                Framework::of(incident.rank),
                back.place.short_line()
            );
        }
        if let Some(rival) = &self.rival {
            let (step, line) = (rival.step, rival.short_line());
            text += &format!(
                " The tensor also held a bad value from step {step} at {line}, and that may be the one that was \
                 picked out."
            );
        }
        if incident.severity == Severity::Minor {
            let line = self.place.short_line();
            text += &format!(" It reached no training loss or weight. If you expect it, pass --harmless {line}.");
        }
        if self.cause.origin.harmless {
            text += " It was declared harmless, but it reached a parameter.";
        }
        text
    }

    pub fn describe(&self, incident: &Incident) -> Failure {
        let mut failure = Failure {
            place: self.place.clone(),
            path: hops(&self.path).collect(),
            trail: self.cause.path.iter().map(|(value, _)| value.op).collect(),
            witness: self.witness,
            ..self.origin.as_ref().map_or_else(reason::lost, |origin| origin.explain(&self.cause))
        };
        failure = failure.with_moment(incident.rank, self.first_use);
        let Some(AtOrigin { node, trend, growing_since, rows, .. }) = &self.origin else { return failure };
        failure.explanation += &self.caveats(incident);
        if self.was_loaded {
            failure = failure.advising("check the weights that were loaded, or go back to an earlier checkpoint");
        }
        let (guess, output) = (self.path.iter().any(|hop| hop.guess), self.cause.origin.value.output);
        let failure = failure.with_op(node, node.inputs_behind(output)).with_output(node, output).with_library(node);
        Failure { guess, rows: rows.clone(), trend: trend.clone(), has_diverged: growing_since.is_some(), ..failure }
    }
}
