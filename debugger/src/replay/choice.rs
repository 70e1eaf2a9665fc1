//! Which backend replays a step when none is named.

use super::arguments::lack;
use super::cursor::values_in;
use super::plan::computes;
use super::request::{Aim, Request};
use crate::{Error, Framework, Node, Run};
use gradtape_recorder::format::{Effect, EventId, KeyframeRecord, Output};
use rustc_hash::FxHashSet;

/// What the step needs that PyTorch has and the engine lacks, in words. `has_imports` says that PyTorch would be given
/// custom ops.
pub fn needs_torch(run: &Run, request: &Request, has_imports: bool) -> Result<Option<String>, Error> {
    if run.framework() != Framework::Torch {
        return Ok(None);
    }
    let (rank, target) = request.subject(run)?;
    // Running out of memory is replayed without the ops.
    let is_shortage = request.step.is_none() && target.is_some_and(|target| target.shortage.is_some());
    let aim = request.aim(run).ok().filter(|_| !is_shortage && request.memory_limit.is_none());
    let Some(Aim { plan, .. }) = aim else { return Ok(None) };
    Ok(plan.keyframes.iter().find_map(|keyframe| {
        let stored: FxHashSet<_> = values_in(rank, keyframe).map(|value| (value.storage, value.before)).collect();
        let masked = |record| if let KeyframeRecord::Mask { op, .. } = record { Some(op) } else { None };
        let masks: FxHashSet<_> = rank.keyframe_records(keyframe).filter_map(masked).collect();
        Node::all_in(rank, keyframe.events.clone()).filter(computes).find_map(|node| {
            let name = &node.def().name;
            let is_stored = |output: &Output| {
                let moments = [node.id, EventId(node.id.0.saturating_add(1))];
                let has_value = moments.iter().any(|&before| stored.contains(&(output.tensor.storage, before)));
                output.effect != Effect::Alias && has_value
            };
            if node.def().is_observation() || (node.traits().custom && !has_imports) {
                None
            } else if node.draws() && node.error.is_none() && !node.mask_makers().any(|op| masks.contains(&op)) {
                (!node.outputs.iter().any(is_stored)).then(|| format!("the trace lacks the numbers that {name} drew"))
            } else {
                lack(&node)
            }
        })
    }))
}
