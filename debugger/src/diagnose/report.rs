//! Putting together all that there is to say about one failure.

use super::explain::{OVERFLOW, derivative_of, explain, lost};
use super::failures::{Found, Gravity, Symptom};
use super::skips::Stall;
use super::walk::{Birth, Cause};
use super::{Failure, Hop, Witness, corruption, device_errors, dialect, errors, exits, rows, spread, trend};
use crate::describe::label_text;
use crate::memory::{self, Account, Cause as Shortage, Refusal};
use crate::node::is_torch;
use crate::words::{counted, grouped, non_finite, number};
use crate::{Framework, Node, Place, Run};
use gradtape_ops::aten::base_name;
use gradtape_recorder::format::*;
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;

pub(super) const MOST_INPUTS_SHOWN: usize = 8;

/// A checkpointed op fails first in the forward pass, though backward reads the copy that it made again.
fn original<'r>(node: Node<'r>) -> Node<'r> {
    let digests =
        |node: &Node| node.outputs.iter().map(|output| output.stats.map(|stats| stats.digest)).collect::<Vec<_>>();
    let Some(events) =
        node.rank.steps.events_in(node.rank.steps.step_of(node.id)).filter(|_| node.site_facts().recomputed)
    else {
        return node;
    };
    let is_twin = |other: &Node| {
        let site = other.site_facts();
        site.phase == Phase::Forward && site.op == node.site_facts().op && digests(other) == digests(&node)
    };
    let twin = Node::all_in(node.rank, events.start..node.id).rfind(is_twin);
    twin.unwrap_or(node)
}

fn origin_node<'r>(rank: &'r Rank, cause: &Cause) -> Option<Node<'r>> {
    Node::get(rank, cause.origin.value.op).filter(|_| cause.origin.birth != Birth::Lost).map(original)
}

/// A collective's result goes by the name of the collective.
fn place_on_path(node: &Node) -> Place {
    let collective = node.collective_on(node.rank).map(|collective| collective.def().name.clone());
    let place = node.place();
    Place { op: collective.or(place.op), ..place }
}

/// Data and unwritten memory may wait long before they matter, so they have the step at which they were first used.
fn origin_place(rank: &Rank, cause: &Cause) -> Place {
    let used = cause.origin.witness.unwrap_or(cause.origin.value).op;
    let mut place = match origin_node(rank, cause) {
        Some(node) => place_on_path(&node),
        None => cause
            .path
            .iter()
            .find_map(|(value, _)| Node::get(rank, value.op))
            .map(|node| node.place())
            .unwrap_or(Place::at(rank, used, None)),
    };
    place.step = rank.steps.step_of(used);
    place.op = place.op.filter(|_| !matches!(cause.origin.birth, Birth::Unwritten | Birth::Lost));
    place
}

fn guilty_op<'r>(rank: &'r Rank, raised: &Raised) -> Option<Node<'r>> {
    if raised.memory.is_some() {
        return Node::get(rank, raised.op?);
    }
    if let Some(mistake) = errors::explain(rank, raised) {
        return mistake.op;
    }
    device_errors::explain(rank, raised).map_or_else(|| Node::get(rank, raised.op?), |error| error.op)
}

fn error_place(rank: &Rank, raised: &Raised) -> Place {
    let frames = || raised.stack.into_iter().flat_map(|stack| rank.names.frames(stack));
    let frame = frames().find(|frame| !frame.library).or_else(|| frames().next());
    guilty_op(rank, raised).map_or_else(|| Place::at(rank, raised.before, frame), |node| node.place())
}

fn error_text(raised: &Raised) -> String {
    format!("{}: {}", raised.class, raised.message.trim()).trim_end_matches([':', ' ']).to_owned()
}

fn label_of(rank: &Rank, tensor: &Tensor) -> Option<String> {
    rank.names.label(tensor.label?).map(label_text)
}

/// Whether the path enters an update as a gradient.
fn through_gradient(rank: &Rank, cause: &Cause) -> bool {
    cause.path.iter().filter_map(|(value, _)| Node::get(rank, value.op)).any(|node| node.phase() == Phase::Backward)
}

/// The name of the gradient that carried the value into an update.
fn applied_gradient(rank: &Rank, cause: &Cause) -> Option<String> {
    cause.path.windows(2).rev().find_map(|pair| {
        let (from, to) = (Node::get(rank, pair[0].0.op)?, Node::get(rank, pair[1].0.op)?);
        let storage = from.outputs.get(pair[0].0.output)?.tensor.storage;
        let input = to.inputs.iter().find(|input| input.tensor.storage == storage)?;
        to.label(&input.tensor).filter(|label| label.role == Role::Gradient).map(label_text)
    })
}

fn line_of(rank: &Rank, harm: &Harm) -> String {
    Place::of_site(rank, harm.op, harm.site).short_line()
}

fn stall_headline(rank: &Rank, Stall { first, last, lost }: Stall, kind: &str, step: u64) -> String {
    let pass = rank.steps.pass_of(last.op).map(|numbered| &numbered.pass);
    let is_tested = last.before_backward && pass.is_none_or(|pass| !pass.backward);
    let value = match last.before_backward {
        true => "the loss".to_owned(),
        false => label_of(rank, &last.value).unwrap_or("a gradient".to_owned()),
    };
    let is_zeroed = pass.is_some_and(|pass| pass.update.is_some_and(|update| update.optimizer.is_some()));
    let zeroed = if is_zeroed { ", and were applied with little or nothing left" } else { "" };
    let updates = counted(last.streak.into(), "update");
    match (lost, first.loss_scale.zip(last.loss_scale)) {
        (Some((lost, all)), _) => {
            format!(
                "Much of the run did not learn: {} of {} had {kind} in {value}{zeroed}.",
                grouped(lost),
                counted(all, "batch")
            )
        }
        _ if is_tested => {
            let check = Node::get(rank, last.op).map(|node| node.place()).unwrap_or_default().short_line();
            let sequel = match last.streak {
                1 => "never trained again".to_owned(),
                streak => format!("gave up {} in a row", counted(streak.into(), "batch")),
            };
            format!("The program found {kind} at {check} in step {step}, and {sequel}.")
        }
        (_, Some((from, to))) => format!(
            "The run stopped learning at step {step}: the scaler skipped {updates} in a row for {kind} in {value}, and \
             lowering the scale from {} to {} had not helped.",
            number(from),
            number(to)
        ),
        _ if last.streak == 1 => format!("{kind} in {value} at step {step}."),
        _ => format!("The run stopped learning at step {step}: {updates} in a row had {kind} in {value}{zeroed}."),
    }
}

fn headline(found: &Found, cause: &Cause) -> String {
    let rank = found.rank;
    let kind = cause.path.last().map_or(cause.origin.value, |(value, _)| *value).kind.name();
    let step = rank.steps.step_of(found.symptom.event());
    let mut text = match found.symptom {
        Symptom::Harm(harm) => match (harm.kind, harm.value.label.and_then(|label| rank.names.label(label))) {
            (HarmKind::Loss, _) => format!("{kind} in the loss at step {step}."),
            (HarmKind::Sent, _) => format!("{kind} went to other ranks at step {step}."),
            (HarmKind::Suspected, _) => {
                format!("A new {kind} at step {step}, where the trace breaks off before it shows what harm that did.")
            }
            (HarmKind::Result, _) => format!("{kind} in a result that {} read at step {step}.", line_of(rank, harm)),
            (HarmKind::Saved, _) => format!("{kind} in a tensor that {} saved at step {step}.", line_of(rank, harm)),
            (HarmKind::Carried, _) => {
                format!("{kind} in a tensor that {} carries from step to step, at step {step}.", line_of(rank, harm))
            }
            (HarmKind::Decided, _) => {
                let op = rank.names.site_op(harm.site).map_or("", |def| base_name(&def.name));
                let what = match op {
                    "to" | "to_copy" | "copy" | "type_as" => "a cast".to_owned(),
                    "gt" | "ge" | "lt" | "le" | "eq" | "ne" => "a comparison".to_owned(),
                    _ => format!("the {op}"),
                };
                format!("{kind} in a model's output decided {what} at {}, in step {step}.", line_of(rank, harm))
            }
            (HarmKind::State, Some(label)) if label.role != Role::Buffer && through_gradient(rank, cause) => {
                match applied_gradient(rank, cause) {
                    Some(gradient) => format!("{kind} in {gradient}, applied at step {step}."),
                    None => format!("{kind} in {}, from a gradient applied at step {step}.", label_text(label)),
                }
            }
            (HarmKind::State, label) => {
                format!("{kind} in {} at step {step}.", label.map_or("the model".to_owned(), label_text))
            }
        },
        Symptom::Sent(..) | Symptom::Waits(_) => found.spread.as_ref().map(|it| it.harm.clone()).unwrap_or_default(),
        Symptom::Stall(stall) => stall_headline(rank, stall, kind, step),
        Symptom::Exit(exit) => exits::summary(rank, exit).1,
        Symptom::Error(raised) => {
            format!("{kind} led to {} at {}, step {step}.", raised.class, error_place(rank, raised).short_line())
        }
    };
    if !found.symptom.is(HarmKind::State) && found.later.iter().any(|later| later.is(HarmKind::State)) {
        text = format!("{}, and from then on in the model.", text.trim_end_matches('.'));
    }
    if let Some(Symptom::Error(raised)) = found.later.last()
        && !raised.caught
    {
        text += &format!(" The run ended with {} at {}.", raised.class, error_place(rank, raised).short_line());
    }
    text
}

/// Where it began, and the harm in a sentence.
pub(super) fn summary(found: &Found) -> (Place, String) {
    match (&found.cause, found.symptom) {
        (Some(cause), _) => (origin_place(found.rank, cause), headline(found, cause)),
        (None, Symptom::Error(raised)) => {
            let place = error_place(found.rank, raised);
            let what = if raised.memory.is_some() { "Out of memory" } else { &raised.class };
            let harm = format!("{what} at step {}{}.", place.step, if raised.caught { ", caught" } else { "" });
            (place, harm)
        }
        (None, Symptom::Exit(exit)) => exits::summary(found.rank, exit),
        (None, _) => found.absence.as_ref().map(|it| (it.place.clone(), it.harm.clone())).unwrap_or_default(),
    }
}

fn path(rank: &Rank, cause: &Cause) -> Vec<Hop> {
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

/// Adds what can be said of any op that is at fault.
fn describe_op(failure: &mut Failure, node: &Node, output: Option<&Output>) {
    let rank = node.rank;
    let read: Vec<_> = match output {
        Some(output) => inputs_of(node, output).map(|(index, _)| index).collect(),
        None => (0..node.inputs.len()).collect(),
    };
    failure.inputs = read.into_iter().take(MOST_INPUTS_SHOWN).map(|index| node.input_facts(index)).collect();
    failure.derivative_of = derivative_of(node);
    let mut inside = rank.names.site_frames(node.site).take_while(|frame| frame.library);
    failure.library = inside.find(|frame| !is_torch(frame)).map(|frame| Place::at(rank, node.id, Some(frame)));
    failure.library.take_if(|library| (&library.file, library.line) == (&failure.place.file, failure.place.line));
}

fn describe_moment(failure: &mut Failure, rank: &Rank, event: EventId) {
    let passes = rank.steps.passes_in(rank.steps.step_of(event));
    let is_micro_batch = |pass: &Pass| pass.backward && !pass.skipped;
    let earlier =
        passes.iter().filter(|numbered| numbered.pass.end_event <= event && is_micro_batch(&numbered.pass)).count();
    let is_divided = earlier > 0 || passes.iter().filter(|numbered| is_micro_batch(&numbered.pass)).count() > 1;
    failure.micro_batch = (is_divided && failure.place.phase != Phase::Optimizer.name()).then_some(earlier as u32);
    let resumed = rank
        .summary
        .iter()
        .find_map(|record| if let Summary::Optimizer(first) = record { Some(first.earlier_steps) } else { None });
    failure.trainer_step = resumed.filter(|&steps| steps > 0).map(|steps| steps.saturating_add(failure.place.step));
}

fn describe_growth(failure: &mut Failure, node: &Node, output: usize) {
    failure.trend = trend::trend(node, output);
    let Some(last) = failure.trend.last().copied() else { return };
    match trend::growing_since(&failure.trend, node.outputs[output].tensor.layout.dtype.largest()) {
        Some(low) => {
            failure.mechanism = "divergence";
            failure.explanation += &format!(
                " This is no accident of one batch: its result grew from {} at step {} to {} at step {}.",
                number(low.peak),
                low.step,
                number(last.peak),
                last.step
            );
            failure.advice = Some("lower the learning rate, warm it up for longer, or clip the gradients".to_owned());
        }
        None => failure.explanation += &format!(" At step {} its result reached {}.", last.step, number(last.peak)),
    }
}

fn describe_cause(failure: &mut Failure, run: &Run, found: &Found, cause: &Cause) {
    let (rank, origin) = (found.rank, &cause.origin);
    let node = origin_node(rank, cause);
    let explanation = node.as_ref().map_or_else(lost, |node| match origin.birth {
        Birth::Received => spread::explain_received(run, node, origin.value.kind.name()),
        _ => explain(node, origin),
    });
    (failure.mechanism, failure.explanation, failure.advice) =
        (explanation.mechanism, explanation.text, explanation.advice);
    failure.path = path(rank, cause);
    failure.trail = cause.path.iter().map(|(value, _)| value.op).collect();
    let witness = origin.witness.or(cause.path.last().map(|(value, _)| *value)).unwrap_or(origin.value);
    failure.witness = Node::get(rank, witness.op).map(|node| Witness {
        op: node.id,
        recurs: matches!(found.symptom, Symptom::Stall(..)),
        site: node.site,
        kind: Some(witness.kind),
        saved_by: None,
    });
    describe_moment(failure, rank, witness.op);
    let Some((node, output)) = node.as_ref().and_then(|node| Some((node, node.outputs.get(origin.value.output)?)))
    else {
        return;
    };

    describe_op(failure, node, Some(output));
    failure.output = Some(node.output_facts(origin.value.output));
    failure.elements = output.bad.iter().map(|&flat| output.tensor.layout.unravel(flat).to_vec()).collect();
    if explanation.mechanism == OVERFLOW {
        describe_growth(failure, node, origin.value.output);
    }
    if let Some(element) =
        failure.elements.first().filter(|_| failure.place.op.is_some() && failure.mechanism != "divergence")
    {
        failure.rows = rows::behind(node, origin.value.output, element, explanation.culprit);
        for rows in failure.rows.iter_mut().filter(|rows| rows.batch_row.is_none()) {
            rows.batch_row = rows::place_in_batch(rank, &failure.trail);
        }
    }
    let loss = rank.steps.pass_of(witness.op).and_then(|numbered| numbered.pass.loss);
    let spared_the_loss =
        loss.is_none_or(f64::is_finite) && !found.symptom.is(HarmKind::Loss) && !found.symptom.is(HarmKind::Result);
    if spared_the_loss && failure.place.phase == Phase::Forward.name() && through_gradient(rank, cause) {
        failure.explanation +=
            " The loss stayed finite, but backward reads this value even where the forward pass discarded it.";
    }
    if let Some(back) = failure.path.iter().find(|hop| hop.guess) {
        failure.guess = true;
        failure.explanation += &format!(
            " Part of this is a guess: the value left PyTorch, and one like it came back at {}. gradtape cannot \
             see what happened between.",
            back.place.short_line()
        );
    }
    if let Some(rival) = origin.rival.and_then(|op| Node::get(rank, op)).map(|node| node.place()) {
        failure.explanation += &format!(
            " The tensor also held a bad value from step {} at {}, and that may be the one that was picked out.",
            rival.step,
            rival.short_line()
        );
    }
    if failure.mechanism == "bad_input" && found.symptom.is(HarmKind::State) && origin.witness.is_none() {
        failure.advice = Some("check the weights that were loaded, or go back to an earlier checkpoint".to_owned());
    }
    if found.gravity == Gravity::Passing {
        let place = failure.place.short_line();
        failure.explanation +=
            &format!(" It reached no training loss or weight. If you expect it, pass --harmless {place}.");
    }
    if origin.harmless {
        failure.explanation += " It was declared harmless, but it reached a parameter.";
    }
    if matches!(origin.birth, Birth::Computed) {
        corruption::reconsider(failure, node, origin.value.output);
    }
}

/// Completes a failure if it was for want of memory.
pub(super) fn describe_shortage(failure: &mut Failure, found: &Found) -> Option<Account> {
    let Symptom::Error(raised) = found.symptom else { return None };
    let shortage = memory::shortage(found.rank, &Refusal::of(found.rank, raised)?);
    let why = match shortage.cause {
        Shortage::Peak => "a peak",
        Shortage::Leak => "a leak",
        Shortage::Fragmentation => "fragmentation",
    };
    let line = shortage.holders.first().map(|first| format!(" at {}", first.place.short_line())).unwrap_or_default();
    failure.harm = format!("{}: {why}{line}.", failure.harm.trim_end_matches('.'));
    (failure.mechanism, failure.explanation, failure.advice) = ("out_of_memory", shortage.explanation, shortage.advice);
    (failure.cause, failure.holders) = (Some(shortage.cause), Some(shortage.holders));
    failure.shortage = Some(raised.clone());
    Some(shortage.account)
}

pub(super) fn failure(run: &Run, found: &Found) -> Failure {
    let (place, harm) = summary(found);
    let mut failure = Failure { place, harm, rank: found.guilty_rank(), ..Failure::default() };
    match (&found.cause, found.symptom) {
        (Some(cause), _) => describe_cause(&mut failure, run, found, cause),
        (None, Symptom::Error(raised)) => {
            (failure.mechanism, failure.explanation) = ("exception", error_text(raised));
            if let Some(error) = device_errors::explain(found.rank, raised) {
                (failure.mechanism, failure.explanation, failure.advice) =
                    ("device_error", error.explanation, error.advice);
            }
            let guilty = guilty_op(found.rank, raised);
            describe_moment(&mut failure, found.rank, guilty.as_ref().map_or(raised.before, |node| node.id));
            if let Some(node) = guilty {
                describe_op(&mut failure, &node, None);
                failure.witness =
                    Some(Witness { op: node.id, recurs: false, site: node.site, kind: None, saved_by: None });
            }
            if let Some(mistake) = errors::explain(found.rank, raised) {
                mistake.describe(&mut failure);
            }
        }
        (None, Symptom::Exit(exit)) => exits::describe(&mut failure, found.rank, exit),
        (None, _) => {}
    }
    found.spread.iter().for_each(|spread| spread::describe(&mut failure, found.rank, spread));
    if found.cause.is_some() && Framework::of(found.rank) == Framework::Engine {
        failure.advice.iter_mut().chain([&mut failure.explanation]).for_each(dialect::for_engine);
    }
    failure
}
