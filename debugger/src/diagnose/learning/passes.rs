//! The few passes whose ops the rules read.

use crate::Node;
use crate::diagnose::origin::ancestry::{Ancestry, Exits, Vertex, maker};
use gradtape_ops::Special;
use gradtape_recorder::format::{EventId, NameId, Phase, Summary};
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// How many backward passes before the last. A GAN has two or three kinds in turn.
const AGES: [usize; 5] = [0, 1, 2, 7, 24];
const MOST_RUNS_AGAIN: usize = 2;
const MOST_EVENTS_IN_PASS: u64 = 100_000;
/// Once so many have been read, no further pass is begun.
const MOST_EVENTS: u64 = 150_000;
const MOST_LOSSES_IN_PASS: usize = 2;

/// What one call of backward began from.
pub struct Pass<'r> {
    pub graph: Ancestry<'r>,
    pub events: Range<EventId>,
    pub loss: Option<f64>,
    /// The stacks of the forward ops that backward came to.
    pub differentiated: FxHashSet<NameId>,
}

/// Compiled code shows its ops only in the passes in which it was run again.
fn chosen(rank: &Rank) -> Vec<usize> {
    let passes = rank.steps.passes();
    let has_ops = |&at: &usize| {
        passes[at].pass.backward
            && Node::all_in(rank, passes[at].pass.first_event..passes[at].pass.end_event).next().is_some()
    };
    let trained = Vec::from_iter((0..passes.len()).rev().filter(|&at| passes[at].pass.backward));
    let index = |event| passes.partition_point(|numbered| numbered.pass.end_event <= event);
    let opened = records!(rank, Summary::RunAgain).rev().map(|run| index(run.call)).filter(|&at| at < passes.len());
    let opened = opened.dedup().filter(has_ops).take(MOST_RUNS_AGAIN);
    let recent = AGES.into_iter().filter_map(|age| trained.get(age).copied()).filter(has_ops);
    let mut read = 0u64;
    let is_affordable = |&at: &usize| {
        let before = read;
        read = read.saturating_add(passes[at].pass.end_event.0.saturating_sub(passes[at].pass.first_event.0));
        before < MOST_EVENTS
    };
    opened.chain(recent).unique().take_while(is_affordable).sorted().rev().collect()
}

/// With the pass before, where a generator's or a rollout's forward ops may lie.
fn reach(rank: &Rank, at: usize) -> Range<EventId> {
    let passes = rank.steps.passes();
    passes[at.saturating_sub(1)].pass.first_event..passes[at].pass.end_event
}

/// What a report needs to give the same answer.
pub fn sampled_events(rank: &Rank) -> Vec<Range<EventId>> {
    chosen(rank).into_iter().map(|at| reach(rank, at)).collect()
}

fn read(rank: &Rank, at: usize) -> Vec<Pass<'_>> {
    let pass = &rank.steps.passes()[at].pass;
    let events = pass.first_event..pass.end_event.min(EventId(pass.first_event.0.saturating_add(MOST_EVENTS_IN_PASS)));
    let (mut exits, mut differentiated, mut losses, mut seed) =
        (Exits::default(), FxHashSet::default(), Vec::new(), None);
    for node in Node::all_in(rank, events.clone()) {
        let site = node.site_facts();
        if site.phase == Phase::Backward {
            losses.extend(seed.take());
            differentiated.extend(site.forward.and_then(|forward| rank.names.site(forward)).map(|it| it.stack));
        } else if node.traits().is(Special::SeedGradient) && !site.again {
            seed =
                node.inputs.first().filter(|it| it.tensor.layout.numel() == 1).and_then(|it| maker(rank, &it.tensor));
        }
        exits.add(&node);
    }
    let of_loss = |loss| Pass {
        graph: Ancestry::of(loss, reach(rank, at), &exits),
        events: events.clone(),
        loss: pass.loss,
        differentiated: differentiated.clone(),
    };
    losses.into_iter().chain(seed).take(MOST_LOSSES_IN_PASS).map(of_loss).collect()
}

pub fn sampled(rank: &Rank) -> Vec<Pass<'_>> {
    chosen(rank).into_iter().flat_map(|at| read(rank, at)).collect()
}

/// What a test finds at each site that it holds for in every call. One batch may have a size by chance.
pub fn at_every_call<'p, 'r, T>(
    passes: &'p [Pass<'r>],
    test: impl Fn(&'p Pass<'r>, usize) -> Option<T>,
) -> Vec<(&'p Vertex<'r>, T)> {
    let (mut refuted, mut found) = (FxHashSet::default(), Vec::<(&Vertex, T)>::new());
    for (pass, (place, vertex)) in
        passes.iter().flat_map(|pass| pass.graph.0.iter().enumerate().map(move |it| (pass, it)))
    {
        if !refuted.contains(&vertex.node.site) {
            match test(pass, place) {
                Some(_) if found.iter().any(|(known, _)| known.node.site == vertex.node.site) => {}
                Some(facts) => found.push((vertex, facts)),
                None => _ = refuted.insert(vertex.node.site),
            }
        }
    }
    found.retain(|(vertex, _)| !refuted.contains(&vertex.node.site));
    found
}
