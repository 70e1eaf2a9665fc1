//! What an incident came to, in a sentence.

use super::ending::{harm_of_absence, harm_of_exit};
use crate::Place;
use crate::describe::label_text;
use crate::diagnose::findings::{self, non_finite::applied_gradient};
use crate::diagnose::origin::cause::Cause;
use crate::diagnose::search::incident::{Incident, Spread, Symptom};
use crate::diagnose::search::skips::Stall;
use crate::node::traits_at;
use crate::words::{self, counted, grouped};
use gradtape_ops::{Decision, aten};
use gradtape_recorder::format::{Harm, HarmKind, Role};
use gradtape_recorder::read::Rank;

fn of_harm(rank: &Rank, harm: &Harm, cause: &Cause) -> String {
    let kind = cause.last().kind.name();
    let place = Place::of_site(rank, harm.op, harm.site);
    let (step, line) = (place.step, place.short_line());
    match (harm.kind, harm.value.label.and_then(|label| rank.names.label(label))) {
        (HarmKind::Loss, _) => format!("{kind} in the loss at step {step}"),
        (HarmKind::Sent, _) => format!("{kind} went to other ranks at step {step}"),
        (HarmKind::Suspected, _) => {
            format!("A new {kind} at step {step}, where the trace breaks off before it shows what harm that did")
        }
        (HarmKind::Result, _) => format!("{kind} in a result that {line} read at step {step}"),
        (HarmKind::Saved, _) => format!("{kind} in a tensor that {line} saved at step {step}"),
        (HarmKind::Carried, _) => format!("{kind} in a tensor that {line} carries from step to step, at step {step}"),
        (HarmKind::Decided, _) => {
            let what = match traits_at(rank, harm.site).decides {
                Some(Decision::Cast) => "a cast".to_owned(),
                Some(Decision::Order | Decision::Equality) => "a comparison".to_owned(),
                _ => format!("the {}", aten::base_name(place.op.as_deref().unwrap_or_default())),
            };
            format!("{kind} in a model's output decided {what} at {line}, in step {step}")
        }
        (HarmKind::State, Some(label)) if label.role != Role::Buffer && cause.passes_backward(rank) => {
            match applied_gradient(rank, cause).map(label_text) {
                Some(gradient) => format!("{kind} in {gradient}, applied at step {step}"),
                None => format!("{kind} in {}, from a gradient applied at step {step}", label_text(label)),
            }
        }
        (HarmKind::State, label) => {
            format!("{kind} in {} at step {step}", label.map_or("the model".to_owned(), label_text))
        }
    }
}

fn of_stall(rank: &Rank, Stall { first, last, lost }: Stall, cause: &Cause) -> String {
    let (kind, step) = (cause.last().kind.name(), rank.steps.step_of(first.op));
    let pass = rank.steps.pass_of(last.op).map(|numbered| &numbered.pass);
    let is_tested = last.before_backward && pass.is_none_or(|pass| !pass.backward);
    let label = last.value.label.and_then(|label| rank.names.label(label));
    let value = if last.before_backward { "the loss".into() } else { label.map_or("a gradient".into(), label_text) };
    let is_zeroed = pass.is_some_and(|pass| pass.update.is_some_and(|update| update.optimizer.is_some()));
    let zeroed = if is_zeroed { ", and were applied with little or nothing left" } else { "" };
    let updates = counted(last.streak.into(), "update");
    match (lost, first.loss_scale.zip(last.loss_scale)) {
        (Some((lost, all)), _) => {
            let (lost, all) = (grouped(lost), counted(all, "batch"));
            format!("Much of the run did not learn: {lost} of {all} had {kind} in {value}{zeroed}")
        }
        _ if is_tested => {
            let check = Place::of_event(rank, last.op).short_line();
            let sequel = match last.streak {
                1 => "never trained again".to_owned(),
                streak => format!("gave up {} in a row", counted(streak.into(), "batch")),
            };
            format!("The program found {kind} at {check} in step {step}, and {sequel}")
        }
        (_, Some((from, to))) => format!(
            "The run stopped learning at step {step}: the scaler skipped {updates} in a row for {kind} in {value}, and \
             lowering the scale from {} to {} had not helped",
            words::constant(from),
            words::constant(to)
        ),
        _ if last.streak == 1 => format!("{kind} in {value} at step {step}"),
        _ => format!("The run stopped learning at step {step}: {updates} in a row had {kind} in {value}{zeroed}"),
    }
}

/// What went wrong in the end. `aside` ends its first sentence.
pub fn harm(incident: &Incident, aside: &str) -> String {
    let (rank, step) = (incident.rank, incident.step());
    let first = match (incident.symptom, &incident.cause, &incident.spread) {
        (Symptom::Harm(harm), Some(cause), _) => of_harm(rank, harm, cause),
        (Symptom::Stall(stall), Some(cause), _) => of_stall(rank, stall, cause),
        (Symptom::Sent(..), _, Some(Spread { first, .. })) => {
            return format!("On rank {}: {}", first.rank.number, harm(first, ""));
        }
        (Symptom::Error(raised), Some(cause), _) => {
            let line = findings::place_of_error(rank, raised).short_line();
            format!("{} led to {} at {line}, step {step}", cause.last().kind.name(), raised.class)
        }
        (Symptom::Error(raised), ..) => {
            let what = if raised.memory.is_some() { "Out of memory" } else { &raised.class };
            format!("{what} at step {}{}", findings::place(incident).step, if raised.caught { ", caught" } else { "" })
        }
        (Symptom::Exit(exit), ..) => harm_of_exit(exit, step),
        (Symptom::Recheck(_), ..) => format!("An op gave two results for the same inputs at step {step}"),
        _ => incident.absence.as_ref().map(harm_of_absence).unwrap_or_default(),
    };
    let lasted = !incident.symptom.is(HarmKind::State) && incident.later.iter().any(|it| it.is(HarmKind::State));
    let ending = match incident.later.last() {
        Some(Symptom::Error(raised)) if !raised.caught => {
            let line = findings::place_of_error(rank, raised).short_line();
            format!(" The run ended with {} at {line}.", raised.class)
        }
        _ => String::new(),
    };
    format!("{first}{aside}{}.{ending}", if lasted { ", and from then on in the model" } else { "" })
}
