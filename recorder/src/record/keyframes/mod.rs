//! Keyframes that cost almost nothing until they are needed.
//!
//! A *window* is the ops since the last update. To replay it takes whatever they read that they did not make. Small
//! things are copied at their first read. Large ones, parameters above all, are only *held*: noted by name, since
//! they stay as they are until the optimizer runs. When the window turns out to matter it is *kept*: all of that is
//! written, and later first reads go straight to the trace. If a held value is lost before then, the window is
//! *broken*, and an op that goes wrong starts a new one from its own inputs.
//!
//! Where the front end always gives the same bits, a replay can *run on* from a kept window. The ops after it are
//! then *fed*: what they read that such a replay would lack, batches above all, is written at once.

mod draws;
mod feed;
mod follow;
mod keep;
mod notices;
mod spare;
mod store;
mod window;

pub(super) use draws::DRAW_BYTES;
pub(super) use feed::Feed;
pub(super) use follow::Presence;
pub(super) use keep::{Kept, Reason};
pub(super) use notices::Notices;
pub(super) use store::Store;
pub(super) use window::{SMALL_BYTES, Window};

use std::ops::Range;

/// Limits on what keyframes may cost, in bytes. The size of the trace sets others.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// Memory for one window's copies.
    pub copies: u64,
    /// A model up to this size is copied before each update, so that a failure in the optimizer replays in full.
    pub undo: u64,
    /// Memory for the operands of one in-place op that looks likely to go wrong.
    pub guard: u64,
    /// The first step's keyframe.
    pub first_step: u64,
    /// All keyframes of steps that repeat something already kept. The last of them may run over.
    pub repeats: u64,
    /// All keyframes that only shorten the way to a late step. The last of them may run over.
    pub periodic: u64,
    /// All the batches and generator states that let a replay run on.
    pub batches: u64,
    /// The large random draws of one keyframe.
    pub draws: u64,
}

impl Default for Budgets {
    fn default() -> Budgets {
        Budgets {
            copies: 128 << 20,
            undo: 8 << 20,
            guard: 1 << 30,
            first_step: 2 << 30,
            repeats: 512 << 20,
            periodic: 2 << 30,
            batches: 512 << 20,
            draws: 1 << 30,
        }
    }
}

pub(super) fn size(range: &Range<u64>) -> u64 {
    range.end - range.start
}
