//! The memory of a run that did not run out of it.

use super::account::Account;
use super::history::History;
use super::leak::{self, Finding};
use super::shares::Weights;
use super::{Device, remedies};
use gradtape_recorder::format::{EventId, Usage};
use gradtape_recorder::read::{NumberedPass, Rank};

/// Less than this is no reason to warn, whatever share of the peak it is.
const LEAST_LEAK_BYTES: u64 = 256 << 10;

fn usages(rank: &Rank, device: Device) -> impl DoubleEndedIterator<Item = (&NumberedPass, &Usage)> {
    let passes = rank.steps.passes().iter();
    passes.filter_map(move |it| Some((it, it.pass.memory.iter().find(|usage| usage.device == device)?)))
}

/// Reading every event is slow, so the summary must first show a floor that rises.
fn ongoing_leak(rank: &Rank, device: Device, peak_bytes: u64) -> Option<Finding> {
    let updates = rank.steps.completed() > 0;
    let mut ends: Vec<_> = usages(rank, device).filter(|(numbered, _)| numbered.ends_step || !updates).collect();
    // Without updates, the last pass runs on to where the program frees everything.
    ends.pop_if(|_| !updates);
    let floor = |part: &[(_, &Usage)]| part.iter().map(|(_, usage)| usage.end_bytes).min();
    let (earlier, later) = ends[ends.len() / 3..].split_at((ends.len() - ends.len() / 3) / 2);
    let least = LEAST_LEAK_BYTES.max(peak_bytes / 50);
    if floor(later)?.saturating_sub(floor(earlier)?) < least / 8 {
        return None;
    }
    let end = ends.last()?.0.pass.end_event;
    let history = History::up_to(rank, device, EventId(end.0.saturating_sub(1)), end);
    leak::find(&history, &Weights::of(&history), None).filter(|it| it.is_ongoing && it.leak.kept.bytes >= least)
}

/// The peak of a run that did not run out, and any leak. With `limit`, also what the peak held and what would fit.
pub(crate) fn review(ranks: &[Rank], limit: Option<u64>) -> Option<Account> {
    let passes = ranks.iter().flat_map(|rank| rank.steps.passes().iter().map(move |numbered| (rank, numbered)));
    let all = passes.flat_map(|(rank, numbered)| numbered.pass.memory.iter().map(move |usage| (rank, numbered, usage)));
    // What a peak held can be told only from its ops.
    let all = all.filter(|(rank, it, _)| limit.is_none() || !rank.is_rotated(it.pass.first_event..it.pass.end_event));
    // A GPU's memory is the scarcer.
    let (rank, highest, usage) = all.rev().max_by_key(|(_, _, usage)| (usage.device.is_some(), usage.peak_bytes))?;
    let mut account = Account::new(rank, usage.device, usage.peak_bytes, highest.step);
    let recorded = rank.environment.get(&format!("memory.{}", account.device)).and_then(|bytes| bytes.parse().ok());
    account.capacity_bytes = limit.or(recorded);
    if let Some(limit) = limit {
        let history = History::up_to(rank, usage.device, highest.pass.first_event, highest.pass.end_event);
        let (weights, (bytes, moment)) = (Weights::of(&history), history.last_peak);
        account.peak_bytes = account.peak_bytes.max(bytes);
        account.divide(&history, &weights, &Vec::from_iter(history.lives.iter().filter(|life| life.spans(moment))));
        account.remedies = remedies::for_peak(&history, &weights, None, limit);
    }
    if let Some(mut found) = ongoing_leak(rank, usage.device, usage.peak_bytes) {
        let room = account.capacity_bytes.map(|capacity| capacity.saturating_sub(account.peak_bytes));
        found.leak.steps_left = room.and_then(|room| room.checked_div(found.leak.growth_bytes));
        account.add_leak(found);
    }
    Some(account)
}
