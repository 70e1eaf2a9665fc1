//! A NaN or an Inf that did harm: where it began, why, and its path from there.

use super::reason::{self, Words};
use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure, Hop, derivative_of};
use crate::diagnose::origin::cause::{Cause, Source, place_on_path};
use crate::diagnose::origin::reason::{Reason, blame, vanished_epsilon};
use crate::diagnose::origin::rows::{self, Rows};
use crate::diagnose::origin::trend::{self, TrendPoint};
use crate::diagnose::search::incident::{Incident, Severity, Symptom};
use crate::diagnose::terms;
use crate::replay::Witness;
use crate::words::{non_finite, number, ranks};
use crate::{Framework, Node, Run};
use gradtape_kernels::DType;
use gradtape_ops::aten;
use gradtape_recorder::format::{HarmKind, Phase};
use gradtape_recorder::read::Rank;

pub struct NonFinite<'r> {
    cause: Cause,
    /// `None` if the trace has lost the op.
    origin: Option<AtOrigin<'r>>,
}

struct AtOrigin<'r> {
    node: Node<'r>,
    reason: Reason,
    vanished_epsilon: Option<(f64, DType)>,
    /// Of an overflow, with the point from which the values grew, if they did.
    trend: Vec<TrendPoint>,
    growing_since: Option<TrendPoint>,
    rows: Option<Rows>,
    /// Of a collective, the members whose part the trace lacks. `None` if it does not say who they are.
    absent: Option<Vec<u32>>,
}

/// One for each line and module of the path, and one wherever the value changes or may have.
pub fn hops(rank: &Rank, cause: &Cause) -> Vec<Hop> {
    let mut hops: Vec<Hop> = Vec::new();
    for (index, &(value, guess)) in cause.path.iter().enumerate() {
        let Some(node) = Node::get(rank, value.op) else { continue };
        let stats = node.outputs.get(value.output).and_then(|output| output.stats);
        let hop = Hop {
            place: place_on_path(&node),
            holds: stats.map_or("unwritten memory".to_owned(), |stats| non_finite(&stats)),
            guess,
        };
        let key =
            |Hop { place, .. }: &Hop| (place.step, place.phase, place.module.clone(), place.file.clone(), place.line);
        let changes_kind = index > 0 && cause.path[index - 1].0.kind.is_inf() != value.kind.is_inf();
        if guess
            || node.collective.is_some()
            || changes_kind
            || index + 1 == cause.path.len()
            || hops.last().is_none_or(|last| key(last) != key(&hop))
        {
            hops.push(hop);
        }
    }
    hops
}

pub fn witness(incident: &Incident, cause: &Cause) -> Option<Witness> {
    let value = cause.origin.witness.unwrap_or(cause.last());
    let witness = Witness::new(&Node::get(incident.rank, value.op)?, Some(value.kind));
    Some(Witness { recurs: matches!(incident.symptom, Symptom::Stall(_)), ..witness })
}

fn absent_members(run: &Run, received: &Node) -> Option<Vec<u32>> {
    let members = received.group().map(|(group, _)| &group.ranks).filter(|members| !members.is_empty())?;
    let present: Vec<_> = received.participants(run).map(|node| node.rank.number).collect();
    Some(members.iter().copied().filter(|member| !present.contains(member)).collect())
}

impl<'r> AtOrigin<'r> {
    fn find(run: &'r Run, rank: &'r Rank, cause: &Cause) -> Option<AtOrigin<'r>> {
        let (node, index) = (cause.node(rank)?, cause.origin.value.output);
        let output = node.outputs.get(index)?;
        let (reason, culprit) = blame(&node, &cause.origin);
        let overflows = matches!(reason, Reason::Overflow(_));
        let trend = if overflows { trend::trend(&node, index) } else { Vec::new() };
        let growing_since = trend::growing_since(&trend, output.tensor.layout.dtype.largest());
        let has_rows = growing_since.is_none() && cause.place(rank).op.is_some();
        let rows = has_rows.then(|| rows::behind(&node, index, culprit, cause)).flatten();
        let vanished_epsilon = culprit.filter(|_| !overflows).and_then(|input| vanished_epsilon(&node, input));
        let absent = (reason == Reason::Received).then(|| absent_members(run, &node)).flatten();
        Some(AtOrigin { node, reason, vanished_epsilon, trend, growing_since, rows, absent })
    }

    /// Whether a replay cannot stand in for what made the value, as it can for data, a constant and unwritten memory.
    fn is_unseen(&self) -> bool {
        match self.reason {
            Reason::Received => self.absent.as_ref().is_none_or(|absent| !absent.is_empty()),
            _ => matches!(self.reason, Reason::CustomOp | Reason::BeforeRecording | Reason::OpaqueWrite),
        }
    }

    fn explain(&self, cause: &Cause) -> Explanation {
        let (node, value, framework) = (&self.node, cause.origin.value, Framework::of(self.node.rank));
        let dtype = node.outputs[value.output].tensor.layout.dtype;
        let absent = self.absent.as_deref().map(|absent| (!absent.is_empty()).then(|| ranks(absent)));
        let absent = absent.unwrap_or(Some("the other ranks".to_owned()));
        let mut said = Words { node, kind: value.kind, dtype, framework, absent }.explain(&self.reason);
        if let Some((epsilon, dtype)) = self.vanished_epsilon {
            said.text += &format!(" The {} that should have prevented that is itself 0 in {dtype}.", number(epsilon));
            let least = dtype.smallest_normal();
            said = said.advising(format!("keep these tensors in f32, or use an eps of at least {least:.0e}"));
        }
        if matches!(cause.origin.source, Source::Computed | Source::FromMask(_)) {
            said = in_derivative(node, said, framework);
        }
        let Some(last) = self.trend.last() else { return said };
        let (peak, step) = (number(last.peak), last.step);
        let Some(low) = self.growing_since else {
            return Explanation { text: format!("{} At step {step} its result reached {peak}.", said.text), ..said };
        };
        let text = format!(
            "{} This is no accident of one batch: its result grew from {} at step {} to {peak} at step {step}.",
            said.text,
            number(low.peak),
            low.step
        );
        Explanation::new("divergence", text)
            .advising("lower the learning rate, warm it up for longer, or clip the gradients")
    }
}

/// Leads with what the derivative does, since nobody wrote a backward op.
fn in_derivative(node: &Node, said: Explanation, framework: Framework) -> Explanation {
    let Some(forward) = derivative_of(node).filter(|_| node.is_built_in_backward()) else { return said };
    let derivative = node.autograd_node().and_then(|name| aten::traits_of_node(name).derivative);
    let (lead, said) = match derivative.map(|derivative| terms::derivative(derivative, framework)) {
        Some((fact, advice)) => (format!("The derivative of {forward} {fact}."), said.advising(advice)),
        None => (format!("This op is part of the derivative of {forward}."), said),
    };
    let mut text = format!("{lead} {}", said.text);
    if node.grad {
        text += &format!(
            " With {}, backward is made of differentiable ops, which may lack the fused kernel's care for range.",
            terms::terms(framework).create_graph
        );
    }
    Explanation { text, ..said }
}

/// What there is to add about the value's path, each with a space before it.
fn caveats(incident: &Incident, cause: &Cause, failure: &Failure) -> String {
    let (rank, origin, mut text) = (incident.rank, &cause.origin, String::new());
    let pass = rank.steps.pass_of(origin.witness.unwrap_or(cause.last()).op);
    let spared_the_loss = pass.and_then(|numbered| numbered.pass.loss).is_none_or(f64::is_finite)
        && !incident.symptom.is(HarmKind::Loss)
        && !incident.symptom.is(HarmKind::Result);
    if spared_the_loss && failure.place.phase == Phase::Forward.name() && cause.passes_backward(rank) {
        text += " The loss stayed finite, but backward reads this value even where the forward pass discarded it.";
    }
    if let Some(back) = failure.path.iter().find(|hop| hop.guess) {
        text += &format!(
            " Part of this is a guess: the value left {}, and one like it came back at {}. gradtape cannot see what \
             happened between.",
            Framework::of(rank),
            back.place.short_line()
        );
    }
    if let Some(rival) = origin.rival.and_then(|op| Node::get(rank, op)).as_ref().map(Node::place) {
        let (step, line) = (rival.step, rival.short_line());
        text += &format!(
            " The tensor also held a bad value from step {step} at {line}, and that may be the one that was picked out."
        );
    }
    if incident.severity == Severity::Minor {
        let line = failure.place.short_line();
        text += &format!(" It reached no training loss or weight. If you expect it, pass --harmless {line}.");
    }
    if origin.harmless {
        text += " It was declared harmless, but it reached a parameter.";
    }
    text
}

impl<'r> Rule<'r> for NonFinite<'r> {
    fn find(run: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        let cause = incident.cause.clone()?;
        Some(NonFinite { origin: AtOrigin::find(run, incident.rank, &cause), cause })
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let (rank, cause) = (incident.rank, &self.cause);
        let place = cause.place(rank);
        let is_unseen = self.origin.as_ref().is_none_or(AtOrigin::is_unseen);
        let explanation = self.origin.as_ref().map_or_else(reason::lost, |origin| origin.explain(cause));
        let failure = Failure {
            path: hops(rank, cause),
            trail: cause.path.iter().map(|(value, _)| value.op).collect(),
            witness: witness(incident, cause).map(|it| if is_unseen { it.after(&place) } else { it }),
            ..Failure::new(place, explanation).with_moment(rank, cause.origin.witness.unwrap_or(cause.last()).op)
        };
        let Some(AtOrigin { node, reason, trend, growing_since, rows, .. }) = &self.origin else { return failure };
        let was_loaded =
            *reason == Reason::InData && incident.symptom.is(HarmKind::State) && cause.origin.witness.is_none();
        let reload =
            was_loaded.then(|| "check the weights that were loaded, or go back to an earlier checkpoint".to_owned());
        let failure = Failure {
            explanation: failure.explanation.clone() + &caveats(incident, cause, &failure),
            advice: reload.or(failure.advice),
            guess: failure.path.iter().any(|hop| hop.guess),
            rows: rows.clone(),
            trend: trend.clone(),
            has_diverged: growing_since.is_some(),
            ..failure
        };
        let output = cause.origin.value.output;
        failure.with_op(node, node.inputs_behind(output)).with_output(node, output).with_library(node)
    }
}
