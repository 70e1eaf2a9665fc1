//! Running out of memory again.
//!
//! A replay holds only what its ops read, so it has room where the run had none. The run's requests therefore go
//! through an allocator with no memory behind it, which must refuse the same one.

use super::Outcome;
use crate::Node;
use bytesize::ByteSize;
use gradtape_engine::raw::{Allocator, PaperDriver};
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, Event, EventId};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::ops::Range;

pub(super) struct PaperMemory {
    allocator: Allocator,
    driver: PaperDriver,
    /// The live blocks, by their recorded addresses.
    blocks: FxHashMap<u64, u64>,
    next: EventId,
    has_gaps: bool,
}

impl Default for PaperMemory {
    fn default() -> PaperMemory {
        let (allocator, driver) = (Allocator::new(u64::MAX), PaperDriver::default());
        PaperMemory { allocator, driver, blocks: FxHashMap::default(), next: EventId(0), has_gaps: false }
    }
}

/// An op's allocator events follow it.
fn steps_of(node: &Node) -> Vec<AllocatorEvent> {
    let later = node.rank.events(EventId(node.id.0.saturating_add(1))..node.rank.end_event());
    let own = |event: &Event| match event {
        Event::Allocator(step) if step.op == Some(node.id) => Some(step.clone()),
        _ => None,
    };
    later.map_while(|(_, event)| own(&event)).collect()
}

impl PaperMemory {
    /// Returns whether a request was refused.
    fn take(&mut self, step: &AllocatorEvent) -> bool {
        match (step.action, step.requested_bytes) {
            (AllocatorAction::BlockAlloc | AllocatorAction::Refused, Some(bytes)) => {
                let Some(block) = self.allocator.allocate(bytes, &mut self.driver) else { return true };
                self.blocks.insert(step.address, block.id);
            }
            (AllocatorAction::BlockFree, _) => {
                self.blocks.remove(&step.address).into_iter().for_each(|id| self.allocator.free(id));
            }
            (AllocatorAction::SegmentFree, _) => self.allocator.release_cache(&mut self.driver),
            _ => {}
        }
        false
    }

    /// The limit may have changed on the way, so earlier requests are granted or not as they were then.
    fn catch_up(&mut self, rank: &Rank, events: Range<EventId>) {
        self.allocator.set_capacity(u64::MAX);
        let mut seen = 0;
        for (_, event) in rank.events(events.clone()) {
            seen += 1;
            if let Event::Allocator(step) = &*event
                && step.action != AllocatorAction::Refused
            {
                self.take(step);
            }
        }
        self.has_gaps |= seen < events.end.0.saturating_sub(events.start.0);
    }

    /// What becomes of an op that ran out of memory in the recording, unless there is room for it after all.
    pub fn refuses(&mut self, node: &Node) -> Option<Outcome> {
        let steps = steps_of(node.error.as_ref().and(Some(node))?);
        let capacity = steps.iter().find(|step| step.action == AllocatorAction::Refused)?.capacity_bytes?;
        self.catch_up(node.rank, self.next..node.id);
        self.next = EventId(node.id.0.saturating_add(1 + steps.len() as u64));
        if self.has_gaps {
            return Some(Outcome::Refused("it ran out of memory, and earlier allocations are missing".to_owned()));
        }
        self.allocator.set_capacity(capacity);
        let refusals: Vec<_> = steps.iter().filter(|step| self.take(step)).collect();
        let wanted = ByteSize(refusals.first()?.requested_bytes?);
        Some(Outcome::Raised(format!("out of memory: no room for {wanted} within {}", ByteSize(capacity))))
    }
}
