//! The recording thread's end of the queue.

use super::disk::Disk;
use super::files::{CHUNK_BYTES, RawChunk};
use super::queue::{QUEUE_BYTES, Shared, State, kind_of};
use super::retention::{Kind, Retention};
use super::{Priority, RankFolder, Share};
use crate::format::status::StatusFile;
use crate::format::{Census, End, Record, Stream, Summary};
use crate::lock::Mutex;
use rmp_serde::encode;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, OnceLock};
use std::{io, thread};

/// How full a rank's share of the trace is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub share: Share,
    /// The most that a new keyframe can have.
    pub keyframe_bytes: u64,
    /// The most that one can have and take nothing from the failures of earlier attempts.
    pub spare_bytes: u64,
    /// What is never deleted has left too little for the latest ops.
    pub is_overfull: bool,
}

/// Appends records to one rank. Appending never fails: after a [`Writer::failure`], records are dropped.
pub struct Writer {
    shared: Arc<Shared>,
    counts: [u64; 5],
    has_fed_a_segment: bool,
}

impl Writer {
    /// For a trace of the default size.
    pub fn create(folder: &RankFolder) -> io::Result<Writer> {
        Writer::within(folder, Share::default())
    }

    pub fn within(folder: &RankFolder, share: Share) -> io::Result<Writer> {
        let (disk, status) = (Disk::new(folder, share.ranks == 1)?, StatusFile::create(&folder.path)?);
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                open: Stream::ALL.map(|stream| RawChunk::empty(stream, 0)),
                sealed: VecDeque::new(),
                unwritten_bytes: 0,
                spare: Vec::new(),
                closing: false,
                has_end: false,
                retention: Retention::new(folder.path.clone(), share),
                lasting_bytes: 0,
                earlier_failure_bytes: 0,
            }),
            work: Condvar::new(),
            progress: Condvar::new(),
            failure: OnceLock::new(),
            is_asked_to_keep: AtomicBool::new(false),
        });
        disk.survey(&shared);
        shared.state.lock().count_lasting();
        let theirs = Arc::clone(&shared);
        thread::Builder::new().name("gradtape-writer".into()).spawn(move || disk.serve(&theirs, status))?;
        Ok(Writer { shared, counts: [0; 5], has_fed_a_segment: false })
    }

    /// The id that the stream's next record will get.
    pub fn next_id(&self, stream: Stream) -> u64 {
        self.counts[stream as usize]
    }

    pub fn append<R: Record>(&mut self, record: &R) -> u64 {
        let blanked = crate::secrets::blanked(record);
        self.append_to(R::STREAM, |into| blanked.as_deref().unwrap_or(record).encode(into))
    }

    pub fn append_block(&mut self, bytes: &[u8]) -> u64 {
        self.append_to(Stream::Blocks, |into| encode::write(into, serde_bytes::Bytes::new(bytes)))
    }

    fn append_to(&mut self, stream: Stream, encode: impl FnOnce(&mut Vec<u8>) -> Result<(), encode::Error>) -> u64 {
        let id = self.next_id(stream);
        self.counts[stream as usize] += 1;
        if self.failure().is_none() {
            let mut state = self.shared.state.lock();
            if kind_of(stream) == Kind::Values && state.retention.values_are_full() {
                state = self.shared.drain(state, Stream::Keyframes, QUEUE_BYTES);
                let first_block = state.open[Stream::Blocks as usize].end();
                state.retention.begin_values(first_block);
            }
            let State { open, retention, .. } = &mut *state;
            let open = &mut open[stream as usize];
            let start = open.bytes.len();
            open.count += 1;
            if let Err(error) = encode(&mut open.bytes) {
                self.shared.failure.get_or_init(|| format!("cannot encode a record: {error}"));
            }
            if kind_of(stream) == Kind::Values {
                retention.add_values((open.bytes.len() - start) as u64);
                self.has_fed_a_segment = retention.fed_bytes() >= retention.share.segment_bytes();
            }
            if open.bytes.len() >= CHUNK_BYTES || state.unwritten_bytes > QUEUE_BYTES {
                drop(self.shared.drain(state, stream, QUEUE_BYTES));
            }
        }
        id
    }

    /// Why nothing more is being written.
    pub fn failure(&self) -> Option<&str> {
        self.shared.failure.get().map(String::as_str)
    }

    /// Returns once all records so far would outlive a kill.
    pub fn flush(&self) {
        drop(self.shared.drain(self.shared.state.lock(), Stream::Summary, 0));
    }

    /// Marks the rank as closed. Returns why that, or something before it, could not be written.
    pub fn close(mut self, gave_up: Option<String>) -> Result<(), String> {
        self.append(&Summary::End(End::new(gave_up, |stream| self.next_id(stream))));
        self.shared.state.lock().has_end = true;
        self.flush();
        self.failure().map_or(Ok(()), |failure| Err(failure.to_owned()))
    }
}

/// What stays when the trace is full.
impl Writer {
    /// Later events go to a new segment, which begins with `census`.
    pub(crate) fn begin_segment(&mut self, census: Option<&Census>) {
        let (first, mut state) = (self.next_id(Stream::Events), self.shared.state.lock());
        self.has_fed_a_segment = false;
        if self.shared.failure.get().is_none() {
            state = self.shared.drain(state, Stream::Summary, QUEUE_BYTES);
            state.retention.begin_events(first);
            if let Some(bytes) = census.and_then(|census| rmp_serde::to_vec_named(census).ok()) {
                state.enqueue(RawChunk { stream: Stream::Censuses, first, count: 1, bytes });
            }
        }
    }

    /// Whether the values that go with the latest segment of events have become as large as a segment themselves.
    pub(crate) fn has_fed_a_segment(&self) -> bool {
        self.has_fed_a_segment
    }

    /// Whether a new value can be made of a block that was appended earlier.
    pub(crate) fn reuse_block(&self, block: u64, bytes: u64) -> bool {
        self.shared.state.lock().retention.reuse_block(block, bytes)
    }

    pub(crate) fn begin_keyframe(&self, first_event: u64, priority: Priority) {
        self.shared.state.lock().retention.begin_keyframe(first_event, priority);
    }

    pub(crate) fn end_keyframe(&self) {
        self.shared.state.lock().retention.end_keyframe(self.next_id(Stream::Events));
    }

    /// Holds on to these events, as far back as there is room, and to the keyframe of the last.
    pub(crate) fn hold(&self, events: Range<u64>, priority: Priority) {
        let state = &mut *self.shared.state.lock();
        state.retention.hold_keyframe(events.end.saturating_sub(1), priority);
        state.retention.hold_events(events, priority);
        if priority == Priority::FirstFailure {
            state.count_lasting();
        }
    }

    /// The run has turned out to fail by something that was only kept in case it would.
    pub(crate) fn hold_all_wanted(&self) {
        self.shared.state.lock().retention.hold_all_wanted();
    }

    /// The earlier attempts whose failures have lost their values since this was last asked.
    pub(crate) fn take_unreplayable(&self) -> Vec<u32> {
        std::mem::take(&mut self.shared.state.lock().retention.unreplayable)
    }

    pub(crate) fn space(&self) -> Space {
        let State { retention, lasting_bytes, earlier_failure_bytes, .. } = &*self.shared.state.lock();
        let share = retention.share;
        let is_overfull = retention.is_overfull() && *lasting_bytes > share.bytes() - share.recent_bytes();
        let keyframe_bytes = share.keyframe_bytes().saturating_sub(*lasting_bytes);
        Space { share, keyframe_bytes, spare_bytes: keyframe_bytes.saturating_sub(*earlier_failure_bytes), is_overfull }
    }

    /// Whether the trace's `keep` file has been touched since this was last asked.
    pub(crate) fn take_request(&self) -> bool {
        self.shared.is_asked_to_keep.swap(false, Ordering::Relaxed)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        // The extra byte stands for the work on the last segment.
        (state.closing, state.unwritten_bytes) = (true, state.unwritten_bytes + 1);
        drop(self.shared.drain(state, Stream::Summary, 0));
    }
}
