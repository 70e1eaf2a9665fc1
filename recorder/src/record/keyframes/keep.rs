//! Deciding which windows become keyframes, and writing those.

use super::store::{Cost, Source};
use super::window::{Content, Piece};
use crate::format::{KeyframeStart, Stream, Summary};
use crate::record::{Host, Ledger};
use std::time::Duration;

const MOST_REPEATS: u32 = 64;
const REPEATS_SHARE_OF_TIME: f64 = 0.02;
const REPEATS_GRACE: Duration = Duration::from_millis(500);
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
        }
    }
}

/// What keyframes have cost so far.
#[derive(Default)]
pub struct Kept {
    repeat_count: u32,
    repeats: Cost,
    periodic: Cost,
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
    fn is_worth_keeping(&self, reason: Reason) -> bool {
        let Ledger { window, kept, started, .. } = self;
        let (budgets, forecast) = (&window.budgets, window.bytes.max(window.previous_bytes));
        match reason {
            Reason::FirstStep => window.bytes <= budgets.first_step,
            Reason::NonFiniteAgain => {
                kept.repeat_count < MOST_REPEATS
                    && kept.repeats.bytes + forecast <= budgets.repeats
                    && kept.repeats.time <= REPEATS_GRACE + started.elapsed().mul_f64(REPEATS_SHARE_OF_TIME)
            }
            // A large model's window breaks at the update, so its size leaves out the optimizer's state.
            Reason::Periodic if self.runs_on => {
                let forecast = forecast.max(self.storages.state_bytes());
                kept.periodic.bytes + forecast <= budgets.periodic
                    && started.elapsed() >= kept.latest_at + kept.period(forecast)
            }
            Reason::Periodic => false,
            _ => true,
        }
    }

    /// Writes the window as a keyframe, if it is whole and affordable. It stays open until the next cut.
    pub(in crate::record) fn keep(&mut self, reason: Reason, host: &mut dyn Host) {
        if self.window.is_kept() || self.window.broken || !self.is_worth_keeping(reason) {
            return;
        }
        self.kept.repeat_count += u32::from(reason == Reason::NonFiniteAgain);
        (self.kept.latest_at, self.kept.latest) = (self.started.elapsed(), Cost::default());
        self.summarise(Summary::KeyframeStart(KeyframeStart {
            first_event: self.window.first_event,
            first_record: self.writer.next_id(Stream::Keyframes),
            reason: reason.text().to_owned(),
            settings: host.settings(),
        }));
        self.window.kept_for = Some(reason);
        // The batch goes before the parameters, in case the job is killed halfway.
        let mut pieces = std::mem::take(&mut self.window.pieces);
        pieces.sort_by_key(|piece| matches!(piece.content, Content::Held(_)));
        for piece in &pieces {
            self.write_piece(piece, host);
        }
        self.window.copies = Vec::new();
        self.write_draws(host);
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
