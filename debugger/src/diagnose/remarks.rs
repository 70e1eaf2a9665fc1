//! What is worth knowing of a run besides its failures.

use crate::words::{non_finite, number};
use crate::{Node, Place, Run};
use gradtape_kernels::DType;
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{NearMiss, NearMissKind, Summary};
use rustc_hash::FxHashSet;
use serde::Serialize;

const MOST_REMARKS_OF_A_KIND: usize = 5;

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
    let mut misses: Vec<_> = (run.ranks.iter())
        .flat_map(|rank| rank.summary.iter().map(move |record| (rank, record)))
        .filter_map(|(rank, record)| if let Summary::NearMiss(miss) = record { Some((rank, miss)) } else { None })
        .collect();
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
        rank.summary.iter().filter_map(move |record| match record {
            Summary::Sighting(sighting) if sighting.began => {
                let node = Node::get(rank, sighting.op)?;
                let stats = node.outputs.iter().filter_map(|output| output.stats).find(|stats| !stats.is_finite())?;
                let verb = if node.def().is_observation() { "came in with" } else { "gave" };
                Some(Remark {
                    kind: "nonfinite",
                    rank: rank.number,
                    place: node.place(),
                    text: format!("{verb} {}", non_finite(&stats)),
                })
            }
            _ => None,
        })
    });
    distinct(sightings).collect()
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
