//! The chunks that the other machine has, and which of them are worth asking for together.

use super::protocol::{Changes, Key};
use crate::format::Stream;
use crate::format::chunk::Header;
use rustc_hash::FxHashSet;

/// About what a line carries while one request goes there and back. A slow run's chunks are far smaller.
const READ_AHEAD_BYTES: u64 = 256 << 10;

/// In the order in which they were found, which says which run a rank's chunks must belong to.
#[derive(Default)]
pub struct Listing(Vec<Header>);

impl Listing {
    pub fn apply(&mut self, changes: &Changes) {
        let removed: FxHashSet<&Key> = changes.removed.iter().collect();
        if !removed.is_empty() {
            self.0.retain(|header| !removed.contains(&header.key()));
        }
        self.0.extend(changes.added_headers.as_chunks().0.iter().filter_map(Header::decode));
    }

    pub fn headers(&self) -> &[Header] {
        &self.0
    }

    /// Names and summaries are read whole, but for the first record, which tells attempts apart. Others are read in ranges.
    pub fn wanted_with(&self, needed: &Header, is_here: impl Fn(&Header) -> bool) -> Vec<Header> {
        let sequence = |header: &Header| (header.attempt, header.rank, header.stream);
        let is_sibling = |header: &&Header| sequence(header) == sequence(needed) && *header != needed;
        let mut others = Vec::from_iter(self.0.iter().filter(is_sibling).copied());
        if needed.first == 0 || !matches!(needed.stream(), Some(Stream::Names | Stream::Summary)) {
            others.sort_by_key(|header| header.first.abs_diff(needed.first));
            let mut bytes = u64::from(needed.stored_bytes);
            others.retain(|header| {
                bytes += if is_here(header) && bytes <= READ_AHEAD_BYTES { 0 } else { u64::from(header.stored_bytes) };
                bytes <= READ_AHEAD_BYTES
            });
        }
        [*needed].into_iter().chain(others.into_iter().filter(|header| !is_here(header))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(stream: Stream, stored_bytes: u32, needed: usize) -> Vec<u64> {
        let header = |first| Header { stream: stream as u8, first, stored_bytes, ..Header::default() };
        let listing = Listing((0..6).map(header).collect());
        listing.wanted_with(&listing.0[needed], |it| it.first == 2).iter().map(|it| it.first).collect()
    }

    #[test]
    fn small_chunks_travel_with_their_neighbours_and_a_summary_travels_whole() {
        assert_eq!(wanted(Stream::Events, 1 << 20, 3), [3]);
        assert_eq!(wanted(Stream::Events, 80 << 10, 3), [3, 4, 1]);
        assert_eq!(wanted(Stream::Summary, 1 << 20, 3), [3, 0, 1, 4, 5]);
        assert_eq!(wanted(Stream::Summary, 1 << 20, 0), [0]);
    }
}
