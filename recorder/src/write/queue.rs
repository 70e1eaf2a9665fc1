//! The bounded queue between the thread that records and the thread that writes.

use super::files::{CHUNK_BYTES, RawChunk};
use super::retention::{Kind, Retention, SegmentId};
use crate::format::Stream;
use crate::lock::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::{Condvar, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub(super) const QUEUE_BYTES: usize = 24 << 20;
/// A disk that takes nothing for this long ends the recording, so that it cannot hang the run.
const DISK_PATIENCE_SECONDS: u32 = 60;
const SPARE_BUFFERS: usize = 2;

pub(super) fn kind_of(stream: Stream) -> Kind {
    if matches!(stream, Stream::Keyframes | Stream::Blocks) { Kind::Values } else { Kind::Events }
}

pub(super) struct State {
    /// One for each stream. They live here, and not with the producer, so that the timer can seal them.
    pub open: [RawChunk; 5],
    pub sealed: VecDeque<(RawChunk, SegmentId)>,
    /// Counts a chunk until it is on the disk.
    pub unwritten_bytes: usize,
    pub spare: Vec<Vec<u8>>,
    pub closing: bool,
    /// The rank's last record has been appended.
    pub has_end: bool,
    pub retention: Retention,
    /// Both are as of the latest chunk on the disk.
    pub lasting_bytes: u64,
    pub earlier_failure_bytes: u64,
}

impl State {
    pub fn count_lasting(&mut self) {
        self.lasting_bytes = self.retention.lasting_bytes();
        self.earlier_failure_bytes = self.retention.earlier_failure_bytes();
    }

    pub fn chunk_is_written(&mut self, mut chunk: RawChunk) {
        self.unwritten_bytes -= chunk.bytes.len();
        if chunk.bytes.capacity() >= CHUNK_BYTES / 4 && self.spare.len() < SPARE_BUFFERS {
            chunk.bytes.clear();
            self.spare.push(chunk.bytes);
        }
    }

    pub fn enqueue(&mut self, chunk: RawChunk) {
        self.unwritten_bytes += chunk.bytes.len();
        let segment = self.retention.assign(kind_of(chunk.stream));
        self.sealed.push_back((chunk, segment));
    }

    /// Seals a stream's chunk, and before it those that its records may name.
    pub fn seal_through(&mut self, last: Stream) {
        for stream in Stream::ALL.into_iter().filter(|&stream| stream <= last) {
            let open = &mut self.open[stream as usize];
            if open.count > 0 {
                let bulky = matches!(stream, Stream::Events | Stream::Blocks);
                let bytes = if bulky { self.spare.pop().unwrap_or_default() } else { Vec::new() };
                let next = RawChunk { stream, first: open.end(), count: 0, bytes };
                let chunk = std::mem::replace(open, next);
                self.enqueue(chunk);
            }
        }
    }
}

pub(super) struct Shared {
    pub state: Mutex<State>,
    pub work: Condvar,
    pub progress: Condvar,
    pub failure: OnceLock<String>,
    pub is_asked_to_keep: AtomicBool,
}

impl Shared {
    /// Seals the streams up to `last`, and waits until no more than `allowed` bytes are left to write.
    pub fn drain<'a>(&self, mut state: MutexGuard<'a, State>, last: Stream, allowed: usize) -> MutexGuard<'a, State> {
        state.seal_through(last);
        self.work.notify_one();
        // Waits are counted, and not timed, so that a suspended job does not take its disk for dead.
        let mut idle_seconds = 0;
        while state.unwritten_bytes > allowed && self.failure.get().is_none() {
            let wait;
            (state, wait) =
                self.progress.wait_timeout(state, Duration::from_secs(1)).unwrap_or_else(PoisonError::into_inner);
            idle_seconds = if wait.timed_out() { idle_seconds + 1 } else { 0 };
            if idle_seconds == DISK_PATIENCE_SECONDS {
                self.failure.get_or_init(|| format!("the disk took no data for {idle_seconds} s"));
            }
        }
        state
    }
}
