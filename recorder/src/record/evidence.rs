//! Holding on to the events and keyframes that a summary record points to, so that rotation takes others first.

use super::Ledger;
use crate::format::{EventId, HarmKind, Skip, Summary};
use crate::write::Worth;

/// How many windows before a failure are held with it. A diagnosis compares an op with its earlier steps.
const EARLIER_WINDOWS: u64 = 8;
/// A memory diagnosis reads about this many events.
const EVENTS_BEFORE_AN_ERROR: u64 = 400_000;

impl Ledger {
    /// What the failure that has just shown is worth. One that the run may shrug off never counts as the first.
    fn worth_of_failure(&mut self, is_grave: bool) -> Worth {
        if !is_grave || self.first_failure.is_some() {
            return Worth::Failure;
        }
        self.first_failure = Some(EventId(self.next_event().0.saturating_sub(1)));
        Worth::FirstFailure
    }

    /// Holds the events from `origin` on, with a few steps before, and the keyframes at both ends.
    pub(super) fn hold_from(&mut self, origin: EventId, worth: Worth) {
        let now = self.next_event().0;
        let earlier = origin.0.saturating_sub(self.window.length(now) * EARLIER_WINDOWS);
        for event in [origin.0, now] {
            self.writer.hold(earlier..event + 1, worth);
        }
        self.space = self.writer.space();
    }

    pub(super) fn hold_evidence(&mut self, record: &Summary) {
        let now = self.next_event();
        let (origin, worth) = match record {
            Summary::Sighting(sighting) => return self.writer.hold(sighting.op.0..sighting.op.0 + 1, Worth::Wanted),
            Summary::Spike(_) => (now, Worth::Notable),
            Summary::Harm(harm) if harm.kind == HarmKind::Suspected => return,
            Summary::Harm(harm) => (harm.origin.unwrap_or(harm.op), self.worth_of_failure(harm.kind.is_certain())),
            Summary::Skip(skip) if skip.streak == Skip::STALLED => (skip.op, self.worth_of_failure(true)),
            Summary::Mismatch { .. } => (now, self.worth_of_failure(true)),
            Summary::Exit(_) => (now, Worth::Failure),
            Summary::Error(raised) => {
                let op = raised.op.unwrap_or(now);
                self.writer.hold(op.0.saturating_sub(EVENTS_BEFORE_AN_ERROR)..op.0 + 1, Worth::Failure);
                (op, Worth::Failure)
            }
            _ => return,
        };
        self.hold_from(origin, worth);
    }
}
