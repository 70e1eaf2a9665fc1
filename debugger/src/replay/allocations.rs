//! Running out of memory again.
//!
//! That needs no values and no memory: the run's requests go through an allocator with nothing behind it. Where the
//! trace has a caching allocator's steps, that is the engine's, which has PyTorch's rules. Where it has only
//! storages, it is the count of live bytes that `--memory-limit` keeps.

use super::{Difference, Fidelity, Replay, Request, Room, Target};
use crate::describe::device_name;
use crate::memory::{Change, Device, Inventory, Period, Refusal, Segment, Shortage};
use crate::{Error, Place, Run, unanswerable};
use bytesize::ByteSize;
use gradtape_engine::raw::{Allocator, PaperDriver};
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, EventId};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3Default;

/// A caching allocator with no memory behind it.
struct Paper {
    allocator: Allocator,
    driver: PaperDriver,
    /// The live blocks, by their recorded addresses.
    blocks: FxHashMap<u64, u64>,
}

impl Paper {
    fn holding(segments: &[Segment]) -> Paper {
        let mut paper =
            Paper { allocator: Allocator::new(u64::MAX), driver: PaperDriver::default(), blocks: FxHashMap::default() };
        for segment in segments {
            let blocks = segment.blocks.iter().map(|block| (block.address - segment.address, block.bytes));
            let ids = paper.allocator.restore_segment(segment.bytes, blocks, &mut paper.driver);
            paper.blocks.extend(segment.blocks.iter().map(|block| block.address).zip(ids));
        }
        paper
    }

    fn allocate(&mut self, address: u64, bytes: u64) -> bool {
        let block = self.allocator.allocate(bytes, &mut self.driver);
        block.map(|block| self.blocks.insert(address, block.id)).is_some()
    }

    fn free(&mut self, address: u64) {
        self.blocks.remove(&address).into_iter().for_each(|id| self.allocator.free(id));
    }
}

/// The requests of one device, up to the first that is refused.
struct Trial {
    device: Device,
    capacity: u64,
    /// Earlier requests are granted as they were, since the capacity may have been another then.
    enforced_from: EventId,
    /// By the caching allocator's rules. It is fed the storages if the trace has no blocks.
    paper: Paper,
    has_blocks: bool,
    /// Mapped pages leave next to no holes, so there a count of the bytes is nearer the truth than our allocator.
    is_expandable: bool,
    /// The latest op, if a count of bytes can refuse its results.
    refusable: Option<EventId>,
    ops: u64,
    allocations: u64,
    peak_bytes: u64,
    digest: Xxh3Default,
    /// The first refusal by each rule: its op or event, and its bytes.
    by_count: Option<(EventId, u64)>,
    by_paper: Option<(EventId, u64)>,
}

impl Trial {
    fn counts(&self) -> bool {
        !self.has_blocks || self.is_expandable
    }

    fn refused(&self) -> Option<(EventId, u64)> {
        if self.counts() { self.by_count } else { self.by_paper }
    }

    fn count(&mut self, op: EventId, bytes: u64, live_after: u64) {
        if self.by_count.is_none() && op >= self.enforced_from && live_after > self.capacity {
            self.by_count = Some((op, bytes));
        } else if self.by_count.is_none() {
            self.peak_bytes = self.peak_bytes.max(live_after);
        }
    }

    fn request(&mut self, op: EventId, address: u64, bytes: u64) {
        let is_limited = self.has_blocks && op >= self.enforced_from;
        self.paper.allocator.set_capacity(if is_limited { self.capacity } else { u64::MAX });
        if self.refused().is_none() {
            self.allocations += 1;
            self.digest.update(&bytes.to_le_bytes());
        }
        if self.by_paper.is_none() && !self.paper.allocate(address, bytes) {
            self.by_paper = Some((op, bytes));
        }
    }

    fn step(&mut self, now: EventId, step: &AllocatorEvent) {
        if !self.has_blocks && step.action != AllocatorAction::Refused {
            (self.has_blocks, self.paper, self.allocations) = (true, Paper::holding(&[]), 0);
        }
        match step.action {
            AllocatorAction::BlockAlloc => {
                self.request(step.op.unwrap_or(now), step.address, step.requested_bytes.unwrap_or(step.bytes));
            }
            AllocatorAction::BlockFree => self.paper.free(step.address),
            AllocatorAction::SegmentFree => self.paper.allocator.release_cache(&mut self.paper.driver),
            AllocatorAction::SegmentMap => self.is_expandable = true,
            _ => {}
        }
    }

    fn take(&mut self, inventory: &Inventory, now: EventId, change: Change) {
        match change {
            // A limit cannot refuse what arrives from outside, and excuses the sum of two gradients.
            Change::Op(node) if node.def().is_observation() => self.refusable = None,
            Change::Op(node) => {
                self.ops += u64::from(self.refused().is_none());
                self.refusable = (!crate::node::joins_gradients(node.rank, node.site)).then_some(node.id);
            }
            Change::Allocated(new) if new.device == self.device && new.bytes > 0 => {
                if !self.has_blocks {
                    self.request(new.op.unwrap_or(now), new.id.0, new.bytes);
                }
                if let Some(op) = self.refusable.filter(|&op| new.op == Some(op) && !new.is_workspace) {
                    self.count(op, new.bytes, inventory.live_bytes(self.device));
                }
            }
            Change::Freed(old) if old.device == self.device && !self.has_blocks => self.paper.free(old.id.0),
            Change::Allocator(step) if step.device == self.device => self.step(now, step),
            _ => {}
        }
    }
}

/// The device that held the most, a GPU first.
fn busiest_device(rank: &Rank) -> Device {
    let usages = rank.steps.passes().iter().flat_map(|numbered| &numbered.pass.memory);
    usages.max_by_key(|usage| (usage.device.is_some(), usage.peak_bytes)).and_then(|usage| usage.device)
}

/// `None` unless the request names a capacity, or is for a step that was refused memory.
pub(super) fn replay_if_wanted(
    run: &Run,
    rank: &Rank,
    target: Option<&Target>,
    request: &Request,
) -> Option<Result<Replay, Error>> {
    let refusal = target.and_then(|target| Refusal::of(rank, target.shortage.as_ref()?));
    let is_its_step = request.step.is_none_or(|step| target.is_some_and(|target| target.place.step == step));
    // A program that caught its error went on, so there the whole run is in question.
    let refusal = refusal
        .filter(|it| !it.raised.caught || request.memory_limit.is_none() || target.is_some_and(|it| it.is_named));
    let is_wanted = request.memory_limit.is_some() || (is_its_step && refusal.as_ref().is_some_and(|it| !it.is_kill()));
    is_wanted.then(|| replay(run, rank, refusal, request.memory_limit))
}

/// Runs a rank's allocations up to `refusal`, or all of them, under `limit` or else the recorded capacity.
fn replay(run: &Run, rank: &Rank, refusal: Option<Refusal>, limit: Option<u64>) -> Result<Replay, Error> {
    let recorded = refusal.as_ref().and_then(|it| it.step.as_ref()?.capacity_bytes);
    let Some(capacity) = limit.or(recorded) else {
        return unanswerable(
            "the trace does not say how much memory there was when it ran out; give a size with --memory-limit",
        );
    };
    let device = refusal.as_ref().map_or_else(|| busiest_device(rank), |refusal| refusal.fault.device);
    let failed_at = refusal.as_ref().map(|refusal| refusal.raised.op.unwrap_or(refusal.at));
    let failing_pass = failed_at.and_then(|event| rank.steps.pass_of(event)).filter(|_| limit.is_none());
    let end = refusal.as_ref().map_or(rank.end_event(), |refusal| refusal.at);
    let mut inventory = Inventory::leading_to(rank, EventId(0)..end);
    let (first, segments) = (inventory.position(), inventory.segments(device));
    let mut trial = Trial {
        device,
        capacity,
        enforced_from: failing_pass.map_or(first, |numbered| numbered.pass.first_event),
        paper: Paper::holding(&segments),
        has_blocks: !segments.is_empty(),
        is_expandable: segments.iter().any(|segment| segment.is_expandable),
        refusable: None,
        ops: 0,
        allocations: 0,
        peak_bytes: inventory.live_bytes(device),
        digest: Xxh3Default::new(),
        by_count: None,
        by_paper: None,
    };
    if !trial.has_blocks {
        for old in inventory.live().filter(|old| old.device == device) {
            trial.paper.allocate(old.id.0, old.bytes);
        }
    }
    inventory.advance(end, |inventory, now, change| trial.take(inventory, now, change));
    if !inventory.is_whole() {
        let missing = run.missing().join("; ");
        return unanswerable(format!("the allocations cannot be replayed, since some are not in the trace: {missing}"));
    }
    if let Some((refusal, op)) = refusal.as_ref().filter(|refusal| !refusal.is_kill()).zip(failed_at) {
        let bytes = refusal.fault.requested_bytes;
        trial.request(op, u64::MAX, bytes);
        trial.count(op, bytes, inventory.live_bytes(device).saturating_add(bytes));
    }
    let mut replay = conclude(rank, &trial, failed_at, first, limit.is_some());
    if let (Some(room), Some(refusal), Some(_)) = (&mut replay.memory, refusal, limit)
        && room.refused.is_none()
    {
        let account = Shortage::of(rank, refusal).account;
        let (leak, left) =
            (account.leak.filter(|leak| leak.per == Period::Step), capacity.saturating_sub(room.peak_bytes));
        room.steps_left = leak.and_then(|leak| left.checked_div(leak.growth_bytes));
        room.estimated_peak_bytes = account.whole_pass_bytes;
    }
    Ok(replay)
}

fn conclude(rank: &Rank, trial: &Trial, failed_at: Option<EventId>, first: EventId, is_hypothetical: bool) -> Replay {
    let (refused_at, refused_bytes) = trial.refused().unzip();
    let reserved = trial.paper.allocator.memory().peak_reserved;
    let mut notes = Vec::new();
    if rank.is_rotated(EventId(0)..first) {
        notes.push(format!("This begins at step {}, since earlier ops were rotated out.", rank.steps.step_of(first)));
    }
    if refused_at.is_none() && !trial.has_blocks {
        notes.push(format!(
            "This counts live tensors. A card's caching allocator would reserve an estimated {} for them if it had \
             room, and its driver takes some more.",
            ByteSize(reserved)
        ));
    }
    let first_difference = (refused_at != failed_at && !is_hypothetical).then(|| {
        let place = Place::of_event(rank, refused_at.or(failed_at).unwrap_or_default());
        let which = if refused_at.is_some() { "replay" } else { "recording" };
        Difference::by_error(place, format!("Only the {which} ran out of memory."))
    });
    let last = refused_at.or(failed_at).unwrap_or(EventId(rank.end_event().0.saturating_sub(1)));
    Replay {
        result: if refused_at == failed_at { Fidelity::Identical } else { Fidelity::Diverged },
        reproduced: failed_at.map(|op| refused_at == Some(op)),
        device: device_name(rank, trial.device).to_owned(),
        step: rank.steps.step_of(last),
        rank: rank.number,
        ops: trial.ops,
        from_step: rank.steps.step_of(first),
        digest: format!("{:016x}", trial.digest.digest()),
        failure: failed_at.map(|op| Place::of_event(rank, op)),
        failure_ran: failed_at.is_some(),
        first_difference,
        memory: Some(Room {
            capacity_bytes: trial.capacity,
            allocations: trial.allocations,
            peak_bytes: if trial.counts() { trial.peak_bytes } else { reserved },
            refused: refused_at.map(|op| Place::of_event(rank, op)),
            refused_bytes,
            estimated_peak_bytes: None,
            steps_left: None,
            is_hypothetical,
        }),
        notes,
        ..Replay::default()
    }
}
