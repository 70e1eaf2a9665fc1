//! Deciding which windows are worth a keyframe, by what keyframes have cost so far.

use super::store::Cost;
use super::window::Window;
use super::{Budgets, Context};
use crate::format::EventId;
use crate::record::detect::Reason;
use crate::write::{Priority, Space};
use std::time::Duration;

const MOST_REPEATS: u32 = 64;
const REPEATS_SHARE_OF_TIME: f64 = 0.02;
const REPEATS_GRACE: Duration = Duration::from_millis(500);
/// The first few spikes are kept whatever they cost, and later ones within a share of the time like repeats.
const SPIKES_ALWAYS_KEPT: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_secs(10);
/// Periods grow with the run, so that a long one has few keyframes more than a short one.
const PERIOD_SHARE_OF_RUN: f64 = 0.25;
const PERIODIC_SHARE_OF_TIME: f64 = 0.01;
/// The latest keyframe may say too little about the next: the first has no optimizer state.
const EXPECTED_BYTES_PER_SECOND: f64 = 500e6;

/// As the format has it.
pub fn name(reason: Reason) -> &'static str {
    match reason {
        Reason::Harm => "harm",
        Reason::Error => "error",
        Reason::Skips => "skipped updates",
        Reason::FirstNonFinite | Reason::NonFiniteAgain => "non-finite value",
        Reason::FirstStep => "first step",
        Reason::LastStep => "last step",
        Reason::Periodic => "periodic",
        Reason::Asked => "asked for",
        Reason::Spike => "spike",
    }
}

pub fn priority(reason: Reason) -> Priority {
    match reason {
        Reason::Harm | Reason::Error => Priority::Failure,
        Reason::Skips | Reason::FirstNonFinite | Reason::Asked => Priority::Wanted,
        Reason::NonFiniteAgain | Reason::Spike | Reason::FirstStep => Priority::Notable,
        Reason::Periodic | Reason::LastStep => Priority::Routine,
    }
}

#[derive(Default)]
pub struct Policy {
    budgets: Budgets,
    runs_on: bool,
    has_kept_training: bool,
    has_kept_any: bool,
    repeat_count: u32,
    repeats: Cost,
    spike_count: u32,
    spikes: Cost,
    periodic: Cost,
    latest_event: EventId,
    /// When the latest began, from the start of the recording.
    latest_at: Duration,
    latest: Cost,
}

impl Policy {
    pub fn new(budgets: Budgets, runs_on: bool) -> Policy {
        Policy { budgets, runs_on, ..Policy::default() }
    }

    pub fn first_step_bytes(&self, space: Space) -> u64 {
        self.budgets.first_step.min(space.spare_bytes)
    }

    /// The first pass with a backward, and the first without, are kept so that a healthy run replays too. So is one
    /// now and then, to run on from.
    pub fn routine_reason(&mut self, trains: bool, has_ops: bool) -> Option<Reason> {
        if has_ops && !self.has_kept_training && (trains || !self.has_kept_any) {
            (self.has_kept_training, self.has_kept_any) = (trains, true);
            return Some(Reason::FirstStep);
        }
        (self.runs_on && trains == self.has_kept_training).then_some(Reason::Periodic)
    }

    pub fn keeps_any_pass(&self) -> bool {
        !self.has_kept_any
    }

    fn period(&self, next_bytes: u64) -> Duration {
        let expected = Duration::from_secs_f64(next_bytes as f64 / EXPECTED_BYTES_PER_SECOND);
        let affordable = self.latest.time.max(expected).div_f64(PERIODIC_SHARE_OF_TIME);
        SHORTEST_PERIOD.max(self.latest_at.mul_f64(PERIOD_SHARE_OF_RUN)).max(affordable)
    }

    fn is_affordable(&self, reason: Reason, window: &Window, cx: &Context) -> bool {
        let (space, elapsed, expected) = (cx.journal.space(), cx.journal.elapsed(), window.expected_bytes());
        let room = if priority(reason) < Priority::Wanted { space.spare_bytes } else { space.keyframe_bytes };
        let time_allowed = REPEATS_GRACE + elapsed.mul_f64(REPEATS_SHARE_OF_TIME);
        match reason {
            _ if window.bytes() > room => false,
            Reason::FirstStep => window.bytes() <= self.first_step_bytes(space),
            Reason::Spike => self.spike_count < SPIKES_ALWAYS_KEPT || self.spikes.time <= time_allowed,
            Reason::NonFiniteAgain => {
                self.repeat_count < MOST_REPEATS
                    && self.repeats.bytes + expected <= self.budgets.repeats
                    && self.repeats.time <= time_allowed
            }
            Reason::Periodic => {
                // A large model's window breaks at the update, so its size leaves out the optimizer's state.
                let expected = expected.max(cx.storages.bytes(|storage| storage.is_state()));
                let is_due = self.periodic.bytes + expected <= self.budgets.periodic
                    && elapsed >= self.latest_at + self.period(expected);
                // Nothing runs on through ops that have been rotated out.
                let is_far = cx.journal.next_event().0 - self.latest_event.0 > space.share.recent_events() / 2;
                expected <= space.share.fed_bytes() && (is_due || is_far)
            }
            _ => true,
        }
    }

    /// If it returns true, the window counts as kept.
    pub fn admits(&mut self, reason: Reason, window: &Window, cx: &Context) -> bool {
        let is_affordable = self.is_affordable(reason, window, cx);
        if is_affordable {
            self.repeat_count += u32::from(reason == Reason::NonFiniteAgain);
            self.spike_count += u32::from(reason == Reason::Spike);
            (self.latest_at, self.latest_event) = (cx.journal.elapsed(), window.first_event());
            self.latest = Cost::default();
        }
        is_affordable
    }

    /// To the latest keyframe.
    pub fn charge(&mut self, reason: Option<Reason>, cost: Cost) {
        self.latest += cost;
        match reason {
            Some(Reason::NonFiniteAgain) => self.repeats += cost,
            Some(Reason::Spike) => self.spikes += cost,
            Some(Reason::Periodic) => self.periodic += cost,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_grows_with_the_run_and_with_the_cost_of_a_keyframe() {
        let period = |at_seconds, cost_millis, next_bytes| {
            let latest = Cost { bytes: 0, time: Duration::from_millis(cost_millis) };
            Policy { latest_at: Duration::from_secs(at_seconds), latest, ..Policy::default() }
                .period(next_bytes)
                .as_secs()
        };
        assert_eq!(
            [period(0, 5, 0), period(4000, 5, 0), period(40, 3000, 0), period(0, 5, 1 << 30)],
            [10, 1000, 300, 214]
        );
    }
}
