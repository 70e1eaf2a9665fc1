//! Free memory in pieces too small, and the blocks that keep the pieces apart.

use super::history::History;
use super::shares::{Holder, Weights, by_line};
use super::{Segment, total};
use rustc_hash::FxHashMap;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Fragmentation {
    /// In the allocator's segments.
    pub free_bytes: u64,
    pub largest_free_bytes: u64,
    pub holes: u64,
    /// Each line's `bytes` are the free ones in the segments that its blocks pin.
    pub pins: Vec<Holder>,
}

/// `None` if the trace has no allocator for the device.
pub(super) fn measure(history: &History, weights: &Weights) -> Option<Fragmentation> {
    let segments = &history.segments;
    let holes = || segments.iter().flat_map(Segment::holes).map(|hole| hole.end - hole.start);
    let alive: FxHashMap<_, _> = history.alive().map(|life| (life.id, life)).collect();
    let pinned = segments.iter().flat_map(|segment| {
        // What the running pass made would soon have gone, so older blocks take the blame if there are any.
        let mut owners: Vec<_> = segment.blocks.iter().filter_map(|block| alive.get(&block.owner).copied()).collect();
        if owners.iter().any(|life| life.born < history.last_pass) {
            owners.retain(|life| life.born < history.last_pass);
        }
        let share = segment.free_bytes() / owners.len().max(1) as u64;
        owners.into_iter().map(move |life| (life, share))
    });
    (!segments.is_empty()).then(|| Fragmentation {
        free_bytes: total(holes()),
        largest_free_bytes: holes().max().unwrap_or(0),
        holes: holes().count() as u64,
        pins: by_line(history, weights, pinned),
    })
}
