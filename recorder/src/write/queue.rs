//! The bounded queue between the thread that records and the thread that writes.

use super::earlier::{Earlier, entries};
use super::files::{Encoder, Files, RECORD_LEVEL, RawChunk};
use super::folder::RANK_PREFIX;
use super::merge::merged;
use super::retention::{Kind, Retention, SegmentId};
use super::{RankFolder, Share, Worth};
use crate::format::{Census, End, Record, Stream, Summary};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io, thread};

pub(super) const CHUNK_BYTES: usize = 4 << 20;
const QUEUE_BYTES: usize = 24 << 20;
/// The longest that a record waits in memory, and so about the most that a kill can lose.
const FLUSH_PERIOD: Duration = Duration::from_millis(500);
/// A disk that takes nothing for this long ends the recording, so that it cannot hang the run.
const DISK_PATIENCE_SECONDS: u32 = 60;
/// Merging reads a segment whole. A larger one is of a run that is fast enough to fill its chunks.
const MOST_MERGED_BYTES: u64 = 32 << 20;
const SPARE_BUFFERS: usize = 2;
/// Touching this file in a trace's folder asks every rank to keep a step.
const REQUEST_FILE: &str = "keep";

/// How full a rank's share of the trace is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub share: Share,
    /// The most that a new keyframe can have.
    pub keyframe_bytes: u64,
    /// What is never deleted has left too little for the latest ops.
    pub is_overfull: bool,
}

fn kind_of(stream: Stream) -> Kind {
    if matches!(stream, Stream::Keyframes | Stream::Blocks) { Kind::Values } else { Kind::Events }
}

struct State {
    /// One for each stream. They live here, and not with the producer, so that the timer can seal them.
    open: [RawChunk; 5],
    sealed: VecDeque<(RawChunk, SegmentId)>,
    /// Counts a chunk until it is on the disk.
    unwritten_bytes: usize,
    spare: Vec<Vec<u8>>,
    closing: bool,
    retention: Retention,
    /// As of the latest chunk on the disk.
    lasting_bytes: u64,
}

impl State {
    fn enqueue(&mut self, chunk: RawChunk) {
        self.unwritten_bytes += chunk.bytes.len();
        let segment = self.retention.assign(kind_of(chunk.stream));
        self.sealed.push_back((chunk, segment));
    }

    /// Seals a stream's chunk, and before it those that its records may name.
    fn seal_through(&mut self, last: Stream) {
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

struct Shared {
    state: Mutex<State>,
    work: Condvar,
    progress: Condvar,
    failure: OnceLock<String>,
    is_asked_to_keep: AtomicBool,
}

/// What only the writing thread has.
struct Disk {
    folder: RankFolder,
    encoder: Encoder,
    files: Files,
    /// Nobody has said how many ranks there are, so their folders are counted.
    counts_ranks: bool,
    latest_request: Option<SystemTime>,
    /// The segment of events that was last written to.
    latest_events: Option<SegmentId>,
}

impl Disk {
    fn request(folder: &RankFolder) -> Option<SystemTime> {
        fs::metadata(folder.trace().join(REQUEST_FILE)).and_then(|file| file.modified()).ok()
    }

    /// Finds what others have done in the trace's folder.
    fn look_around(&mut self, shared: &Shared) {
        let request = Disk::request(&self.folder);
        if std::mem::replace(&mut self.latest_request, request) != request && request.is_some() {
            shared.is_asked_to_keep.store(true, Ordering::Relaxed);
        }
        if let Some(attempt) = self.folder.path.parent().filter(|_| self.counts_ranks) {
            let ranks = entries(attempt, fs::FileType::is_dir)
                .filter(|it| it.file_name().to_string_lossy().starts_with(RANK_PREFIX))
                .count() as u64;
            shared.state.lock().retention.share.ranks = ranks.max(1);
        }
    }

    /// Only ever a rank's newest file of events is replaced, so that is the one that readers keep open.
    fn finish_events(&mut self, shared: &Shared) -> io::Result<()> {
        self.files.close_events();
        let found = self.latest_events.take().and_then(|id| Some((id, shared.state.lock().retention.file(id)?)));
        let Some((segment, (path, bytes))) = found.filter(|(_, (_, bytes))| *bytes <= MOST_MERGED_BYTES) else {
            return Ok(());
        };
        // A later attempt may have deleted it.
        let Some(smaller) = merged(&fs::read(&path).unwrap_or_default(), &mut self.encoder)? else { return Ok(()) };
        let chores = shared.state.lock().retention.begin_replacing(segment, smaller.len() as u64);
        let tombstone_bytes = self.files.do_chores(chores)?;
        let temporary = path.with_extension("merging");
        let replaced = fs::write(&temporary, &smaller).and_then(|()| fs::rename(&temporary, &path));
        // The segment is still good as it is. Windows may refuse to replace a file that is open.
        let freed =
            replaced.map_or_else(|_| fs::remove_file(&temporary).map_or(0, |()| smaller.len() as u64), |()| bytes);
        let retention = &mut shared.state.lock().retention;
        retention.add_lasting(tombstone_bytes);
        retention.end_replacing(segment, freed);
        Ok(())
    }

    /// Makes room first, so that the trace is within its size at every moment.
    fn write(&mut self, chunk: &RawChunk, segment: SegmentId, shared: &Shared) -> io::Result<()> {
        if kind_of(chunk.stream) == Kind::Events && self.latest_events != Some(segment) {
            self.finish_events(shared)?;
            self.latest_events = Some(segment);
        }
        let (header, payload) = self.encoder.encode(chunk)?;
        let (parts, bytes) = ([&header[..], payload], (header.len() + payload.len()) as u64);
        // Everything else leans on these two, so they have a second copy among the events.
        let lasts = matches!(chunk.stream, Stream::Names | Stream::Summary);
        let (path, chores) = {
            let retention = &mut shared.state.lock().retention;
            retention.add_lasting(if lasts { bytes } else { 0 });
            (retention.add_chunk(segment, bytes), retention.make_room())
        };
        let tombstone_bytes = self.files.do_chores(chores)?;
        if lasts {
            self.files.append_to_summary(parts)?;
        }
        self.files.append_to_segment(kind_of(chunk.stream), &path, parts)?;
        let state = &mut *shared.state.lock();
        state.retention.add_lasting(tombstone_bytes);
        state.retention.chunk_is_written(segment);
        state.lasting_bytes = state.retention.lasting_bytes();
        Ok(())
    }
}

impl Shared {
    fn write_until_closed(&self, disk: &mut Disk) -> io::Result<()> {
        let earlier = Earlier::than(&disk.folder);
        let mut state = self.state.lock();
        state.retention.inherit(earlier);
        let mut next_flush = Instant::now() + FLUSH_PERIOD;
        loop {
            if Instant::now() >= next_flush {
                next_flush = Instant::now() + FLUSH_PERIOD;
                MutexGuard::unlocked(&mut state, || disk.look_around(self));
                state.seal_through(Stream::Summary);
            }
            if let Some((mut chunk, segment)) = state.sealed.pop_front() {
                MutexGuard::unlocked(&mut state, || disk.write(&chunk, segment, self))?;
                state.unwritten_bytes -= chunk.bytes.len();
                if chunk.bytes.capacity() >= CHUNK_BYTES / 4 && state.spare.len() < SPARE_BUFFERS {
                    chunk.bytes.clear();
                    state.spare.push(chunk.bytes);
                }
                self.progress.notify_all();
            } else if state.closing {
                MutexGuard::unlocked(&mut state, || disk.finish_events(self))?;
                state.unwritten_bytes = 0;
                self.progress.notify_all();
                return Ok(());
            } else {
                self.work.wait_until(&mut state, next_flush);
            }
        }
    }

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
        let mut disk = Disk {
            folder: folder.clone(),
            encoder: Encoder::new(folder.attempt, folder.rank, RECORD_LEVEL)?,
            files: Files::new(folder),
            counts_ranks: share.ranks <= 1,
            latest_request: Disk::request(folder),
            latest_events: None,
        };
        let share = Share { ranks: share.ranks.max(1), ..share };
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                open: Stream::ALL.map(|stream| RawChunk { stream, first: 0, count: 0, bytes: Vec::new() }),
                sealed: VecDeque::new(),
                unwritten_bytes: 0,
                spare: Vec::new(),
                closing: false,
                retention: Retention::new(folder.path.clone(), share),
                lasting_bytes: 0,
            }),
            work: Condvar::new(),
            progress: Condvar::new(),
            failure: OnceLock::new(),
            is_asked_to_keep: AtomicBool::new(false),
        });
        let (theirs, path) = (Arc::clone(&shared), folder.path.clone());
        thread::Builder::new().name("gradtape-writer".into()).spawn(move || {
            if let Err(error) = theirs.write_until_closed(&mut disk) {
                let _state = theirs.state.lock();
                theirs.failure.get_or_init(|| format!("cannot write to {}: {error}", path.display()));
                theirs.progress.notify_all();
            }
        })?;
        Ok(Writer { shared, counts: [0; 5], has_fed_a_segment: false })
    }

    /// The id that the stream's next record will get.
    pub fn next_id(&self, stream: Stream) -> u64 {
        self.counts[stream as usize]
    }

    pub fn append<R: Record>(&mut self, record: &R) -> u64 {
        self.append_to(R::STREAM, record)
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

    pub(crate) fn begin_keyframe(&self, first_event: u64, worth: Worth) {
        self.shared.state.lock().retention.begin_keyframe(first_event, worth);
    }

    pub(crate) fn end_keyframe(&self) {
        self.shared.state.lock().retention.end_keyframe(self.next_id(Stream::Events));
    }

    /// Holds on to these events, as far back as there is room, and to the keyframe of the last.
    pub(crate) fn hold(&self, events: Range<u64>, worth: Worth) {
        let state = &mut *self.shared.state.lock();
        state.retention.hold_keyframe(events.end.saturating_sub(1), worth);
        state.retention.hold_events(events, worth);
        if worth == Worth::FirstFailure {
            state.lasting_bytes = state.retention.lasting_bytes();
        }
    }

    pub(crate) fn space(&self) -> Space {
        let State { retention, lasting_bytes, .. } = &*self.shared.state.lock();
        let share = retention.share;
        let is_overfull = retention.is_overfull() && *lasting_bytes > share.bytes() - share.recent_bytes();
        Space { share, keyframe_bytes: share.keyframe_bytes().saturating_sub(*lasting_bytes), is_overfull }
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
