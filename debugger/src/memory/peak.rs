//! What sets the pass that ran out of memory apart from those that fitted.

use super::history::{History, Life};
use super::{Kind, total};
use crate::{Node, Place};
use gradtape_kernels::Layout;
use gradtape_recorder::format::Phase;
use std::collections::BTreeMap;

/// A result this many times its largest input is more likely an accident than not.
const SUSPECT_BROADCAST: u64 = 8;

pub(crate) struct Peak {
    /// The most that earlier passes took, if there were any.
    pub earlier_bytes: Option<u64>,
    pub is_in_backward: bool,
    /// The likeliest first.
    pub contributors: Vec<Contributor>,
}

pub(crate) enum Contributor {
    Broadcast(Place, Vec<Layout>, Vec<u64>),
    /// The first tensor of the pass that outgrew its forerunners, and the one that did so most.
    LargerBatch(Box<[Outgrown; 2]>),
    /// A loop, as over the tokens of a sequence, has gone round more often than before.
    LongerLoop {
        place: Place,
        tensors: u64,
        usual: u64,
    },
    /// The optimizer's state, in bytes: while it is being made, or in the first step after that.
    MakingState(u64),
    NewState(u64),
    /// No earlier pass came to the largest tensor's site.
    NewRoute(Place),
}

#[derive(Clone)]
pub(crate) struct Outgrown {
    pub place: Place,
    pub now: (u64, Option<Layout>),
    pub before: (u64, Option<Layout>),
}

fn broadcast(history: &History, life: &Life) -> Option<Contributor> {
    let node = Node::get(history.rank, life.op?).filter(|node| node.def().pointwise && node.inputs.len() > 1)?;
    let shapes = || node.inputs.iter().map(|input| &input.tensor.layout);
    let dims = shapes().map(|layout| layout.shape.len()).max()?;
    let size_at = |back| shapes().filter_map(|layout| layout.shape.iter().nth_back(back).copied()).max().unwrap_or(1);
    let result: Vec<_> = (0..dims).rev().map(size_at).collect();
    let elements = result.iter().fold(1u64, |count, &size| count.saturating_mul(size));
    let is_suspect = elements / SUSPECT_BROADCAST >= shapes().map(|layout| layout.numel()).max()?.max(1);
    is_suspect.then(|| Contributor::Broadcast(node.place(), shapes().cloned().collect(), result))
}

fn larger_batch(history: &History, fresh: &[&Life]) -> Option<Contributor> {
    let compared = |life: &&Life| {
        let before = history.piles.get(&life.site?)?.largest.clone().filter(|(bytes, _)| life.bytes > *bytes)?;
        Some(Outgrown { place: life.place(history.rank), now: (life.bytes, life.layout.clone()), before })
    };
    let forward = fresh.iter().filter(|life| !life.is_workspace && life.phase(history.rank) == Some(Phase::Forward));
    let grown: Vec<_> = forward.filter_map(compared).collect();
    let most = grown.iter().max_by_key(|it| it.now.0 - it.before.0)?;
    Some(Contributor::LargerBatch(Box::new([grown[0].clone(), most.clone()])))
}

fn longer_loop(history: &History) -> Option<Contributor> {
    let mut sites: BTreeMap<_, (u64, u64, &Life)> = BTreeMap::new();
    for life in history.alive().filter(|life| life.born >= history.last_pass && life.kind == Kind::Activation) {
        let (bytes, count, _) = sites.entry(life.site?).or_insert((0, 0, life));
        (*bytes, *count) = (bytes.saturating_add(life.bytes), *count + 1);
    }
    let (site, (_, count, life)) = sites.into_iter().max_by_key(|(_, (bytes, ..))| *bytes)?;
    let usual = history.piles.get(&site).map(|pile| pile.usual_count).filter(|usual| (1..count).contains(usual))?;
    Some(Contributor::LongerLoop { place: life.place(history.rank), tensors: count, usual })
}

fn new_state(history: &History, fresh: &[&Life], request: &Life) -> Option<Contributor> {
    let state = |lives: &mut dyn Iterator<Item = &Life>| {
        total(lives.filter(|life| life.kind == Kind::OptimizerState).map(|life| life.bytes))
    };
    let steps = &history.rank.steps;
    let just_made = |life: &&Life| steps.step_of(life.born).saturating_add(1) == steps.step_of(history.end);
    let (making, made) = (state(&mut fresh.iter().copied()), state(&mut history.alive().filter(just_made)));
    match history.live_bytes.saturating_add(request.bytes) / 10 {
        least if making > least => Some(Contributor::MakingState(making)),
        least => (made > least).then_some(Contributor::NewState(made)),
    }
}

fn new_route(history: &History, life: &Life) -> Option<Contributor> {
    let is_new = history.piles.get(&life.site?).is_none_or(|pile| pile.largest.is_none());
    (is_new && life.born >= history.last_pass).then(|| Contributor::NewRoute(life.place(history.rank)))
}

pub(super) fn find(history: &History, request: &Life) -> Peak {
    let steps = &history.rank.steps;
    let fresh: Vec<_> = history.lives.iter().chain([request]).filter(|life| life.born >= history.last_pass).collect();
    let largest = history.alive().chain([request]).max_by_key(|life| life.bytes).unwrap_or(request);
    let has_earlier = history.earlier_peak > 0 && steps.pass_of(history.last_pass) != steps.passes().first();
    let mut contributors = Vec::from_iter(broadcast(history, largest));
    contributors.extend(larger_batch(history, &fresh));
    contributors.extend(longer_loop(history));
    contributors.extend(new_state(history, &fresh, request));
    if has_earlier && contributors.is_empty() {
        contributors.extend(new_route(history, largest));
    }
    let is_in_backward = request.phase(history.rank) == Some(Phase::Backward);
    Peak { earlier_bytes: has_earlier.then_some(history.earlier_peak), is_in_backward, contributors }
}
