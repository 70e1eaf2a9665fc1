//! What the ledger has yet to hear, because a device has not got that far.
//!
//! By the time that an op's statistics arrive, later ops may have overwritten or freed its tensors. So each entry has
//! a [`Glimpse`]: the statistics and the small values that the ledger is likely to ask for, requested in the device's
//! own order. Anything else is read from memory if no op has changed it since, and is missing otherwise.

mod glimpse;
mod present;

pub(super) use glimpse::{Glimpse, Past};
pub(super) use present::Present;

use super::{Host, Ledger};
use std::collections::VecDeque;

/// Far more than a driver queues, so these bound memory and seldom cause a wait.
const MOST_ENTRIES: usize = 1 << 16;
const MOST_COPIED_BYTES: u64 = 256 << 20;

pub(super) type Action = Box<dyn FnOnce(&mut Ledger, &mut Past) + Send>;

struct Entry {
    glimpse: Glimpse,
    action: Action,
}

#[derive(Default)]
pub(super) struct Backlog {
    entries: VecDeque<Entry>,
    copied_bytes: u64,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() > MOST_ENTRIES || self.copied_bytes > MOST_COPIED_BYTES
    }

    pub fn push(&mut self, glimpse: Glimpse, action: Action) {
        self.copied_bytes += glimpse.copied_bytes();
        self.entries.push_back(Entry { glimpse, action });
    }

    /// Applies the entries whose results have arrived, or after a wait all of them.
    pub fn apply(&mut self, has_waited: bool, ledger: &mut Ledger, present: &Present, host: &mut dyn Host) {
        while let Some(Entry { glimpse, action }) =
            self.entries.pop_front_if(|entry| has_waited || entry.glimpse.has_arrived())
        {
            self.copied_bytes -= glimpse.copied_bytes();
            action(ledger, &mut Past::new(&glimpse, present, host));
        }
    }
}
