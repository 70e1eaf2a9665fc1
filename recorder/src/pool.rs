//! A caching allocator's layout: the segments that the driver gave, and the blocks that are cut from them.

use crate::format::{AllocatorAction, AllocatorEvent, EventId, NameId};
use std::collections::BTreeMap;
use std::ops::Range;

/// A block that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
    pub requested_bytes: u64,
    /// The id of its storage, or for a workspace of the event that allocated it.
    pub owner: EventId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    /// It grows and shrinks page by page, and this is one mapped range of it.
    pub is_expandable: bool,
    /// By address.
    pub blocks: Vec<Block>,
}

impl Segment {
    fn end(&self) -> u64 {
        self.address.saturating_add(self.bytes)
    }

    /// The addresses that no block has.
    pub fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        let ends = self.blocks.iter().map(|block| block.address.saturating_add(block.bytes));
        let starts = self.blocks.iter().map(|block| block.address).chain([self.end()]);
        [self.address].into_iter().chain(ends).zip(starts).map(|(from, to)| from..to).filter(|hole| !hole.is_empty())
    }

    pub fn free_bytes(&self) -> u64 {
        self.holes().map(|hole| hole.end - hole.start).fold(0, u64::saturating_add)
    }
}

/// One device's allocator.
#[derive(Default)]
pub struct Pool {
    /// Without their blocks.
    segments: BTreeMap<u64, Segment>,
    blocks: BTreeMap<u64, Block>,
    pub reserved_bytes: u64,
}

impl Pool {
    fn insert(&mut self, segment: Segment) {
        if segment.bytes > 0 {
            self.reserved_bytes = self.reserved_bytes.saturating_add(segment.bytes);
            self.segments.insert(segment.address, segment);
        }
    }

    fn take(&mut self, address: u64) -> Option<Segment> {
        let segment = self.segments.remove(&address)?;
        self.reserved_bytes = self.reserved_bytes.saturating_sub(segment.bytes);
        Some(segment)
    }

    fn last_below(&self, address: u64) -> Option<&Segment> {
        self.segments.range(..address).next_back().map(|(_, segment)| segment)
    }

    fn release(&mut self, range: Range<u64>) {
        while let Some(address) = self.last_below(range.end).filter(|last| last.end() > range.start).map(|s| s.address)
            && let Some(old) = self.take(address)
        {
            self.insert(Segment { address: range.end, bytes: old.end().saturating_sub(range.end), ..old.clone() });
            self.insert(Segment { bytes: range.start.saturating_sub(old.address), ..old });
        }
    }

    fn reserve(&mut self, mut range: Range<u64>, stream: u64, is_expandable: bool) {
        self.release(range.clone());
        if is_expandable {
            let before = self.last_below(range.start).filter(|before| before.end() == range.start);
            let neighbours = [before, self.segments.get(&range.end)].into_iter().flatten();
            for address in Vec::from_iter(neighbours.filter(|other| other.is_expandable).map(|other| other.address)) {
                if let Some(joined) = self.take(address) {
                    range = range.start.min(joined.address)..range.end.max(joined.end());
                }
            }
        }
        let (address, bytes) = (range.start, range.end - range.start);
        self.insert(Segment { address, bytes, stream, is_expandable, blocks: Vec::new() });
    }

    /// `owner` is that of a block which this step allocates. Returns a block that it ends.
    pub fn apply(&mut self, step: &AllocatorEvent, owner: EventId) -> Option<Block> {
        let AllocatorEvent { address, bytes, stream, .. } = *step;
        let range = address..address.saturating_add(bytes);
        match step.action {
            AllocatorAction::BlockAlloc => {
                let requested_bytes = step.requested_bytes.unwrap_or(bytes);
                return self.blocks.insert(address, Block { address, bytes, requested_bytes, owner });
            }
            AllocatorAction::BlockFree => return self.blocks.remove(&address),
            _ if range.is_empty() => {}
            AllocatorAction::SegmentAlloc => self.reserve(range, stream, false),
            AllocatorAction::SegmentMap => self.reserve(range, stream, true),
            AllocatorAction::SegmentFree | AllocatorAction::SegmentUnmap => self.release(range),
            _ => {}
        }
        None
    }

    pub fn segments(&self) -> Vec<Segment> {
        let filled = |segment: &Segment| {
            let blocks = self.blocks.range(segment.address..segment.end()).map(|(_, block)| *block).collect();
            Segment { blocks, ..segment.clone() }
        };
        self.segments.values().map(filled).collect()
    }

    /// The steps that would make this layout from nothing.
    pub fn steps(&self, device: Option<NameId>) -> impl Iterator<Item = AllocatorEvent> {
        let segments = self.segments.values().map(move |segment| {
            let action =
                if segment.is_expandable { AllocatorAction::SegmentMap } else { AllocatorAction::SegmentAlloc };
            AllocatorEvent {
                stream: segment.stream,
                ..AllocatorEvent::new(action, device, segment.address, segment.bytes)
            }
        });
        segments.chain(self.blocks.values().map(move |block| AllocatorEvent {
            requested_bytes: Some(block.requested_bytes),
            storage: Some(block.owner),
            ..AllocatorEvent::new(AllocatorAction::BlockAlloc, device, block.address, block.bytes)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use AllocatorAction::*;

    fn after(steps: &[(AllocatorAction, u64, u64)]) -> Pool {
        let mut pool = Pool::default();
        for &(action, address, bytes) in steps {
            pool.apply(&AllocatorEvent::new(action, None, address, bytes), EventId(0));
        }
        pool
    }

    #[test]
    fn holes_are_what_blocks_leave_of_their_own_segment() {
        let pool = after(&[(SegmentAlloc, 0, 10), (SegmentAlloc, 10, 10), (BlockAlloc, 2, 3), (BlockAlloc, 10, 4)]);
        let holes = pool.segments().iter().flat_map(Segment::holes).collect::<Vec<_>>();
        assert_eq!(holes, [0..2, 5..10, 14..20]);
    }

    #[test]
    fn mapped_pages_join_and_unmapping_splits_them() {
        let pool = after(&[(SegmentMap, 0, 10), (SegmentMap, 20, 10), (SegmentMap, 10, 10), (SegmentUnmap, 4, 2)]);
        let extents = Vec::from_iter(pool.segments().iter().map(|segment| (segment.address, segment.bytes)));
        assert_eq!((extents, pool.reserved_bytes), (vec![(0, 4), (6, 24)], 28));
    }
}
