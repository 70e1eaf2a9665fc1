//! Capturing streams into graphs, and the calls that spoil a capture. The graphs themselves are not kept.

use crate::errors::{CAPTURE_INVALIDATED, CAPTURE_UNMATCHED, CAPTURE_UNSUPPORTED, Result};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread::ThreadId;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    pub static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

struct Capture {
    mode: u32,
    thread: ThreadId,
    is_spoilt: bool,
}

/// By their streams.
#[derive(Default)]
pub struct Captures(BTreeMap<usize, Capture>);

impl Captures {
    pub fn begin(&mut self, stream: usize, mode: u32) -> Result {
        let capture = Capture { mode, thread: std::thread::current().id(), is_spoilt: false };
        (stream != 0 && self.0.insert(stream, capture).is_none()).then_some(()).ok_or(CAPTURE_UNSUPPORTED)
    }

    pub fn end(&mut self, stream: usize) -> Result {
        if self.0.remove(&stream).ok_or(CAPTURE_UNMATCHED)?.is_spoilt { Err(CAPTURE_INVALIDATED) } else { Ok(()) }
    }

    pub fn has(&self, stream: usize) -> bool {
        self.0.contains_key(&stream)
    }

    fn spoil(&mut self, is_hit: impl Fn(usize, &Capture) -> bool) -> Result {
        let hit = self.0.iter_mut().filter(|(stream, capture)| is_hit(**stream, capture));
        if hit.map(|(_, capture)| capture.is_spoilt = true).count() > 0 { Err(CAPTURE_UNSUPPORTED) } else { Ok(()) }
    }

    /// For an allocation or a wait, which a thread may make only in a mode that allows it.
    pub fn allow_unsafe_call(&mut self) -> Result {
        let (mode, thread) = (THREAD_MODE.get(), std::thread::current().id());
        let is_own = |capture: &Capture| capture.thread == thread && capture.mode != RELAXED;
        self.spoil(|_, capture| mode != RELAXED && (is_own(capture) || (mode, capture.mode) == (GLOBAL, GLOBAL)))
    }

    /// For a wait for this stream, or with `None` for all, which no mode allows.
    pub fn allow_wait_for(&mut self, stream: Option<usize>) -> Result {
        self.spoil(|captured, _| stream.is_none_or(|stream| stream == captured))?;
        self.allow_unsafe_call()
    }
}
