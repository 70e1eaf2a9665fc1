//! Feeding a replay that runs on past its keyframe.
//!
//! Only the latest keyframe is fed. A replay from an earlier one has all that it has by then, so the same values
//! serve both.

use super::Context;
use super::store::{Cost, Need, Source, Store};
use super::window::Window;
use crate::format::{EventId, Summary};
use crate::record::{Handle, size};
use std::ops::Range;

/// About what a keyframe record takes, so that a batch that is stored already still counts for something.
const RECORD_BYTES: u64 = 32;

pub struct Feed {
    /// The window that a replay runs on from, for as long as it can.
    from: Option<u64>,
    bytes: u64,
    limit_bytes: u64,
}

impl Feed {
    pub fn new(limit_bytes: u64) -> Feed {
        Feed { from: None, bytes: 0, limit_bytes }
    }

    pub fn begin_at(&mut self, window: u64) {
        self.from = Some(window);
    }

    /// Returns the cost of state that the window did not read, such as another optimizer's. That is the rest of its
    /// keyframe.
    pub fn will_read(
        &mut self,
        handle: Handle,
        span: Range<u64>,
        window: &mut Window,
        store: &mut Store,
        cx: &mut Context,
    ) -> Cost {
        let mut cost = Cost::default();
        while let Some(from) = self.from
            && let Some(range) = window.take_unfed(handle, span.clone())
        {
            let (storage, fits) = (&cx.storages[handle], size(&range) <= cx.journal.space().share.fed_bytes());
            let need = Need { before: cx.journal.next_event(), storage: Some(storage.id), range };
            if storage.is_state() && window.made_in(handle) <= from && fits {
                cost += store.write(&need, Source::Storage(handle), cx);
            } else {
                self.feed(&need, Source::Storage(handle), store, cx);
            }
        }
        cost
    }

    pub fn generator(&mut self, op: EventId, state: &[u8], store: &mut Store, cx: &mut Context) {
        if self.from.is_some() {
            self.feed(&Need::generator(op, state), Source::Bytes(state), store, cx);
        }
    }

    fn feed(&mut self, need: &Need, source: Source, store: &mut Store, cx: &mut Context) {
        let at_once = cx.journal.space().share.fed_bytes();
        let limit_bytes = if size(&need.range) > at_once { at_once.min(self.limit_bytes) } else { self.limit_bytes };
        if self.bytes + size(&need.range) + RECORD_BYTES > limit_bytes {
            self.from = None;
            return cx.journal.summarise(Summary::RunOnEnd { end_event: need.before, limit_bytes });
        }
        self.bytes += store.write(need, source, cx).bytes + RECORD_BYTES;
    }
}
