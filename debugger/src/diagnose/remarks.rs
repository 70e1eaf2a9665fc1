//! What is worth knowing of a run besides its failures.

use super::origin::walk::Walker;
use super::search::lineage::Lineage;
use super::search::skips::{Judge, Streak, streaks};
use crate::words::{counted, non_finite, number};
use crate::{Node, Place, Run};
use gradtape_kernels::DType;
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{NearMiss, NearMissKind, Summary};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;
use serde::Serialize;

const MOST_REMARKS_OF_A_KIND: usize = 5;
const MOST_STREAKS_EXAMINED: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Remark {
    /// `overflow`, `underflow` or `nonfinite`.
    pub kind: &'static str,
    pub rank: u32,
    #[serde(flatten)]
    pub place: Place,
    pub text: String,
}

/// The first few remarks, and only one for each line and module.
fn distinct(remarks: impl Iterator<Item = Remark>) -> impl Iterator<Item = Remark> {
    let mut seen = FxHashSet::default();
    remarks
        .filter(move |Remark { place, .. }| seen.insert((place.file.clone(), place.line, place.module.clone())))
        .take(MOST_REMARKS_OF_A_KIND)
}

fn describe(miss: &NearMiss) -> Option<(&'static str, String)> {
    let (dtype, percent) = (DType::from_name(&miss.dtype)?, (miss.share * 100.0).floor());
    match miss.kind {
        NearMissKind::Overflow => Some((
            "overflow",
            format!("reached {}, {percent}% of the most that {dtype} holds", number(miss.share * dtype.largest())),
        )),
        NearMissKind::Underflow => {
            Some(("underflow", format!("{percent}% of this gradient underflowed to zero in {dtype}")))
        }
        NearMissKind::Other => None,
    }
}

/// The closest calls of each kind.
pub(super) fn near_misses(run: &Run) -> Vec<Remark> {
    let of_ranks = run.ranks.iter().flat_map(|rank| records!(rank, Summary::NearMiss).map(move |miss| (rank, miss)));
    let mut misses = Vec::from_iter(of_ranks);
    misses.sort_by(|a, b| b.1.share.total_cmp(&a.1.share));
    let of_kind = |wanted| {
        distinct(misses.iter().filter(move |(_, miss)| miss.kind == wanted).filter_map(|(rank, miss)| {
            let (kind, text) = describe(miss)?;
            Some(Remark { kind, rank: rank.number, place: Place::of_site(rank, miss.op, miss.site), text })
        }))
    };
    of_kind(NearMissKind::Overflow).chain(of_kind(NearMissKind::Underflow)).collect()
}

/// Where non-finite values began that nobody asked for, and that came to nothing.
pub(super) fn harmless(run: &Run) -> Vec<Remark> {
    let sightings = run.ranks.iter().flat_map(|rank| {
        records!(rank, Summary::Sighting).filter(|sighting| sighting.began).filter_map(move |sighting| {
            let node = Node::get(rank, sighting.op)?;
            Some(Remark { kind: "nonfinite", rank: rank.number, place: node.place(), text: what_it_gave(&node)? })
        })
    });
    distinct(run.ranks.iter().flat_map(skipped).chain(sightings)).collect()
}

/// Where the values began for which batches were given up.
fn skipped(rank: &Rank) -> Vec<Remark> {
    let (walker, lineage) = (Walker::new(rank, &[]), Lineage::of(rank));
    let judge = Judge { rank, walker: &walker, lineage: &lineage };
    let remark = |streak: Streak| {
        let last = streak.skips.last()?;
        let origin = judge.cause_of(last)?.origin.value;
        let node = Node::get(rank, origin.op)?;
        let sequel = match last.check {
            Some(_) => format!("the scaler skipped {}", counted(last.streak.into(), "update")),
            None => format!("the program gave up {}", counted(last.streak.into(), "batch")),
        };
        let text = format!("{}, and {sequel}", what_it_gave(&node)?);
        Some(Remark { kind: "nonfinite", rank: rank.number, place: node.place(), text })
    };
    streaks(rank).into_iter().take(MOST_STREAKS_EXAMINED).filter_map(remark).collect()
}

fn what_it_gave(node: &Node) -> Option<String> {
    let stats = node.outputs.iter().filter_map(|output| output.stats).find(|stats| !stats.is_finite())?;
    Some(format!("{} {}", if node.def().is_observation() { "came in with" } else { "gave" }, non_finite(&stats)))
}

/// A declaration that matches nothing is probably mistyped.
pub(super) fn unused_declarations(run: &Run, added: &[Harmless]) -> Vec<String> {
    let recorded = run.ranks.iter().take(1).flat_map(|rank| &rank.start.harmless).map(|place| Harmless::parse(place));
    let is_used = |place: &Harmless| {
        run.ranks.iter().any(|rank| rank.names.sites().any(|(site, _)| place.covers(&rank.names, site)))
    };
    let unused = recorded.chain(added.iter().cloned()).filter(|place| !is_used(place));
    unused.map(|place| format!("{place} is declared harmless, but no op ran at such a line or module.")).collect()
}
