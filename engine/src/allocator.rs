//! A caching allocator with the rules of PyTorch's for CUDA.
//!
//! Tensors get *blocks*, which are cut from the *segments* that the driver gives. Addresses here are made up: each
//! segment follows the one before. So the same requests give the same layout on every device and in every run.

use gradtape_kernels::{Address, Segment};
use gradtape_recorder::format::AllocatorAction;
use std::collections::{BTreeMap, BTreeSet};

const GRAIN: u64 = 512;
const LARGEST_SMALL_BLOCK: u64 = 1 << 20;
const SMALL_SEGMENT: u64 = 2 << 20;
/// Large requests below this share segments of `SHARED_SEGMENT`.
const LEAST_WITH_OWN_SEGMENT: u64 = 10 << 20;
const SHARED_SEGMENT: u64 = 20 << 20;

/// Where segments come from.
pub trait Driver {
    /// `None` if there is no room.
    fn allocate(&mut self, bytes: u64) -> Option<Segment>;
    /// Takes a segment back.
    fn release(&mut self, segment: Segment);
}

/// A device's memory in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// In the blocks of live tensors.
    pub allocated: u64,
    /// Taken from the system, cached blocks included.
    pub reserved: u64,
    /// The most that was ever allocated.
    pub peak_allocated: u64,
    /// The most that was ever reserved.
    pub peak_reserved: u64,
    /// The most that may be reserved.
    pub capacity: u64,
}

/// One thing that the allocator did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub action: AllocatorAction,
    pub address: u64,
    pub bytes: u64,
    pub requested_bytes: Option<u64>,
}

/// A block that is in use.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The made-up address that names it.
    pub id: u64,
    pub address: Address,
}

#[derive(Clone, Copy)]
struct Piece {
    bytes: u64,
    is_free: bool,
    is_small: bool,
    address: Address,
}

pub struct Allocator {
    /// Every byte of every segment, by made-up address.
    pieces: BTreeMap<u64, Piece>,
    /// Pool, size and address of the free pieces, so that the first that fits is the best.
    free: BTreeSet<(bool, u64, u64)>,
    next_address: u64,
    memory: Memory,
    /// What has happened since the owner last took these, if it wants to know.
    pub steps: Option<Vec<Step>>,
}

fn block_bytes(requested: u64) -> u64 {
    requested.max(1).checked_next_multiple_of(GRAIN).unwrap_or(u64::MAX)
}

pub(crate) fn segment_bytes(requested: u64) -> u64 {
    let block_bytes = block_bytes(requested);
    match block_bytes {
        ..=LARGEST_SMALL_BLOCK => SMALL_SEGMENT,
        _ if block_bytes < LEAST_WITH_OWN_SEGMENT => SHARED_SEGMENT,
        _ => block_bytes.checked_next_multiple_of(SMALL_SEGMENT).unwrap_or(u64::MAX),
    }
}

impl Allocator {
    pub fn new(capacity: u64) -> Allocator {
        Allocator {
            pieces: BTreeMap::new(),
            free: BTreeSet::new(),
            next_address: SMALL_SEGMENT,
            memory: Memory { capacity, ..Memory::default() },
            steps: None,
        }
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub fn set_capacity(&mut self, bytes: u64) {
        self.memory.capacity = bytes;
    }

    fn report(&mut self, action: AllocatorAction, address: u64, bytes: u64, requested_bytes: Option<u64>) {
        if let Some(steps) = &mut self.steps {
            steps.push(Step { action, address, bytes, requested_bytes });
        }
    }

    fn add_free(&mut self, id: u64, piece: Piece) {
        self.pieces.insert(id, Piece { is_free: true, ..piece });
        self.free.insert((piece.is_small, piece.bytes, id));
    }

    fn take_free(&mut self, id: u64) -> Piece {
        let piece = self.pieces.remove(&id).expect("the id is that of a piece");
        self.free.remove(&(piece.is_small, piece.bytes, id));
        piece
    }

    fn add_segment(&mut self, bytes: u64, is_small: bool, driver: &mut dyn Driver) -> Option<u64> {
        let reserved = self.memory.reserved.checked_add(bytes).filter(|&total| total <= self.memory.capacity)?;
        let (id, end) = (self.next_address, self.next_address.checked_add(bytes)?);
        let address = Address { segment: driver.allocate(bytes)?, offset: 0 };
        (self.next_address, self.memory.reserved) = (end, reserved);
        self.memory.peak_reserved = self.memory.peak_reserved.max(reserved);
        self.add_free(id, Piece { bytes, is_free: true, is_small, address });
        self.report(AllocatorAction::SegmentAlloc, id, bytes, None);
        Some(id)
    }

    /// `None` if there is no room even once the cache is released.
    pub fn allocate(&mut self, requested: u64, driver: &mut dyn Driver) -> Option<Block> {
        let bytes = block_bytes(requested);
        let is_small = bytes <= LARGEST_SMALL_BLOCK;
        let cached = self.free.range((is_small, bytes, 0)..=(is_small, u64::MAX, u64::MAX)).next().map(|key| key.2);
        let found = cached.or_else(|| self.add_segment(segment_bytes(bytes), is_small, driver)).or_else(|| {
            self.release_cache(driver);
            self.add_segment(segment_bytes(bytes), is_small, driver)
        });
        let Some(id) = found else {
            self.report(AllocatorAction::Refused, 0, segment_bytes(bytes), Some(requested));
            return None;
        };
        let mut piece = Piece { is_free: false, ..self.take_free(id) };
        let rest = piece.bytes - bytes;
        if if is_small { rest >= GRAIN } else { rest > LARGEST_SMALL_BLOCK } {
            let address = Address { offset: piece.address.offset + bytes, ..piece.address };
            self.add_free(id + bytes, Piece { bytes: rest, address, ..piece });
            piece.bytes = bytes;
        }
        self.pieces.insert(id, piece);
        self.memory.allocated += piece.bytes;
        self.memory.peak_allocated = self.memory.peak_allocated.max(self.memory.allocated);
        self.report(AllocatorAction::BlockAlloc, id, piece.bytes, Some(requested));
        Some(Block { id, address: piece.address })
    }

    /// Adds a segment that already has blocks, each an offset and a size, in order. Returns the ids of those that fit.
    pub fn restore_segment(
        &mut self,
        bytes: u64,
        blocks: impl Iterator<Item = (u64, u64)>,
        driver: &mut dyn Driver,
    ) -> Vec<u64> {
        let Some(first) = self.add_segment(bytes, bytes <= SMALL_SEGMENT, driver) else { return Vec::new() };
        let (whole, mut ids, mut end) = (self.take_free(first), Vec::new(), 0);
        let piece = |offset, bytes| Piece { bytes, address: Address { offset, ..whole.address }, ..whole };
        for (offset, size) in blocks {
            if offset < end || size == 0 || offset.saturating_add(size) > bytes {
                break;
            }
            if offset > end {
                self.add_free(first + end, piece(end, offset - end));
            }
            self.pieces.insert(first + offset, Piece { is_free: false, ..piece(offset, size) });
            self.memory.allocated += size;
            ids.push(first + offset);
            end = offset + size;
        }
        if end < bytes {
            self.add_free(first + end, piece(end, bytes - end));
        }
        ids
    }

    /// The piece that follows this one in its segment.
    fn next_piece(&self, id: u64, piece: &Piece) -> Option<&Piece> {
        self.pieces.get(&(id + piece.bytes)).filter(|next| next.address.offset > 0)
    }

    /// An id that is no live block's is ignored.
    pub fn free(&mut self, mut id: u64) {
        let Some(mut piece) = self.pieces.get(&id).copied().filter(|piece| !piece.is_free) else { return };
        self.memory.allocated -= piece.bytes;
        self.report(AllocatorAction::BlockFree, id, piece.bytes, None);
        if self.next_piece(id, &piece).is_some_and(|next| next.is_free) {
            piece.bytes += self.take_free(id + piece.bytes).bytes;
        }
        if let Some((&earlier, Piece { is_free: true, .. })) = self.pieces.range(..id).next_back()
            && piece.address.offset > 0
        {
            self.pieces.remove(&id);
            let before = self.take_free(earlier);
            (id, piece) = (earlier, Piece { bytes: before.bytes + piece.bytes, ..before });
        }
        self.add_free(id, piece);
    }

    /// Gives back every segment that holds no live block.
    pub fn release_cache(&mut self, driver: &mut dyn Driver) {
        let is_idle = |&(&id, piece): &(&u64, &Piece)| {
            piece.is_free && piece.address.offset == 0 && self.next_piece(id, piece).is_none()
        };
        for id in self.pieces.iter().filter(is_idle).map(|(&id, _)| id).collect::<Vec<_>>() {
            let piece = self.take_free(id);
            driver.release(piece.address.segment);
            self.memory.reserved -= piece.bytes;
            self.report(AllocatorAction::SegmentFree, id, piece.bytes, None);
        }
    }

    /// The size of the largest cached block.
    pub(crate) fn largest_free(&self) -> u64 {
        self.free.iter().map(|&(_, bytes, _)| bytes).max().unwrap_or(0)
    }
}

/// A driver with no memory behind it, for working out what would fit.
#[derive(Default)]
pub struct PaperDriver(u64);

impl Driver for PaperDriver {
    fn allocate(&mut self, _: u64) -> Option<Segment> {
        self.0 += 1;
        Some(Segment(self.0))
    }

    fn release(&mut self, _: Segment) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use AllocatorAction::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const MIB: u64 = 1 << 20;

    fn watched(capacity: u64) -> (Allocator, PaperDriver) {
        (Allocator { steps: Some(Vec::new()), ..Allocator::new(capacity) }, PaperDriver::default())
    }

    fn story(allocator: &mut Allocator) -> Vec<(AllocatorAction, u64)> {
        allocator.steps.as_mut().unwrap().drain(..).map(|step| (step.action, step.bytes)).collect()
    }

    #[test]
    fn sizes_follow_pytorchs_rules() {
        for (requested, segment, block) in [
            (1, 2 * MIB, 512),
            (MIB, 2 * MIB, MIB),
            (MIB + 1, 20 * MIB, MIB + 512),
            (10 * MIB, 10 * MIB, 10 * MIB),
            (11 * MIB, 12 * MIB, 12 * MIB),
            (10 * MIB + 1, 12 * MIB, 10 * MIB + 512),
        ] {
            let (mut allocator, mut driver) = watched(u64::MAX);
            allocator.allocate(requested, &mut driver).unwrap();
            assert_eq!(story(&mut allocator), [(SegmentAlloc, segment), (BlockAlloc, block)], "{requested}");
        }
    }

    #[test]
    fn the_smallest_hole_that_fits_is_reused() {
        let (mut allocator, mut driver) = watched(u64::MAX);
        let blocks = [4096, 512, 1024, 512].map(|bytes| allocator.allocate(bytes, &mut driver).unwrap().id);
        allocator.free(blocks[0]);
        allocator.free(blocks[2]);
        assert_eq!(allocator.allocate(1000, &mut driver).unwrap().id, blocks[2]);
    }

    #[test]
    fn the_cache_is_released_before_a_refusal_and_one_block_pins_its_segment() {
        let (mut allocator, mut driver) = watched(50 * MIB);
        let [cached, _pin] = [30 * MIB, 2 * MIB].map(|bytes| allocator.allocate(bytes, &mut driver).unwrap());
        allocator.free(cached.id);
        story(&mut allocator);
        assert!(allocator.allocate(32 * MIB, &mut driver).is_none());
        assert_eq!(story(&mut allocator), [(SegmentFree, 30 * MIB), (Refused, 32 * MIB)]);
        assert!(allocator.allocate(u64::MAX, &mut driver).is_none());
        assert!(allocator.allocate(30 * MIB, &mut driver).is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn blocks_never_overlap_and_all_comes_back(moves in prop::collection::vec((0..25u32, any::<u32>()), 1..200)) {
            let (mut allocator, mut driver) = watched(64 * MIB);
            let mut live: Vec<(Block, u64)> = Vec::new();
            for (bits, number) in moves {
                let bytes = 1 + u64::from(number) % (1 << bits);
                if number % 3 == 0 && !live.is_empty() {
                    allocator.free(live.swap_remove(number as usize % live.len()).0.id);
                } else if let Some(block) = allocator.allocate(bytes, &mut driver) {
                    let Address { segment, offset } = block.address;
                    for (Block { address: other, .. }, size) in &live {
                        prop_assert!(other.segment != segment || other.offset + size <= offset || offset + bytes <= other.offset);
                    }
                    live.push((block, bytes));
                }
                prop_assert!(allocator.memory().reserved <= 64 * MIB);
            }
            live.iter().for_each(|(block, _)| allocator.free(block.id));
            allocator.release_cache(&mut driver);
            prop_assert_eq!((allocator.memory().allocated, allocator.memory().reserved), (0, 0));
        }
    }
}
