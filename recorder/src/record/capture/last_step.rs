//! Holding on to the latest step of a small model, which is known for the last only when the run has ended.

use super::Context;
use super::window::{Content, Piece};
use crate::format::EventId;
use crate::record::Handle;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Some bytes of a storage.
type Bytes = (Option<EventId>, Range<u64>);

#[derive(Default)]
pub struct LastStep {
    /// Its events, and its pieces with the copies that they point into.
    window: Option<(Range<EventId>, Vec<Piece>, Vec<u8>)>,
    /// What that only held, such as frozen weights and data, and since when. It is often freed before the run ends.
    held: FxHashMap<Bytes, (EventId, Vec<u8>)>,
}

fn is_unchanged(piece: &Piece, storage: Handle, since: EventId, cx: &Context) -> bool {
    piece.need.storage.is_some_and(|id| cx.storages[storage].is_as_before(id, since))
}

impl LastStep {
    pub fn forget(&mut self) {
        *self = LastStep::default();
    }

    /// Returns the copies of the one before, for their room.
    pub fn replace(
        &mut self,
        events: Range<EventId>,
        pieces: Vec<Piece>,
        copies: Vec<u8>,
        cx: &mut Context,
    ) -> Vec<u8> {
        let mut earlier = std::mem::take(&mut self.held);
        for piece in &pieces {
            let Content::Held(storage) = piece.content else { continue };
            let key = (piece.need.storage, piece.need.range.clone());
            let copy =
                earlier.remove(&key).filter(|(since, _)| is_unchanged(piece, storage, *since, cx)).or_else(|| {
                    let mut bytes = Vec::new();
                    cx.memory.copy_at_hand(storage, key.1.clone(), &mut bytes).then_some((events.end, bytes))
                });
            self.held.extend(copy.map(|copy| (key, copy)));
        }
        self.window.replace((events, pieces, copies)).map(|(.., copies)| copies).unwrap_or_default()
    }

    /// `None` unless all of it can still be had.
    pub fn take(&mut self, cx: &Context) -> Option<(Range<EventId>, Vec<Piece>, Vec<u8>)> {
        let (events, mut pieces, mut copies) = self.window.take()?;
        for piece in &mut pieces {
            let Content::Held(storage) = piece.content else { continue };
            if let Some((_, bytes)) = self.held.get(&(piece.need.storage, piece.need.range.clone())) {
                piece.content = Content::Copied(copies.len());
                copies.extend(bytes);
            } else if !is_unchanged(piece, storage, events.end, cx) {
                return None;
            }
        }
        Some((events, pieces, copies))
    }
}
