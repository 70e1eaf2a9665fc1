//! Comparing what ran with what was recorded.

use super::cursor::Execution;
use super::tolerance::{Drift, Likeness};
use super::{Backend, Difference, Fidelity, Replay, Witness};
use crate::Node;
use crate::describe::StatsFacts;
use crate::words::counted;
use gradtape_recorder::format::{Effect, EventId, Output};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::Xxh3Default;

/// The comparison so far.
pub(super) struct Tally {
    pub replay: Replay,
    /// Other bits are to be expected.
    pub lenient: bool,
    /// Ops before this are compared too, but are no part of the step.
    first_event: EventId,
    digest: Xxh3Default,
    drift: Drift,
    witness: Option<Witness>,
    refusals: BTreeMap<String, u64>,
}

impl Tally {
    pub fn new(replay: Replay, first_event: EventId, witness: Option<Witness>) -> Tally {
        let (digest, drift) = (Xxh3Default::new(), Drift::default());
        Tally { replay, lenient: false, first_event, digest, drift, witness, refusals: BTreeMap::new() }
    }

    pub fn finish(self) -> Replay {
        let mut replay = Replay { digest: format!("{:016x}", self.digest.digest()), ..self.replay };
        let refusals =
            self.refusals.iter().map(|(reason, &count)| format!("{} did not run: {reason}.", counted(count, "op")));
        replay.notes.extend(refusals);
        if !replay.is_whole() || replay.unjudged > 0 {
            replay.result = replay.result.max(Fidelity::Partial);
        }
        replay.notes.dedup();
        replay
    }

    /// The first op with other bits is kept, unless it was close and a later one is not.
    fn differs(&mut self, fidelity: Fidelity, difference: Difference) {
        if fidelity > self.replay.result {
            (self.replay.result, self.replay.first_difference) = (fidelity, Some(difference));
        }
    }

    pub fn count(&mut self, node: &Node, execution: Execution, backend: &mut dyn Backend) {
        let outcome = match execution {
            Execution::Drawn => return,
            Execution::Opened => {
                self.lenient = true;
                return self.drift.opens(node);
            }
            Execution::Substituted(reason) => {
                self.replay.substituted += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Execution::Skipped(reason) => {
                self.replay.skipped += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Execution::Ran(outcome) => outcome,
        };
        let in_step = node.id >= self.first_event;
        *if in_step { &mut self.replay.ops } else { &mut self.replay.earlier_ops } += 1;
        if let Some(witness) = &mut self.witness {
            witness.cause.take_if(|cause| *cause == node.id);
        }
        if let Some(witness) = self.witness
            && witness.cause.is_none()
            && in_step
            && witness.site == node.site
            && (witness.recurs || witness.op == node.id)
        {
            let again = match (&outcome, witness.kind) {
                (Ok(all), Some(kind)) => all.iter().flatten().any(|stats| kind.count(Some(&stats.to_stats())) > 0),
                (outcome, kind) => kind.is_none() && outcome.is_err() == witness.saved_by.is_none(),
            };
            // A value that went bad earlier in the replay, and only passes through here, is another failure.
            let again = again && !self.drift.feeds_stray_values_to(node);
            self.replay.failure_ran = true;
            self.replay.reproduced = self.replay.reproduced.max(Some(again));
        }
        let by_error = |error| Difference::by_error(node.place(), error);
        match (outcome, &node.error) {
            (Err(_), Some(_)) => {}
            (Err(error), None) => self.differs(Fidelity::Diverged, by_error(format!("The replay raised: {error}"))),
            (Ok(_), Some(error)) => {
                self.differs(Fidelity::Diverged, by_error(format!("Only the recording raised: {error}")))
            }
            (Ok(all), None) => self.compare(node, &all, backend),
        }
    }

    fn compare(&mut self, node: &Node, all: &[Option<StatsFacts>], backend: &mut dyn Backend) {
        let replayed: Vec<_> = all.iter().map(|facts| facts.as_ref().map(StatsFacts::to_stats)).collect();
        let is_open = self.lenient && self.replay.result != Fidelity::Diverged;
        let likeness = self.drift.judge(node, &replayed, is_open.then_some(backend));
        let has_values =
            |it: &&Output| matches!(it.effect, Effect::New | Effect::Written) && it.tensor.layout.numel() > 0;
        let is_unmeasured = node.outputs.iter().filter(has_values).map(|it| it.stats.is_none()).min() == Some(true);
        self.replay.unjudged += u64::from(is_unmeasured || likeness.contains(&Likeness::Unknown));
        for (index, output) in node.outputs.iter().enumerate() {
            let Some(recorded) = output.stats else { continue };
            let digest = replayed.get(index).copied().flatten().map(|stats| stats.digest);
            if node.id >= self.first_event {
                self.digest.update(&digest.unwrap_or_default().to_le_bytes());
            }
            if digest != Some(recorded.digest) {
                let difference = Difference {
                    place: node.place(),
                    recorded: Some(StatsFacts::new(&recorded, true)),
                    replayed: all.get(index).cloned().flatten(),
                    error: None,
                };
                let fidelity = match likeness[index] {
                    Likeness::Close => Fidelity::Close,
                    Likeness::Unknown => Fidelity::Partial,
                    Likeness::Far => Fidelity::Diverged,
                };
                self.differs(fidelity, difference);
            }
        }
    }
}
