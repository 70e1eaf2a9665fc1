//! Events in their order, each waiting for its snapshot.

use super::snapshot::Snapshot;
use crate::record::event::Event;
use std::collections::VecDeque;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Far more than a driver queues, so these bound memory and seldom cause a wait.
const MOST_EVENTS: usize = 1 << 16;
const MOST_COPIED_BYTES: u64 = 256 << 20;

struct Waiting {
    event: Event,
    /// `None` if it needs no wait.
    snapshot: Option<Box<Snapshot>>,
    /// It is held back until this many events have come.
    due: u64,
}

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Waiting>,
    copied_bytes: u64,
    events: u64,
    /// The events up to this one have been waited for.
    awaited: u64,
    /// For tests: snapshots are late by amounts that follow from this.
    delay_seed: Option<u64>,
}

impl Queue {
    pub fn new(delay_seed: Option<u64>) -> Queue {
        Queue { delay_seed, ..Queue::default() }
    }

    pub fn delays(&self) -> bool {
        self.delay_seed.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.waiting.len() > MOST_EVENTS || self.copied_bytes > MOST_COPIED_BYTES
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.waiting.iter().filter_map(|waiting| waiting.snapshot.as_deref())
    }

    #[inline]
    pub fn push(&mut self, event: Event, snapshot: Option<Box<Snapshot>>) {
        self.events += 1;
        let delay = |seed: u64| xxh3_64_with_seed(&self.events.to_le_bytes(), seed) % (1 << (seed % 16));
        let due = self.events + self.delay_seed.filter(|_| snapshot.is_some()).map_or(0, delay);
        self.copied_bytes += snapshot.as_deref().map_or(0, Snapshot::copied_bytes);
        self.waiting.push_back(Waiting { event, snapshot, due });
    }

    /// What has not arrived by now never will.
    pub fn has_been_awaited(&mut self) {
        self.awaited = self.events;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(Event, Option<Box<Snapshot>>)> {
        let is_awaited = self.events - (self.waiting.len() as u64) < self.awaited;
        let has_arrived =
            |it: &Waiting| it.due <= self.events && it.snapshot.as_deref().is_none_or(Snapshot::has_arrived);
        let Waiting { event, snapshot, .. } = self.waiting.pop_front_if(|it| is_awaited || has_arrived(it))?;
        self.copied_bytes -= snapshot.as_deref().map_or(0, Snapshot::copied_bytes);
        Some((event, snapshot))
    }
}
