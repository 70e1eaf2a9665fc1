//! Why a request for memory was refused.

use super::account::{Account, Cause};
use super::history::{History, Life};
use super::peak::{self, Peak};
use super::refusal::Refusal;
use super::shares::{Holder, Weights};
use super::{Allocation, Kind, fragmentation, leak, remedies, total};
use crate::{Framework, Node};
use gradtape_recorder::format::Phase;
use gradtape_recorder::read::Rank;

pub(crate) struct Shortage<'r> {
    pub refusal: Refusal<'r>,
    pub cause: Cause,
    pub account: Account,
    pub request: Allocation,
    pub live_bytes: u64,
    pub peak: Peak,
    /// No event on the way to it is missing.
    pub is_whole: bool,
    pub has_expandable_segments: bool,
    /// The request may be for a sum of gradients that autograd would have made in place, had nothing recorded it.
    pub may_be_avoidable: bool,
}

/// The part of the capacity that was neither the allocator's nor free.
fn beyond_reach(refusal: &Refusal, reserved: Option<u64>) -> Option<u64> {
    let (capacity, free) = (refusal.fault.capacity_bytes?, refusal.fault.free_bytes?);
    // A driver that refuses what its own figures allow has less than they say.
    let is_overstated = refusal.step.as_ref().is_some_and(|step| step.bytes <= free);
    let usable = reserved?.saturating_add(if is_overstated { 0 } else { free });
    Some(capacity.saturating_sub(usable)).filter(|&bytes| bytes > 0)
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

impl<'r> Shortage<'r> {
    pub fn of(rank: &'r Rank, refusal: Refusal<'r>) -> Shortage<'r> {
        let fault = refusal.fault;
        let moment = refusal.raised.op.unwrap_or(refusal.at);
        let history = History::up_to(rank, fault.device, moment, refusal.at);
        let (weights, mut request) = (Weights::of(&history), request_of(&history, &refusal));
        if request.kind == Kind::Data && request.phase(rank) == Some(Phase::Forward) {
            request.kind = Kind::Temporary;
        }
        let needed = history.live_bytes.saturating_add(request.bytes);
        let mut account = Account::new(rank, fault.device, needed, rank.steps.step_of(moment));
        (account.capacity_bytes, account.requested_bytes) = (fault.capacity_bytes, Some(request.bytes));
        account.divide(&history, &weights, &Vec::from_iter(history.alive().chain([&request])));
        account.whole_pass_bytes = remedies::whole_pass(&history, &request);
        account.fragmentation = fragmentation::measure(&history, &weights);
        account.reserved_bytes =
            account.fragmentation.as_ref().map(|_| total(history.segments.iter().map(|it| it.bytes)));
        account.outside_bytes = beyond_reach(&refusal, account.reserved_bytes);

        // Every allocator leaves some holes. They are the cause if they would hold the request and are no small part.
        let stranded = account.fragmentation.as_ref().map(|pieces| pieces.free_bytes);
        let stranded =
            stranded.filter(|&free| free >= request.bytes && free >= account.reserved_bytes.unwrap_or(0) / 8);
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
        let joins_gradients = request.site.is_some_and(|site| crate::node::joins_gradients(rank, site));
        Shortage {
            refusal,
            cause,
            account,
            peak: peak::find(&history, &request),
            request: request.allocation,
            live_bytes: history.live_bytes,
            is_whole: history.is_whole,
            has_expandable_segments: history.segments.iter().any(|segment| segment.is_expandable),
            may_be_avoidable: joins_gradients && Framework::of(rank) == Framework::Torch,
        }
    }

    /// The line to change comes first.
    pub fn holders(&self) -> Vec<Holder> {
        let account = &self.account;
        match (self.cause, &account.leak, &account.fragmentation) {
            (Cause::Leak, Some(leak), _) => {
                let is_other = |line: &&Holder| {
                    (&line.place.file, line.place.line) != (&leak.kept.place.file, leak.kept.place.line)
                };
                [&leak.kept].into_iter().chain(account.lines.iter().filter(is_other)).cloned().collect()
            }
            (Cause::Fragmentation, _, Some(pieces)) => pieces.pins.clone(),
            _ => account.lines.clone(),
        }
    }
}
