//! Counting the batches and updates that a program gives up for a non-finite value.

use super::{Flag, Reason};
use crate::format::{EventId, Skip, Summary, Tensor};
use crate::record::steps::{Check, EndedPass};
use rustc_hash::FxHashMap;

/// An op, and the non-finite value that it gave or found.
type Found = (EventId, Tensor);

#[derive(Default)]
struct ThisPass {
    /// The program has found a bad value in the forward pass, or has begun backward from one.
    failed_check: bool,
    /// The first in its graph or its backward pass.
    bad_value: Option<Found>,
    bad_gradient: Option<Found>,
}

#[derive(Default)]
pub struct Skips {
    pass: ThisPass,
    /// By a loss scaler's check, or under `None` the program's own.
    streaks: FxHashMap<Option<EventId>, u32>,
    /// Since the program's own streak began, it has thrown gradients or a batch away.
    has_discarded: bool,
    has_stalled: bool,
    skips: u64,
    passes: u64,
}

impl Skips {
    pub fn has_failed_check(&self) -> bool {
        self.pass.failed_check
    }

    pub fn has_bad_gradient(&self) -> bool {
        self.pass.bad_gradient.is_some()
    }

    pub fn may_have_stalled(&self) -> bool {
        !self.streaks.is_empty() || (self.skips >= Skip::STALLED_AT_END.into() && self.skips * 4 > self.passes)
    }

    pub fn take_stall(&mut self) -> bool {
        std::mem::take(&mut self.has_stalled)
    }

    pub fn gradients_are_dropped(&mut self) {
        self.has_discarded = true;
    }

    pub fn bad_value(&mut self, found: impl FnOnce() -> Found) {
        self.pass.bad_value.get_or_insert_with(found);
    }

    pub fn bad_gradient(&mut self, gradient: Tensor) {
        self.pass.bad_gradient = self.pass.bad_gradient.take().or(gradient.writer.map(|writer| (writer, gradient)));
    }

    /// Writes the skip before it is certain, since the program may exit at once.
    pub fn fail_check(&mut self, op: EventId, value: &Tensor, is_ruined: bool, flags: &mut Vec<Flag>) {
        if !std::mem::replace(&mut self.pass.failed_check, true) && !is_ruined {
            let skip = self.next_skip(None, (op, value.clone()));
            flags.push(Flag::Found(Summary::Skip(Skip { before_backward: true, ..skip })));
        }
    }

    fn next_skip(&mut self, check: Option<EventId>, (op, value): Found) -> Skip {
        let streak = self.streaks.entry(check).or_default().saturating_add(1);
        self.has_discarded &= check.is_some() || streak > 1;
        Skip { op, check, value, before_backward: false, streak, loss_scale: None, lost: None }
    }

    pub fn pass_ended(&mut self, ended: &EndedPass, is_ruined: bool, flags: &mut Vec<Flag>) {
        let (ThisPass { failed_check, bad_value, bad_gradient }, record) =
            (std::mem::take(&mut self.pass), &ended.record);
        self.passes += 1;
        for Check { first_parameter, bad } in &ended.checks {
            self.count(Some(*first_parameter), bad.clone(), record.loss_scale, flags);
        }
        let is_applied = record.update.is_some_and(|update| update.optimizer.is_some());
        let bad = match (is_applied, ended.is_scaled) {
            _ if record.skipped || is_ruined => None,
            (true, _) => bad_gradient.or(bad_value).filter(|_| ended.has_nothing_to_learn),
            (false, true) => None,
            (false, false) => bad_gradient,
        };
        let waits_with_bad_loss = !is_applied && !ended.is_scaled && record.loss.is_some_and(|it| !it.is_finite());
        // The record of a failed check was written at once.
        if failed_check && bad.is_none() && (!record.backward || waits_with_bad_loss) {
            self.lengthen_streak(None, flags);
            self.has_discarded |= !record.backward;
        } else if record.backward {
            self.count(None, bad, None, flags);
            self.has_discarded |= is_applied;
        }
    }

    /// Lengthens a check's streak if it found a bad value, and ends it otherwise.
    fn count(&mut self, check: Option<EventId>, bad: Option<Found>, loss_scale: Option<f64>, flags: &mut Vec<Flag>) {
        if let Some(found) = bad {
            flags.push(Flag::Found(Summary::Skip(Skip { loss_scale, ..self.next_skip(check, found) })));
            let streak = self.lengthen_streak(check, flags);
            flags.extend((streak > Skip::STALLED_AT_END).then_some(Flag::Stalling));
        } else if let Some(streak) = self.streaks.remove(&check) {
            flags.extend((streak >= Skip::STALLED).then_some(Flag::StallEnded));
            flags.push(Flag::Found(Summary::Recovered { check, accumulated: check.is_none() && !self.has_discarded }));
        }
    }

    fn lengthen_streak(&mut self, check: Option<EventId>, flags: &mut Vec<Flag>) -> u32 {
        let streak = self.streaks.entry(check).or_default();
        (*streak, self.skips) = (streak.saturating_add(1), self.skips + 1);
        // By the time that the run ends, the model may be gone. So each length that can count as a stall is kept.
        match *streak {
            2 => flags.push(Flag::Keep(Reason::NonFiniteAgain)),
            Skip::STALLED_AT_END | Skip::STALLED => flags.push(Flag::Keep(Reason::Skips)),
            _ => {}
        }
        self.has_stalled |= *streak == Skip::STALLED;
        *streak
    }
}
