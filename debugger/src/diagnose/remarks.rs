//! What is worth knowing of a run besides its failures.

use super::origin::walk::Walker;
use super::search::lineage::Lineage;
use super::search::skips::{Judge, Streak, streaks};
use crate::{Node, Place, Run};
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{EventId, NearMissKind, Skip, Summary};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;

const MOST_REMARKS_OF_A_KIND: usize = 5;
const MOST_STREAKS_EXAMINED: usize = 8;

pub struct Remark {
    pub rank: u32,
    pub place: Place,
    pub sign: Sign,
}

pub enum Sign {
    /// With the share of the dtype's range that was reached.
    Overflow(DType, f64),
    /// With the share of a gradient that became 0.
    Underflow(DType, f64),
    /// An op gave these values, or they came in from outside. A streak of skips may have followed, up to this one.
    NonFinite { stats: Stats, came_in: bool, skip: Option<Box<Skip>> },
}

/// The first few remarks, and only one for each line and module.
fn distinct(remarks: impl Iterator<Item = Remark>) -> impl Iterator<Item = Remark> {
    let mut seen = FxHashSet::default();
    remarks
        .filter(move |Remark { place, .. }| seen.insert((place.file.clone(), place.line, place.module.clone())))
        .take(MOST_REMARKS_OF_A_KIND)
}

/// The closest calls of each kind.
pub(super) fn near_misses(run: &Run) -> Vec<Remark> {
    let of_ranks = run.ranks.iter().flat_map(|rank| records!(rank, Summary::NearMiss).map(move |miss| (rank, miss)));
    let mut misses = Vec::from_iter(of_ranks);
    misses.sort_by(|a, b| b.1.share.total_cmp(&a.1.share));
    let of_kind = |kind, sign: fn(DType, f64) -> Sign| {
        distinct(misses.iter().filter(move |(_, miss)| miss.kind == kind).filter_map(move |(rank, miss)| {
            let sign = sign(DType::from_name(&miss.dtype)?, miss.share);
            Some(Remark { rank: rank.number, place: Place::of_site(rank, miss.op, miss.site), sign })
        }))
    };
    of_kind(NearMissKind::Overflow, Sign::Overflow).chain(of_kind(NearMissKind::Underflow, Sign::Underflow)).collect()
}

fn non_finite(rank: &Rank, op: EventId, skip: Option<&Skip>) -> Option<Remark> {
    let node = Node::get(rank, op)?;
    let stats = node.outputs.iter().filter_map(|output| output.stats).find(|stats| !stats.is_finite())?;
    let sign = Sign::NonFinite { stats, came_in: node.def().is_observation(), skip: skip.cloned().map(Box::new) };
    Some(Remark { rank: rank.number, place: node.place(), sign })
}

/// Where non-finite values began that nobody asked for, and that came to nothing.
pub(super) fn harmless(run: &Run) -> Vec<Remark> {
    let sightings = run.ranks.iter().flat_map(|rank| {
        records!(rank, Summary::Sighting).filter(|it| it.began).filter_map(|it| non_finite(rank, it.op, None))
    });
    distinct(run.ranks.iter().flat_map(skipped).chain(sightings)).collect()
}

/// Where the values began for which batches were given up.
fn skipped(rank: &Rank) -> Vec<Remark> {
    let (walker, lineage) = (Walker::new(rank, &[]), Lineage::of(rank));
    let judge = Judge { rank, walker: &walker, lineage: &lineage };
    let remark = |streak: Streak| {
        let last = streak.skips.last()?;
        non_finite(rank, judge.cause_of(last)?.origin.value.op, Some(last))
    };
    streaks(rank).into_iter().take(MOST_STREAKS_EXAMINED).filter_map(remark).collect()
}

/// A declaration that matches nothing is probably mistyped.
pub(super) fn unused_declarations(run: &Run, added: &[Harmless]) -> Vec<Harmless> {
    let recorded = run.ranks.iter().take(1).flat_map(|rank| &rank.start.harmless).map(|place| Harmless::parse(place));
    let is_used = |place: &Harmless| {
        run.ranks.iter().any(|rank| rank.names.sites().any(|(site, _)| place.covers(&rank.names, site)))
    };
    recorded.chain(added.iter().cloned()).filter(|place| !is_used(place)).collect()
}
