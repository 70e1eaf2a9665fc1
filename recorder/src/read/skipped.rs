//! The records of a chunk that could not be decoded, and why.

use std::collections::BTreeMap;
use std::ops::Range;

/// A forged chunk could otherwise take far more memory here than it has bytes.
const MOST_RUNS: usize = 16;
const MOST_KINDS: usize = 8;

pub(super) enum Reason<'k> {
    /// It is how a report leaves a record out. In any other trace it is damage.
    Nil,
    /// A later release added this kind.
    Unknown(&'k str),
    Damaged,
}

#[derive(Default)]
pub(super) struct Skipped {
    /// Places in the chunk. Where there are too many runs, the last covers the rest.
    pub damaged: Vec<Range<u64>>,
    pub nil: Vec<Range<u64>>,
    /// How many there are of each kind.
    pub unknown: BTreeMap<String, u64>,
}

fn extend(runs: &mut Vec<Range<u64>>, at: u64) {
    let is_full = runs.len() == MOST_RUNS;
    match runs.last_mut().filter(|last| last.end == at || is_full) {
        Some(last) => last.end = at + 1,
        None => runs.push(at..at + 1),
    }
}

/// From what became of each record in turn.
impl<'k> FromIterator<Option<Reason<'k>>> for Skipped {
    fn from_iter<I: IntoIterator<Item = Option<Reason<'k>>>>(reasons: I) -> Skipped {
        let mut skipped = Skipped::default();
        for (at, reason) in (0..).zip(reasons) {
            match reason {
                Some(Reason::Nil) => extend(&mut skipped.nil, at),
                Some(Reason::Damaged) => extend(&mut skipped.damaged, at),
                Some(Reason::Unknown(kind)) => {
                    let is_listed = skipped.unknown.len() < MOST_KINDS || skipped.unknown.contains_key(kind);
                    *skipped.unknown.entry(if is_listed { kind } else { "..." }.to_owned()).or_default() += 1;
                }
                None => {}
            }
        }
        skipped
    }
}
