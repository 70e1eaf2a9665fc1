//! Numbering steps.
//!
//! Which optimizer counts is known only in hindsight: one that falls silent may have stopped, or may be waiting its
//! turn. So passes record their updates, and the reader numbers them.

use crate::format::{EventId, Pass};
use rustc_hash::FxHashMap;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct NumberedPass {
    pub step: u64,
    /// Its place within the step.
    pub number: u32,
    /// Its update completed the step.
    pub ends_step: bool,
    pub pass: Pass,
}

#[derive(Debug, Default)]
pub struct Steps {
    passes: Vec<NumberedPass>,
    completed: u64,
    /// Where a report's reproducer begins, and the step that it stands for.
    pub(super) reproducer: Option<(EventId, u64)>,
}

/// For each pass, how many steps its update completes. More than one makes up for passes lost to damage.
fn advances(passes: &[Pass]) -> Vec<u64> {
    let has_optimizer = passes.iter().any(|pass| pass.update.is_some_and(|update| update.optimizer.is_some()));
    let updates: Vec<_> = (passes.iter().enumerate())
        .filter_map(|(index, pass)| Some((index, pass.update?)))
        .filter(|(_, update)| update.optimizer.is_some() == has_optimizer)
        .collect();
    let last_counts: FxHashMap<_, _> = updates.iter().map(|(_, update)| (update.optimizer, update.count)).collect();

    #[derive(Default)]
    struct Turns {
        count: u64,
        /// Its updates since the lead's latest, and the most that it ever made between two of the lead's.
        since_lead: u64,
        most_between: u64,
    }
    let mut turns: FxHashMap<Option<u32>, Turns> = FxHashMap::default();
    let mut waiting = Vec::new();
    let mut lead = None;
    let mut advances = vec![0; passes.len()];
    for (index, update) in updates {
        let last_count = |optimizer| last_counts.get(&optimizer).copied().unwrap_or(0);
        let lead_stopped = lead.is_none_or(|lead| turns[&lead].count >= last_count(lead));
        let own = turns.entry(update.optimizer).or_default();
        let fresh = update.count.saturating_sub(own.count);
        // A partner finishing its usual turn after the lead's last update is no successor.
        let left = last_count(update.optimizer).saturating_sub(own.count);
        if lead_stopped && left.saturating_add(own.since_lead) > own.most_between {
            lead = Some(update.optimizer);
        }
        own.count = update.count;
        if lead == Some(update.optimizer) {
            advances[index] = fresh;
            for other in waiting.drain(..) {
                let other = turns.entry(other).or_default();
                other.most_between = other.most_between.max(std::mem::take(&mut other.since_lead));
            }
        } else {
            own.since_lead = own.since_lead.saturating_add(fresh);
            waiting.push(update.optimizer);
        }
    }
    advances
}

impl Steps {
    /// Events from the last pass's end up to `end_event` make one more pass, as in a run that was killed.
    pub fn new(mut passes: Vec<Pass>, end_event: EventId) -> Steps {
        let (first_event, ops_so_far, seconds) =
            passes.last().map_or((EventId(0), 0, 0.0), |last| (last.end_event, last.ops_so_far, last.seconds));
        if first_event < end_event {
            passes.push(Pass { first_event, end_event, ops_so_far, seconds, ..Pass::default() });
        }
        let mut steps = Steps::default();
        let mut number = 0u32;
        for (advance, pass) in advances(&passes).into_iter().zip(passes) {
            let step = steps.completed.saturating_add(advance.saturating_sub(1));
            steps.passes.push(NumberedPass { step, number, ends_step: advance > 0, pass });
            steps.completed = steps.completed.saturating_add(advance);
            number = if advance > 0 { 0 } else { number.saturating_add(1) };
        }
        steps
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn passes(&self) -> &[NumberedPass] {
        &self.passes
    }

    /// The pass that holds an event, or the nearest to it.
    pub fn pass_of(&self, event: EventId) -> Option<&NumberedPass> {
        self.passes.get(self.passes.partition_point(|numbered| numbered.pass.end_event <= event)).or(self.passes.last())
    }

    /// Past the last pass, the step that would have come next.
    pub fn step_of(&self, event: EventId) -> u64 {
        if let Some((_, step)) = self.reproducer.filter(|&(first, _)| event > first) {
            return step;
        }
        self.pass_of(event)
            .filter(|numbered| event < numbered.pass.end_event)
            .map_or(self.completed, |numbered| numbered.step)
    }

    pub fn passes_in(&self, step: u64) -> &[NumberedPass] {
        let first = self.passes.partition_point(|numbered| numbered.step < step);
        &self.passes[first..self.passes.partition_point(|numbered| numbered.step <= step)]
    }

    pub fn events_in(&self, step: u64) -> Option<Range<EventId>> {
        let passes = self.passes_in(step);
        Some(passes.first()?.pass.first_event..passes.last()?.pass.end_event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Update;

    /// A letter is that optimizer's update, `m` a manual one, `.` a pass without any, and a capital one lost to damage.
    fn number(pattern: &str) -> (String, u64) {
        let mut counts = FxHashMap::default();
        let passes = pattern.chars().filter_map(|letter| {
            let count = counts.entry(letter.to_ascii_lowercase()).or_insert(0);
            *count += 1;
            let optimizer = (letter != 'm').then_some(letter as u32);
            let update = (letter != '.').then_some(Update { optimizer, count: *count });
            (!letter.is_ascii_uppercase()).then_some(Pass { update, ..Pass::default() })
        });
        let steps = Steps::new(passes.collect(), EventId(0));
        (steps.passes.iter().map(|numbered| numbered.step.to_string()).collect(), steps.completed)
    }

    #[test]
    fn micro_batches_share_their_step() {
        assert_eq!(number("..a..a."), ("0001112".into(), 2));
    }

    #[test]
    fn the_first_of_two_partners_counts() {
        assert_eq!(number("ababab"), ("011223".into(), 3));
        assert_eq!(number("abbbabbb"), ("01111222".into(), 2));
    }

    #[test]
    fn a_successor_takes_over_and_the_count_goes_on() {
        assert_eq!(number("aabbbc"), ("012345".into(), 6));
        assert_eq!(number("ababbb"), ("011234".into(), 5));
    }

    #[test]
    fn manual_updates_count_only_without_an_optimizer() {
        assert_eq!(number("m.mm"), ("0112".into(), 3));
        assert_eq!(number("mmama"), ("00011".into(), 2));
    }

    #[test]
    fn lost_passes_do_not_shift_later_steps() {
        assert_eq!(number("aAAaa"), ("034".into(), 5));
    }
}
