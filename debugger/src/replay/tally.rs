//! Comparing what ran with what was recorded.

use super::cursor::Fate;
use super::{Difference, Fidelity, Replay};
use crate::Node;
use crate::describe::StatsFacts;
use crate::diagnose::Witness;
use crate::words::counted;
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::EventId;
use std::collections::BTreeMap;
use xxhash_rust::xxh3::Xxh3Default;

fn is_close(recorded: &Stats, replayed: &Stats, dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::F64 | DType::C128 => 1e-8,
        DType::F32 | DType::C64 => 1e-3,
        _ => 5e-2,
    };
    let figures = |stats: &Stats| [stats.min, stats.max, stats.mean, stats.rms];
    let allowed = tolerance * recorded.peak().max(replayed.peak()) + dtype.smallest_normal().min(1e-4);
    (recorded.nan, recorded.pos_inf, recorded.neg_inf) == (replayed.nan, replayed.pos_inf, replayed.neg_inf)
        && figures(recorded).into_iter().zip(figures(replayed)).all(|(a, b)| (a - b).abs() <= allowed)
}

/// The comparison so far.
pub(super) struct Tally {
    pub replay: Replay,
    /// Other bits are to be expected.
    pub lenient: bool,
    /// Ops before this are compared too, but are no part of the step.
    first_event: EventId,
    digest: Xxh3Default,
    witness: Option<Witness>,
    refusals: BTreeMap<String, u64>,
}

impl Tally {
    pub fn new(replay: Replay, first_event: EventId, witness: Option<Witness>) -> Tally {
        Tally { replay, lenient: false, first_event, digest: Xxh3Default::new(), witness, refusals: BTreeMap::new() }
    }

    pub fn finish(self) -> Replay {
        let mut replay = Replay { digest: format!("{:016x}", self.digest.digest()), ..self.replay };
        let refusals = self.refusals.iter();
        replay
            .notes
            .extend(refusals.map(|(reason, &count)| format!("{} did not run: {reason}.", counted(count, "op"))));
        replay.notes.dedup();
        replay
    }

    /// The first op with other bits is kept, unless it was close and a later one is not.
    fn differs(&mut self, fidelity: Fidelity, difference: Difference) {
        if fidelity > self.replay.result {
            (self.replay.result, self.replay.first_difference) = (fidelity, Some(difference));
        }
    }

    pub fn count(&mut self, node: &Node, fate: Fate) {
        let outcome = match fate {
            Fate::Substituted(reason) => {
                self.replay.substituted += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Fate::Skipped(reason) => {
                self.replay.skipped += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Fate::Ran(outcome) => outcome,
        };
        let in_step = node.id >= self.first_event;
        *if in_step { &mut self.replay.ops } else { &mut self.replay.earlier_ops } += 1;
        if let Some(witness) = self.witness
            && in_step
            && witness.site == node.site
            && (witness.recurs || witness.op == node.id)
        {
            let again = match (&outcome, witness.kind) {
                (Ok(all), Some(kind)) => all.iter().flatten().any(|stats| kind.count(Some(&stats.to_stats())) > 0),
                (outcome, kind) => kind.is_none() && outcome.is_err() == witness.saved_by.is_none(),
            };
            self.replay.failure_ran = true;
            self.replay.reproduced = self.replay.reproduced.max(Some(again));
        }
        let by_error = |error| Difference { place: node.place(), recorded: None, replayed: None, error: Some(error) };
        match (outcome, &node.error) {
            (Err(_), Some(_)) => {}
            (Err(error), None) => self.differs(Fidelity::Diverged, by_error(format!("The replay raised: {error}"))),
            (Ok(_), Some(error)) => {
                self.differs(Fidelity::Diverged, by_error(format!("Only the recording raised: {error}")))
            }
            (Ok(all), None) => self.compare(node, &all),
        }
    }

    fn compare(&mut self, node: &Node, all: &[Option<StatsFacts>]) {
        for (index, output) in node.outputs.iter().enumerate() {
            let Some(recorded) = output.stats else { continue };
            let facts = all.get(index).cloned().flatten();
            let replayed = facts.as_ref().map(StatsFacts::to_stats);
            if node.id >= self.first_event {
                self.digest.update(&replayed.unwrap_or_default().digest.to_le_bytes());
            }
            if replayed.is_none_or(|replayed| replayed.digest != recorded.digest) {
                let close = self.lenient
                    && replayed.is_some_and(|replayed| is_close(&recorded, &replayed, output.tensor.layout.dtype));
                let difference = Difference {
                    place: node.place(),
                    recorded: Some(StatsFacts::new(&recorded, true)),
                    replayed: facts,
                    error: None,
                };
                self.differs(if close { Fidelity::Close } else { Fidelity::Diverged }, difference);
            }
        }
    }
}
