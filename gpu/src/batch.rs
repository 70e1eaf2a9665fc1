//! The items of one launch, and the groups that each gets.

use crate::driver::{Buffer, Head, MOST_BATCH_WORDS, MOST_MEASURING_GROUPS, Measuring};
use crate::item::Item;

/// The kernels, and the words that each takes. A launch costs the host more with a larger argument.
pub const CUDA_BATCHES: [(&str, usize); 2] = [("measure_few", 63), ("measure_many", MOST_BATCH_WORDS)];
/// With its buffers, this fits the 1,024 bytes that every device takes.
pub const OPENCL_BATCH: (&str, usize) = ("measure", 120);
pub const MOST_ITEM_WORDS: usize = 128;
/// With fewer, merging the groups' parts takes longer than it saves.
const LEAST_RUNS_FOR_A_GROUP: u64 = 2;
const GROUPS_FOR_A_UNIT: u64 = 16;

pub struct Batch {
    /// Each item's length and runs.
    entries: Vec<(usize, u64)>,
    items: Vec<u64>,
    buffers: Vec<Buffer>,
    words: Box<[u64; MOST_BATCH_WORDS]>,
    most_groups: u64,
}

impl Batch {
    /// For a device that runs groups on this many units.
    pub fn new(units: u64) -> Batch {
        let (entries, items, buffers) = Default::default();
        // Each item's share is rounded up.
        let most_groups = (units * GROUPS_FOR_A_UNIT).clamp(1, MOST_MEASURING_GROUPS - MOST_BATCH_WORDS as u64 / 3);
        Batch { entries, items, buffers, words: Box::new([0; _]), most_groups }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    fn length(&self) -> usize {
        Head::Words as usize + self.entries.len() + self.items.len()
    }

    pub fn has_room_for(&self, item: &Item) -> bool {
        self.length() + 1 + item.words.len() <= MOST_BATCH_WORDS
    }

    pub fn push(&mut self, item: &Item) {
        self.entries.push((item.words.len(), item.runs));
        self.items.extend_from_slice(&item.words);
        self.buffers.clear();
        self.buffers.extend_from_slice(&item.buffers);
    }

    /// Leaves it empty.
    pub fn take(&mut self, first_ticket: u64, reports: *mut u8) -> Measuring<'_> {
        let (count, length) = (self.len(), self.length());
        let all_runs: u64 = self.entries.iter().map(|(_, runs)| runs).sum();
        let runs_for_a_group = all_runs.div_ceil(self.most_groups).max(LEAST_RUNS_FOR_A_GROUP);
        let (head, rest) = self.words.split_at_mut(Head::Words as usize);
        (head[Head::Items as usize], head[Head::FirstTicket as usize]) = (count as u64, first_ticket);
        let (mut first_group, mut first_word) = (0, (head.len() + count) as u64);
        for (word, (words, runs)) in rest.iter_mut().zip(self.entries.drain(..)) {
            let groups = runs.div_ceil(runs_for_a_group).max(1);
            *word = first_group | groups << 16 | first_word << 32 | (words as u64) << 48;
            (first_group, first_word) = (first_group + groups, first_word + words as u64);
        }
        rest[count..][..self.items.len()].copy_from_slice(&self.items);
        self.items.clear();
        Measuring { words: &mut self.words, length, groups: first_group as u32, buffers: &self.buffers, reports }
    }
}
