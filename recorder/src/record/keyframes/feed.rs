//! Feeding a replay that runs on past its keyframe.
//!
//! Only the latest keyframe is fed. A replay from an earlier one has all that it has by then, so the same values
//! serve both.

use super::size;
use super::store::{Cost, Need, Source};
use crate::format::{EventId, Summary};
use crate::record::{Handle, Host, Ledger};
use std::ops::Range;

/// About what a keyframe record takes, so that a batch that is stored already still counts for something.
const RECORD_BYTES: u64 = 32;

#[derive(Default)]
pub struct Feed {
    /// The window that a replay runs on from, for as long as it can.
    from: Option<u64>,
    bytes: u64,
}

impl Ledger {
    pub(super) fn feed_from_this_window(&mut self) {
        let window = self.window.number;
        self.feed.from = Some(window);
        for storage in self.storages.iter_mut() {
            storage.presence.run_on_from(window);
        }
    }

    pub(super) fn feed_span(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) {
        while let Some(from) = self.feed.from
            && let Some(range) = self.storages[handle].presence.running_on.first_gap(span.clone())
        {
            let before = self.next_event();
            let storage = &mut self.storages[handle];
            storage.presence.running_on.insert(range.clone());
            let need = Need { before, storage: Some(storage.id), range };
            // State that the window did not read, such as another optimizer's, is the rest of its keyframe.
            if storage.is_state()
                && storage.presence.made_in <= from
                && size(&need.range) <= self.space.share.fed_bytes()
            {
                self.kept.latest += self.store.write(&need, Source::Storage(handle), &mut self.writer, host);
            } else {
                self.feed(&need, Source::Storage(handle), host);
            }
        }
    }

    pub(super) fn feed_generator(&mut self, op: EventId, state: &[u8], host: &mut dyn Host) {
        if self.feed.from.is_some() {
            self.feed(&Need::generator(op, state), Source::Bytes(state), host);
        }
    }

    fn feed(&mut self, need: &Need, source: Source, host: &mut dyn Host) {
        let limit_bytes = self.window.budgets.batches;
        let at_once = self.space.share.fed_bytes();
        let limit_bytes = if size(&need.range) > at_once { at_once.min(limit_bytes) } else { limit_bytes };
        if self.feed.bytes + size(&need.range) + RECORD_BYTES > limit_bytes {
            self.feed.from = None;
            return self.summarise(Summary::RunOnEnd { end_event: need.before, limit_bytes });
        }
        let Cost { bytes, .. } = self.store.write(need, source, &mut self.writer, host);
        self.feed.bytes += bytes + RECORD_BYTES;
    }
}
