//! The bounded queue between the thread that records and the thread that writes.

use super::disk::Disk;
use super::files::RawChunk;
use super::retention::{Kind, Retention, SegmentId};
use super::status::StatusFile;
use super::{Priority, RankFolder, Share};
use crate::format::{Census, End, Record, Stream, Summary};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

pub(super) const CHUNK_BYTES: usize = 4 << 20;
const QUEUE_BYTES: usize = 24 << 20;
/// A disk that takes nothing for this long ends the recording, so that it cannot hang the run.
const DISK_PATIENCE_SECONDS: u32 = 60;
const SPARE_BUFFERS: usize = 2;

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

pub(super) fn kind_of(stream: Stream) -> Kind {
    if matches!(stream, Stream::Keyframes | Stream::Blocks) { Kind::Values } else { Kind::Events }
}

pub(super) struct State {
    /// One for each stream. They live here, and not with the producer, so that the timer can seal them.
    open: [RawChunk; 5],
    pub sealed: VecDeque<(RawChunk, SegmentId)>,
    /// Counts a chunk until it is on the disk.
    pub unwritten_bytes: usize,
    spare: Vec<Vec<u8>>,
    pub closing: bool,
    /// The rank's last record has been appended.
    pub has_end: bool,
    pub retention: Retention,
    /// Both are as of the latest chunk on the disk.
    lasting_bytes: u64,
    earlier_failure_bytes: u64,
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

    fn enqueue(&mut self, chunk: RawChunk) {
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
                let next = RawChunk { stream, first: open.first + u64::from(open.count), count: 0, bytes };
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
    fn drain(&self, state: &mut MutexGuard<'_, State>, last: Stream, allowed: usize) {
        state.seal_through(last);
        self.work.notify_one();
        // Waits are counted, and not timed, so that a suspended job does not take its disk for dead.
        let mut idle_seconds = 0;
        while state.unwritten_bytes > allowed && self.failure.get().is_none() {
            let is_idle = self.progress.wait_for(state, Duration::from_secs(1)).timed_out();
            idle_seconds = if is_idle { idle_seconds + 1 } else { 0 };
            if idle_seconds == DISK_PATIENCE_SECONDS {
                self.failure.get_or_init(|| format!("the disk took no data for {idle_seconds} s"));
            }
        }
    }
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
                open: Stream::ALL.map(|stream| RawChunk { stream, first: 0, count: 0, bytes: Vec::new() }),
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
        self.append_to(R::STREAM, crate::secrets::blanked(record).as_deref().unwrap_or(record))
    }

    pub fn append_block(&mut self, bytes: &[u8]) -> u64 {
        self.append_to(Stream::Blocks, serde_bytes::Bytes::new(bytes))
    }

    fn append_to(&mut self, stream: Stream, record: &(impl Serialize + ?Sized)) -> u64 {
        let id = self.next_id(stream);
        self.counts[stream as usize] += 1;
        if self.failure().is_none() {
            let mut state = self.shared.state.lock();
            if kind_of(stream) == Kind::Values && state.retention.values_are_full() {
                self.shared.drain(&mut state, Stream::Keyframes, QUEUE_BYTES);
                let blocks = &state.open[Stream::Blocks as usize];
                let first_block = blocks.first + u64::from(blocks.count);
                state.retention.begin_values(first_block);
            }
            let State { open, retention, .. } = &mut *state;
            let open = &mut open[stream as usize];
            let start = open.bytes.len();
            open.count += 1;
            if let Err(error) = rmp_serde::encode::write_named(&mut open.bytes, record) {
                self.shared.failure.get_or_init(|| format!("cannot encode a record: {error}"));
            }
            if kind_of(stream) == Kind::Values {
                retention.add_values((open.bytes.len() - start) as u64);
                self.has_fed_a_segment = retention.fed_bytes() >= retention.share.segment_bytes();
            }
            if open.bytes.len() >= CHUNK_BYTES || state.unwritten_bytes > QUEUE_BYTES {
                self.shared.drain(&mut state, stream, QUEUE_BYTES);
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
        self.shared.drain(&mut self.shared.state.lock(), Stream::Summary, 0);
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
            self.shared.drain(&mut state, Stream::Summary, QUEUE_BYTES);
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
        self.shared.drain(&mut state, Stream::Summary, 0);
    }
}
