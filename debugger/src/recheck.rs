//! The ops that gave another result when the recording ran them again.

use crate::{Node, Run};
use gradtape_recorder::format::Summary;
use gradtape_recorder::read::Rank;

/// Other threads' ops may come between an op and the record of its recheck.
const MOST_EVENTS_SINCE_RECHECK: u64 = 1000;

pub(crate) struct FailedRecheck<'r> {
    pub node: Node<'r>,
    pub output: usize,
    /// The result that the program got was the odd one.
    pub is_outvoted: bool,
}

pub(crate) fn failed_rechecks(rank: &Rank) -> impl Iterator<Item = FailedRecheck<'_>> {
    rank.summary.iter().filter_map(|record| {
        let Summary::Mismatch { before, digest, outvoted } = *record else { return None };
        let recent = || Node::before(rank, before, MOST_EVENTS_SINCE_RECHECK).rev();
        let own = |node: &Node| node.outputs.iter().position(|it| it.stats.is_some_and(|stats| stats.digest == digest));
        // The result may have changed between its recording and its recheck.
        let latest = || recent().find(|node| !node.outputs.is_empty()).map(|node| (0, node));
        let (output, node) = recent().find_map(|node| Some((own(&node)?, node))).or_else(latest)?;
        Some(FailedRecheck { node, output, is_outvoted: outvoted })
    })
}

/// The first in a run, and how many followed.
pub(crate) struct Corruption<'r> {
    pub first: FailedRecheck<'r>,
    pub others: usize,
}

impl Corruption<'_> {
    pub fn of(run: &Run) -> Option<Corruption<'_>> {
        let mut all = run.ranks.iter().flat_map(failed_rechecks);
        Some(Corruption { first: all.next()?, others: all.count() })
    }
}
