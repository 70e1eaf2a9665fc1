//! All that there is to say of a run's memory: at a failure, or for a run that ended well.

use super::fragmentation::{self, Fragmentation};
use super::history::{History, Life};
use super::leak::{self, Finding, Leak};
use super::refusal::Refusal;
use super::remedies::{self, Remedy};
use super::shares::{Holder, Share, Weights, by_kind, by_line, by_module};
use super::timeline::peak;
use super::{Allocation, Device, Kind, explain, total};
use crate::Node;
use gradtape_recorder::format::{EventId, Phase, Usage};
use gradtape_recorder::read::{NumberedPass, Rank};
use serde::Serialize;

/// Less than this is no reason to warn, whatever share of the peak it is.
const LEAST_LEAK_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Peak,
    Leak,
    Fragmentation,
}

/// One device's memory.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Account {
    pub rank: u32,
    pub device: String,
    /// The most that tensors took. At a failure, what was alive and the refused request.
    pub peak_bytes: u64,
    pub step: u64,
    pub capacity_bytes: Option<u64>,
    pub requested_bytes: Option<u64>,
    /// An estimate for the rest of the pass that failed too.
    #[serde(skip)]
    pub whole_pass_bytes: Option<u64>,
    /// The allocator's segments at a failure.
    pub reserved_bytes: Option<u64>,
    /// Of the capacity, what the allocator could not have.
    pub outside_bytes: Option<u64>,
    /// These three divide `peak_bytes`. For a run that did not fail they are given on request.
    pub kinds: Vec<Share<super::Kind>>,
    pub modules: Vec<Share>,
    pub lines: Vec<Holder>,
    pub leak: Option<Leak>,
    pub fragmentation: Option<Fragmentation>,
    pub remedies: Vec<Remedy>,
    /// For a run that did not fail and leaks.
    pub warning: Option<String>,
}

/// Why a request was refused.
pub(crate) struct Shortage {
    pub cause: Cause,
    /// The line to change comes first.
    pub holders: Vec<Holder>,
    pub explanation: String,
    pub advice: Option<String>,
    pub account: Account,
}

impl Account {
    fn new(rank: &Rank, device: Device, peak_bytes: u64, step: u64) -> Account {
        let device = device.and_then(|device| rank.names.text(device)).unwrap_or("cpu").to_owned();
        Account { rank: rank.number, device, peak_bytes, step, ..Account::default() }
    }

    /// What tensors can have of the capacity.
    pub fn room_bytes(&self) -> Option<u64> {
        Some(self.capacity_bytes?.saturating_sub(self.outside_bytes.unwrap_or(0)))
    }

    fn divide(&mut self, history: &History, weights: &Weights, lives: &[&Life]) {
        (self.kinds, self.modules) = (by_kind(lives), by_module(history, weights, lives));
        self.lines = by_line(history, weights, lives.iter().map(|life| (*life, life.bytes)));
    }

    fn add_leak(&mut self, finding: Finding) {
        let change = format!("stop keeping the tensor of {}", finding.leak.kept.place.short_line());
        self.remedies.insert(0, Remedy { kind: "drop_reference", change, estimated_peak_bytes: peak(finding.mended) });
        self.leak = Some(finding.leak);
    }
}

fn request_of(history: &History, refusal: &Refusal) -> Life {
    let node = refusal.raised.op.and_then(|op| Node::get(history.rank, op));
    history.life_of(Allocation {
        id: refusal.at,
        device: history.device,
        bytes: refusal.fault.requested_bytes,
        born: refusal.at,
        op: refusal.raised.op,
        site: node.as_ref().map(|node| node.site),
        layout: refusal.fault.wanted.as_ref().map(|tensor| tensor.layout.clone()),
        in_graph: node.is_some_and(|node| node.node),
        ..Allocation::default()
    })
}

pub(crate) fn shortage(rank: &Rank, refusal: &Refusal) -> Shortage {
    let fault = refusal.fault;
    let history = History::up_to(rank, fault.device, refusal.raised.op.unwrap_or(refusal.at), refusal.at);
    let (weights, mut request) = (Weights::of(&history), request_of(&history, refusal));
    let is_forward = request.site.and_then(|site| rank.names.site(site)).is_some_and(|it| it.phase == Phase::Forward);
    if request.kind == Kind::Data && is_forward {
        request.kind = Kind::Temporary;
    }
    let needed = history.live_bytes.saturating_add(request.bytes);
    let mut account = Account::new(rank, fault.device, needed, rank.steps.step_of(refusal.at));
    (account.capacity_bytes, account.requested_bytes) = (fault.capacity_bytes, Some(request.bytes));
    account.divide(&history, &weights, &Vec::from_iter(history.alive().chain([&request])));
    account.whole_pass_bytes = remedies::whole_pass(&history, &request);
    account.fragmentation = fragmentation::measure(&history, &weights);
    account.reserved_bytes = account.fragmentation.as_ref().map(|_| total(history.segments.iter().map(|it| it.bytes)));
    account.outside_bytes = explain::beyond_reach(refusal, account.reserved_bytes);

    // Every allocator leaves some holes. They are the cause if they would hold the request and are no small part.
    let stranded = account.fragmentation.as_ref().map(|pieces| pieces.free_bytes);
    let stranded = stranded.filter(|&free| free >= request.bytes && free >= account.reserved_bytes.unwrap_or(0) / 8);
    let leak = leak::find(&history, &weights, Some(&request)).filter(|found| found.leak.kept.bytes >= needed / 100);
    let leaked = leak.as_ref().filter(|it| it.leak.kept.bytes > it.jump_bytes).map(|found| found.leak.kept.bytes);
    let cause = match (leaked, stranded) {
        (None, None) => Cause::Peak,
        _ if leaked > stranded => Cause::Leak,
        _ => Cause::Fragmentation,
    };
    if cause == Cause::Peak {
        account.remedies =
            remedies::for_peak(&history, &weights, Some(&request), account.room_bytes().unwrap_or(u64::MAX));
    }
    if let Some(found) = leak.filter(|found| leaked.is_some() || found.is_ongoing) {
        account.add_leak(found);
    }
    let holders = match (cause, &account.leak, &account.fragmentation) {
        (Cause::Leak, Some(leak), _) => {
            let is_other =
                |line: &&Holder| (&line.place.file, line.place.line) != (&leak.kept.place.file, leak.kept.place.line);
            [&leak.kept].into_iter().chain(account.lines.iter().filter(is_other)).cloned().collect()
        }
        (Cause::Fragmentation, _, Some(pieces)) => pieces.pins.clone(),
        _ => account.lines.clone(),
    };
    let (explanation, advice) = explain::shortage(&history, refusal, &request, cause, &account);
    Shortage { cause, holders, explanation, advice, account }
}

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
        account.warning = Some(explain::warning(rank, &found.leak, account.capacity_bytes));
        account.add_leak(found);
    }
    Some(account)
}
