//! The same op in other steps, and on other ranks.

use crate::Node;
use gradtape_kernels::Stats;
use gradtape_recorder::format::{EventId, NameId};
use gradtape_recorder::read::Rank;
use std::collections::BTreeSet;

/// The steps on either side that are all read, and the number that are spread over the rest of the run.
const NEAR_STEPS: u64 = 12;
const SPREAD_STEPS: u64 = 36;
/// How far from its usual place in a pass an op is looked for.
const MOST_EVENTS_ASTRAY: u64 = 50_000;

/// An op's result in one step.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub step: u64,
    pub op: EventId,
    pub stats: Stats,
}

/// Steps repeat, so it is most likely as far from the start or the end of its pass. Looking there first reads one chunk.
pub(crate) fn counterpart<'r>(node: &Node, rank: &'r Rank, step: u64) -> Option<Node<'r>> {
    let own = node.rank.steps.pass_of(node.id)?;
    let passes = rank.steps.passes_in(step);
    let pass = &passes.get(own.number as usize).or(passes.last())?.pass;
    let identity = |rank: &'_ Rank, site: NameId| {
        let names = &rank.names;
        let line = names.user_frame(site).map(|frame| frame.line);
        (names.site_op(site).cloned(), names.site_module(site).cloned(), names.site(site).map(|it| it.phase), line)
    };
    // Each rank numbers its own names.
    let wanted = (rank.number != node.rank.number).then(|| identity(node.rank, node.site));
    let is_same =
        |other: &Node| wanted.as_ref().map_or(other.site == node.site, |it| *it == identity(rank, other.site));
    let (first, end) = (pass.first_event.0, pass.end_event.0);
    let from_start = first.saturating_add(node.id.0.saturating_sub(own.pass.first_event.0));
    let from_end = end.saturating_sub(own.pass.end_event.0.saturating_sub(node.id.0));
    let mut exact = [from_start, from_end].into_iter().filter(|at| (first..end).contains(at));
    exact.find_map(|at| Node::get(rank, EventId(at)).filter(is_same)).or_else(|| {
        let at = from_end.max(first);
        let (low, high) = (at.saturating_sub(MOST_EVENTS_ASTRAY).max(first), at.saturating_add(MOST_EVENTS_ASTRAY));
        let before = Node::all_in(rank, EventId(low)..EventId(at)).rfind(is_same);
        let after = Node::all_in(rank, EventId(at)..EventId(high.min(end))).find(is_same);
        before.into_iter().chain(after).min_by_key(|other| other.id.0.abs_diff(at))
    })
}

/// The statistics of one of an op's results, in the steps near it and in a spread of the others, in order.
///
/// It ends early when `is_wanted` says so.
pub fn history(node: &Node, output: usize, is_wanted: &dyn Fn() -> bool) -> Vec<Sample> {
    let (own, last) = (node.step(), node.rank.steps.completed());
    let near = own.saturating_sub(NEAR_STEPS)..=own.saturating_add(NEAR_STEPS).min(last);
    let spread = (0..=SPREAD_STEPS).map(|at| (u128::from(last) * u128::from(at) / u128::from(SPREAD_STEPS)) as u64);
    let sample = |step| {
        let other = if step == own { node.clone() } else { counterpart(node, node.rank, step)? };
        Some(Sample { step, op: other.id, stats: other.outputs.get(output)?.stats? })
    };
    BTreeSet::from_iter(near.chain(spread)).into_iter().take_while(|_| is_wanted()).filter_map(sample).collect()
}
