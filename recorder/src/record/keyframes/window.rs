//! Gathering what the current window needs, by copying it or by holding it.

use super::draws::Draw;
use super::store::Need;
use super::{Budgets, Reason, size};
use crate::format::{EventId, Role};
use crate::record::{Handle, Host, Ledger};
use std::ops::Range;

/// Below this, copying a long-lived tensor is cheaper than the risk of losing it.
pub const SMALL_BYTES: u64 = 1 << 20;

const MOST_PIECES_SEARCHED: usize = 64;

pub(super) enum Content {
    Held(Handle),
    /// Where it starts in [`Window::copies`].
    Copied(usize),
}

pub(super) struct Piece {
    pub need: Need,
    pub content: Content,
}

#[derive(Default)]
pub struct Window {
    pub number: u64,
    pub budgets: Budgets,
    pub broken: bool,
    pub(super) first_event: EventId,
    pub(super) pieces: Vec<Piece>,
    pub(super) copies: Vec<u8>,
    /// Those that are not written yet, and the size of all.
    pub(super) draws: Vec<Draw>,
    pub(super) drawn_bytes: u64,
    /// Of all pieces, and of those that are parameters.
    pub(super) bytes: u64,
    pub(super) parameter_bytes: u64,
    /// What the window before came to, as a forecast for this one.
    pub(super) previous_bytes: u64,
    previous_events: u64,
    /// The most that its keyframe may take.
    pub(super) limit: u64,
    pub(super) kept_for: Option<Reason>,
    /// It took over from a broken one, in the middle of a pass.
    pub(super) is_partial: bool,
}

impl Window {
    pub fn new(budgets: Budgets, limit: u64) -> Window {
        Window { number: 2, budgets, limit, ..Window::default() }
    }

    /// About how many events a window has. `now` is the next event.
    pub fn length(&self, now: u64) -> u64 {
        self.previous_events.max(now - self.first_event.0)
    }

    /// Whether the next pass would do better in a window of its own.
    pub fn is_spent(&self) -> bool {
        self.broken || self.copied_bytes() > self.budgets.copies / 2
    }

    pub fn is_kept(&self) -> bool {
        self.kept_for.is_some()
    }

    fn copied_bytes(&self) -> u64 {
        (self.copies.len() + self.pieces.len() * size_of::<Piece>()) as u64
    }

    fn copy(&mut self, handle: Handle, range: Range<u64>, host: &mut dyn Host) -> Option<Content> {
        let start = self.copies.len();
        let fits = self.copied_bytes() + size(&range) <= self.budgets.copies;
        (fits && host.copy_at_hand(handle, range, &mut self.copies)).then_some(Content::Copied(start))
    }
}

impl Ledger {
    pub(in crate::record) fn lose_held(&mut self, handle: Handle) {
        self.window.broken |= !self.presence(handle).held.is_empty() && !self.window.is_kept();
    }

    pub(super) fn capture(&mut self, handle: Handle, range: Range<u64>, before: EventId, host: &mut dyn Host) {
        let (window, storage) = (&mut self.window, &mut self.storages[handle]);
        let is_optional = storage.presence.optional && storage.presence.made_in == window.number;
        let is_recent = storage.presence.made_in + 1 >= window.number;
        let worth_copying = match storage.role {
            None => is_recent || size(&range) <= SMALL_BYTES,
            Some(role) => role == Role::Buffer && size(&range) <= SMALL_BYTES,
        };
        let copied = if worth_copying && !window.is_kept() { window.copy(handle, range.clone(), host) } else { None };
        if copied.is_none() && !window.is_kept() {
            if is_optional {
                return;
            }
            storage.presence.held.push(window.pieces.len() as u32);
            window.parameter_bytes += if storage.role == Some(Role::Parameter) { size(&range) } else { 0 };
        }
        let need = Need { before, storage: Some(storage.id), range };
        self.add_piece(Piece { need, content: copied.unwrap_or(Content::Held(handle)) }, host);
    }

    /// Adds what a replay can do without, unless that would crowd out what it cannot.
    pub(super) fn capture_if_at_hand(&mut self, handle: Handle, need: Need, host: &mut dyn Host) {
        if self.window.copied_bytes() + size(&need.range) <= self.window.budgets.copies / 4
            && let Some(content) = self.window.copy(handle, need.range.clone(), host)
        {
            self.add_piece(Piece { need, content }, host);
        }
    }

    /// Adds bytes that are not in any storage.
    pub(super) fn capture_bytes(&mut self, need: Need, bytes: &[u8], host: &mut dyn Host) {
        let content = Content::Copied(self.window.copies.len());
        self.window.copies.extend_from_slice(bytes);
        self.add_piece(Piece { need, content }, host);
    }

    fn add_piece(&mut self, piece: Piece, host: &mut dyn Host) {
        let window = &mut self.window;
        window.bytes += size(&piece.need.range);
        let overflows = !window.is_kept() && window.copied_bytes() > window.budgets.copies * 2;
        if window.bytes > window.limit || overflows {
            window.broken = true;
            self.end_keyframe();
        } else if window.is_kept() {
            self.write_piece(&piece, host);
            self.window.copies.clear();
        } else {
            window.pieces.push(piece);
        }
    }

    /// Copies what is held of a span before an op overwrites it, if that is cheap enough.
    pub(in crate::record) fn will_write(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) {
        if self.window.broken || self.window.is_kept() {
            return;
        }
        let held = std::mem::take(&mut self.presence(handle).held);
        // Rows that were read one by one may be written so too, and each write would look through them all.
        let span = if held.len() > MOST_PIECES_SEARCHED { 0..u64::MAX } else { span };
        let (window, storage) = (&mut self.window, &mut self.storages[handle]);
        let is_update = matches!(storage.role, Some(Role::Parameter | Role::OptimizerState | Role::Gradient));
        let too_dear = is_update && window.parameter_bytes > window.budgets.undo;
        for index in held {
            let need = window.pieces[index as usize].need.clone();
            let lost = need.range.start.max(span.start)..need.range.end.min(span.end);
            if lost.is_empty() {
                storage.presence.held.push(index);
                continue;
            }
            let rests = [need.range.start..lost.start, lost.end..need.range.end];
            for range in rests.into_iter().filter(|rest| !rest.is_empty()) {
                storage.presence.held.push(window.pieces.len() as u32);
                window.pieces.push(Piece { need: Need { range, ..need }, content: Content::Held(handle) });
            }
            match if too_dear { None } else { window.copy(handle, lost.clone(), host) } {
                Some(content) => window.pieces[index as usize] = Piece { need: Need { range: lost, ..need }, content },
                None => window.broken = true,
            }
        }
    }

    /// A loop with no model and no optimizer is one endless window, whose keyframe would keep all ops from rotation.
    pub(in crate::record) fn break_if_too_long(&mut self) {
        if self.next_event().0 - self.window.first_event.0 > self.space.share.recent_events() {
            self.window.broken = true;
            self.end_keyframe();
        }
    }

    /// Begins a new window.
    pub(in crate::record) fn cut(&mut self) {
        self.end_keyframe();
        let next = self.next_event();
        self.check_space();
        let window = &mut self.window;
        (window.limit, window.previous_events) = (self.space.keyframe_bytes, next.0 - window.first_event.0);
        self.horizon = std::mem::replace(&mut window.first_event, next);
        window.number += 1;
        window.copies.shrink_to(window.copies.len() * 2);
        window.copies.clear();
        window.pieces.clear();
        window.draws.clear();
        window.drawn_bytes = 0;
        window.previous_bytes = std::mem::take(&mut window.bytes);
        (window.parameter_bytes, window.broken, window.is_partial) = (0, false, false);
    }
}
