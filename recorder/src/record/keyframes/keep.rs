//! Deciding which windows become keyframes, and writing those.

use super::store::{Cost, Source};
use super::window::{Content, Piece};
use crate::format::{EventId, KeyframeStart, Stream, Summary};
use crate::record::{Call, Host, Ledger};
use crate::write::Worth;
use std::time::Duration;

/// A smaller keyframe is written too quickly for a kill in the middle to matter.
const LARGE_BYTES: u64 = 8 << 20;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Harm,
    Error,
    Skips,
    FirstNonFinite,
    NonFiniteAgain,
    Asked,
    Spike,
    FirstStep,
    Periodic,
}

impl Reason {
    fn text(self) -> &'static str {
        match self {
            Reason::Harm => "harm",
            Reason::Error => "error",
            Reason::Skips => "skipped updates",
            Reason::FirstNonFinite | Reason::NonFiniteAgain => "non-finite value",
            Reason::FirstStep => "first step",
            Reason::Periodic => "periodic",
            Reason::Asked => "asked for",
            Reason::Spike => "spike",
        }
    }

    fn worth(self) -> Worth {
        match self {
            Reason::Harm | Reason::Error => Worth::Failure,
            Reason::Skips | Reason::FirstNonFinite | Reason::Asked => Worth::Wanted,
            Reason::NonFiniteAgain | Reason::Spike | Reason::FirstStep => Worth::Notable,
            Reason::Periodic => Worth::Routine,
        }
    }
}

/// What keyframes have cost so far.
#[derive(Default)]
pub struct Kept {
    repeat_count: u32,
    repeats: Cost,
    spike_count: u32,
    spikes: Cost,
    periodic: Cost,
    /// The user has asked for a step, and none has been kept since.
    is_asked: bool,
    latest_event: EventId,
    /// When the latest began, from the start of the recording.
    latest_at: Duration,
    pub(super) latest: Cost,
}

impl Kept {
    fn period(&self, next_bytes: u64) -> Duration {
        let expected = Duration::from_secs_f64(next_bytes as f64 / EXPECTED_BYTES_PER_SECOND);
        let affordable = self.latest.time.max(expected).div_f64(PERIODIC_SHARE_OF_TIME);
        SHORTEST_PERIOD.max(self.latest_at.mul_f64(PERIOD_SHARE_OF_RUN)).max(affordable)
    }
}

impl Ledger {
    fn room_for(&self, reason: Reason) -> u64 {
        if reason.worth() < Worth::Wanted { self.space.spare_bytes } else { self.space.keyframe_bytes }
    }

    fn is_worth_keeping(&self, reason: Reason) -> bool {
        let Ledger { window, kept, started, .. } = self;
        let (budgets, forecast) = (&window.budgets, window.bytes.max(window.previous_bytes));
        let (share, time_allowed) =
            (self.space.share, REPEATS_GRACE + started.elapsed().mul_f64(REPEATS_SHARE_OF_TIME));
        match reason {
            _ if window.bytes > self.room_for(reason) => false,
            Reason::FirstStep => window.bytes <= self.first_step_bytes(),
            Reason::Spike => kept.spike_count < SPIKES_ALWAYS_KEPT || kept.spikes.time <= time_allowed,
            Reason::NonFiniteAgain => {
                kept.repeat_count < MOST_REPEATS
                    && kept.repeats.bytes + forecast <= budgets.repeats
                    && kept.repeats.time <= time_allowed
            }
            // A large model's window breaks at the update, so its size leaves out the optimizer's state.
            Reason::Periodic if self.runs_on => {
                let forecast = forecast.max(self.storages.state_bytes());
                let is_due = kept.periodic.bytes + forecast <= budgets.periodic
                    && started.elapsed() >= kept.latest_at + kept.period(forecast);
                // Nothing runs on through ops that have been rotated out.
                let is_far = self.next_event().0 - kept.latest_event.0 > share.recent_events() / 2;
                forecast <= share.fed_bytes() && (is_due || is_far)
            }
            Reason::Periodic => false,
            _ => true,
        }
    }

    pub(in crate::record) fn first_step_bytes(&self) -> u64 {
        self.window.budgets.first_step.min(self.space.spare_bytes)
    }

    /// Writes the window as a keyframe, if it is whole and affordable. It stays open until the next cut.
    pub(in crate::record) fn keep(&mut self, reason: Reason, host: &mut dyn Host) {
        self.keep_for(reason, None, host);
    }

    /// `guilty` is the op that has just given a non-finite value.
    pub(in crate::record) fn keep_for(
        &mut self,
        reason: Reason,
        guilty: Option<(&Call, EventId)>,
        host: &mut dyn Host,
    ) {
        let (first_event, now) = (self.window.first_event, self.next_event().0);
        // A failure's own records come first, and may have made its events worth more than any reason does.
        let is_first_failure = self.first_failure.is_some_and(|event| event >= first_event);
        let worth = if is_first_failure { Worth::FirstFailure } else { reason.worth() };
        if self.window.is_kept() && worth > Worth::Routine {
            self.writer.hold(now..now + 1, worth);
        }
        if self.window.is_kept() || self.window.broken || !self.is_worth_keeping(reason) {
            return;
        }
        self.kept.repeat_count += u32::from(reason == Reason::NonFiniteAgain);
        self.kept.spike_count += u32::from(reason == Reason::Spike);
        (self.kept.latest_at, self.kept.latest_event) = (self.started.elapsed(), first_event);
        self.kept.latest = Cost::default();
        self.window.limit = self.space.keyframe_bytes;
        self.writer.begin_keyframe(first_event.0, worth);
        if self.window.bytes.max(self.window.previous_bytes) > LARGE_BYTES {
            guilty.into_iter().for_each(|(call, id)| self.write_spare(call, id, host));
            self.writer.flush();
        }
        let (first_record, settings) = (self.writer.next_id(Stream::Keyframes), host.settings());
        self.window.kept_for = Some(reason);
        // The batch goes before the parameters, in case the job is killed halfway.
        let mut pieces = std::mem::take(&mut self.window.pieces);
        pieces.sort_by_key(|piece| matches!(piece.content, Content::Held(_)));
        for piece in &pieces {
            self.write_piece(piece, host);
        }
        self.window.copies = Vec::new();
        self.write_draws(host);
        // It is announced only now, so that a keyframe which a trace shows has all that its events need.
        let reason = reason.text().to_owned();
        self.summarise(Summary::KeyframeStart(KeyframeStart {
            first_event,
            first_record,
            reason,
            settings,
            spare: false,
        }));
    }

    /// Before backward has ended, the window may yet be cut or lack what is to come, so the request waits.
    pub(in crate::record) fn ask_to_keep(&mut self, host: &mut dyn Host) {
        self.kept.is_asked = true;
        if self.pass.has_run_backward() {
            self.keep_if_asked(host);
        }
    }

    pub(in crate::record) fn keep_if_asked(&mut self, host: &mut dyn Host) {
        self.kept.is_asked |= self.signal.take() | self.writer.take_request();
        if self.kept.is_asked {
            self.keep(Reason::Asked, host);
            let is_too_large = !self.window.is_kept() && self.window.bytes > self.space.keyframe_bytes;
            if is_too_large {
                self.tell_of_refusal();
            }
            self.kept.is_asked = !self.window.is_kept() && !is_too_large;
        }
    }

    pub(super) fn write_piece(&mut self, piece: &Piece, host: &mut dyn Host) {
        let source = match piece.content {
            Content::Copied(at) => Source::Bytes(&self.window.copies[at..]),
            Content::Held(handle) => Source::Storage(handle),
        };
        let cost = self.store.write(&piece.need, source, &mut self.writer, host);
        self.charge(cost);
    }

    pub(super) fn charge(&mut self, cost: Cost) {
        self.kept.latest += cost;
        match self.window.kept_for {
            Some(Reason::NonFiniteAgain) => self.kept.repeats += cost,
            Some(Reason::Spike) => self.kept.spikes += cost,
            Some(Reason::Periodic) => self.kept.periodic += cost,
            _ => {}
        }
    }

    pub(super) fn end_keyframe(&mut self) {
        if self.window.kept_for.take().is_none() {
            return;
        }
        // A partial window has too little of the model, which would all have to be fed.
        let runs_on = self.runs_on && !self.window.broken && !self.window.is_partial;
        self.writer.end_keyframe();
        let end_record = self.writer.next_id(Stream::Keyframes);
        self.summarise(Summary::KeyframeEnd { end_event: self.next_event(), end_record, runs_on });
        if runs_on {
            self.feed_from_this_window();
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
            Kept { latest_at: Duration::from_secs(at_seconds), latest, ..Kept::default() }.period(next_bytes).as_secs()
        };
        assert_eq!(
            [period(0, 5, 0), period(4000, 5, 0), period(40, 3000, 0), period(0, 5, 1 << 30)],
            [10, 1000, 300, 214]
        );
    }
}
