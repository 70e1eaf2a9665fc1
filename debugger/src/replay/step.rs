//! Replaying one step, op by op.

use super::cursor::Cursor;
use super::plan::total_length;
use super::request::{Aim, Request};
use super::tally::Tally;
use super::{Backend, Fidelity, Replay, allocations};
use crate::{Error, Run, unanswerable};

/// Replays the step in which the request's failure began, or else the latest that can be replayed.
///
/// `progress` is given the events done and their total.
pub fn replay(
    run: &Run,
    request: &Request,
    backend: &mut dyn Backend,
    mut progress: impl FnMut(u64, u64),
) -> Result<Replay, Error> {
    let (rank, target) = request.subject(run)?;
    if let Some(replayed) = allocations::replay_if_wanted(run, rank, target, request) {
        return replayed.map(|replay| Replay { backend: backend.framework().name(), ..replay });
    }
    let Aim { step, target, plan } = request.aim(run)?;
    let witness = target.as_ref().and_then(|target| target.witness);
    let lead_in = plan.keyframes.first().map(|first| first.events.start).filter(|&start| start < plan.first_event);
    let replay = Replay {
        reproduced: witness.map(|_| false),
        backend: backend.framework().name(),
        step,
        rank: rank.number,
        from_step: lead_in.map_or(step, |start| rank.steps.step_of(start)),
        failure: target.map(|target| target.place),
        repeats_only_the_write: witness.is_some_and(|witness| witness.saved_by.is_some()),
        ..Replay::default()
    };
    let mut tally = Tally::new(replay, plan.first_event, witness);
    let (total, mut done) = (total_length(&plan.keyframes), 0u64);
    for keyframe in &plan.keyframes {
        let (mut cursor, ready) = Cursor::begin(rank, keyframe, backend)?;
        (tally.lenient, tally.replay.device) = (ready.may_give_other_bits(), ready.device);
        tally.replay.notes.extend(ready.differences);
        while let Some((node, execution)) = cursor.advance(rank, keyframe.events.end, backend)? {
            progress(done.saturating_add(node.id.0 - keyframe.events.start.0), total);
            tally.count(&node, execution, backend);
        }
        done = done.saturating_add(keyframe.events.end.0 - keyframe.events.start.0);
        if cursor.has_stopped_early() || rank.lacks_part_of(keyframe) {
            tally.replay.is_cut = true;
            let steps = if lead_in.is_some() { "this step, or of those that lead up to it," } else { "this step" };
            tally.replay.notes.push(format!("Part of {steps} is missing from the trace."));
        }
    }
    tally.replay.notes.extend(plan.note);
    let replay = tally.finish();
    // An op that differs on the way may leave the step with nothing to run on, and is the answer.
    if replay.ops == 0 && replay.result != Fidelity::Diverged {
        return unanswerable(format!("no op of step {step} could be replayed. {}", replay.notes.join(" ")).trim_end());
    }
    Ok(replay)
}
