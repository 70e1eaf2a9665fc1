//! Writing values to the trace, as blocks that are each stored once.

use super::Context;
use crate::format::{EventId, KeyframeRecord, Value};
use crate::record::{Handle, size};
use rustc_hash::FxHashMap;
use std::ops::{AddAssign, Range};
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_128;

const BLOCK_BYTES: u64 = 4 << 20;
const MOST_BLOCKS_REMEMBERED: usize = 1 << 16;

/// Which bytes a replay needs, and when.
#[derive(Clone)]
pub struct Need {
    pub before: EventId,
    /// `None` for the generator state of op `before`.
    pub storage: Option<EventId>,
    pub range: Range<u64>,
}

impl Need {
    pub fn generator(op: EventId, state: &[u8]) -> Need {
        Need { before: op, storage: None, range: 0..state.len() as u64 }
    }
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// They begin with the needed bytes.
    Bytes(&'a [u8]),
    Storage(Handle),
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Of the blocks that the trace did not have yet.
    pub bytes: u64,
    pub time: Duration,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Cost) {
        self.bytes += more.bytes;
        self.time += more.time;
    }
}

#[derive(Default)]
pub struct Store {
    /// Ids and sizes by the hash of their contents.
    blocks: FxHashMap<u128, (u64, u64)>,
}

impl Store {
    pub fn write_mask(&mut self, op: EventId, mask: &[u8], cx: &mut Context) -> Cost {
        let (blocks, cost) = self.write_blocks(0..mask.len() as u64, Source::Bytes(mask), cx);
        cx.journal.writer().append(&KeyframeRecord::Mask { op, blocks });
        cost
    }

    pub fn write(&mut self, need: &Need, source: Source, cx: &mut Context) -> Cost {
        let Need { before, storage, ref range } = *need;
        let (blocks, cost) = self.write_blocks(range.clone(), source, cx);
        cx.journal.writer().append(&match storage {
            Some(storage) => {
                KeyframeRecord::Value(Value { before, storage, offset: range.start, bytes: size(range), blocks })
            }
            None => KeyframeRecord::Generator { op: before, blocks },
        });
        cost
    }

    /// The largest stay, so that no stream of small batches makes frozen weights be stored again.
    fn forget_some(&mut self) {
        let mut all: Vec<_> = self.blocks.drain().collect();
        all.sort_unstable_by_key(|&(_, (id, bytes))| (std::cmp::Reverse(bytes), id));
        self.blocks.extend(all.into_iter().take(MOST_BLOCKS_REMEMBERED / 4 * 3));
    }

    fn write_blocks(&mut self, range: Range<u64>, source: Source, cx: &mut Context) -> (Vec<u64>, Cost) {
        let writer = cx.journal.writer();
        let (mut blocks, mut fetched) = (Vec::new(), Vec::new());
        let (began, mut stored_bytes) = (Instant::now(), 0);
        for start in range.clone().step_by(BLOCK_BYTES as usize) {
            let part = start..range.end.min(start + BLOCK_BYTES);
            let bytes = match source {
                Source::Bytes(bytes) => &bytes[(start - range.start) as usize..][..size(&part) as usize],
                Source::Storage(handle) => {
                    fetched.clear();
                    // Too few blocks tell a reader that the value is missing.
                    if !cx.memory.copy(handle, part, &mut fetched) {
                        break;
                    }
                    &fetched
                }
            };
            if self.blocks.len() == MOST_BLOCKS_REMEMBERED {
                self.forget_some();
            }
            let (hash, length) = (xxh3_128(bytes), bytes.len() as u64);
            let known = self.blocks.get(&hash).map(|&(id, _)| id).filter(|&id| writer.reuse_block(id, length));
            blocks.push(known.unwrap_or_else(|| {
                let id = writer.append_block(bytes);
                stored_bytes += length;
                self.blocks.insert(hash, (id, length));
                id
            }));
        }
        (blocks, Cost { bytes: stored_bytes, time: began.elapsed() })
    }
}
