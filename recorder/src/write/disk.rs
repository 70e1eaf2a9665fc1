//! The thread that writes: it takes chunks from the queue, makes room for them, and watches the disk.

use super::RankFolder;
use super::earlier::{Earlier, entries};
use super::files::{Encoder, Files, RECORD_LEVEL, RawChunk, sync};
use super::merge::merged;
use super::queue::{Shared, kind_of};
use super::retention::{Kind, SegmentId};
use crate::format::Stream;
use crate::format::folders::rank_number;
use crate::format::status::StatusFile;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

/// The longest that a record waits in memory, and so about the most that a kill can lose.
const FLUSH_PERIOD: Duration = Duration::from_millis(500);
/// Merging reads a segment whole. A larger one is of a run that is fast enough to fill its chunks.
const MOST_MERGED_BYTES: u64 = 32 << 20;
/// Touching this file in a trace's folder asks every rank to keep a step.
const REQUEST_FILE: &str = "keep";

/// Past `ulimit -f`, a write then fails, and does not kill the process.
fn block_file_size_signal() {
    #[cfg(unix)]
    // SAFETY: zeros are an empty set, which outlives both calls.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

/// What only the writing thread has.
pub(super) struct Disk {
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
    pub fn new(folder: &RankFolder, counts_ranks: bool) -> io::Result<Disk> {
        Ok(Disk {
            folder: folder.clone(),
            encoder: Encoder::new(folder.attempt, folder.rank, RECORD_LEVEL)?,
            files: Files::new(folder),
            counts_ranks,
            latest_request: Disk::request(folder),
            latest_events: None,
        })
    }

    /// Call before anything is recorded, since what may be kept depends on it.
    pub fn survey(&self, shared: &Shared) {
        let earlier = Earlier::than(&self.folder);
        shared.state.lock().retention.inherit(earlier);
        self.measure_room(shared);
    }

    fn measure_room(&self, shared: &Shared) {
        // A bucket that is mounted as a disk may claim to have no size at all.
        if let Some(disk) = fs4::statvfs(&self.folder.path).ok().filter(|disk| disk.total_space() > 0) {
            shared.state.lock().retention.disk_has_free(disk.available_space());
        }
    }

    fn request(folder: &RankFolder) -> Option<SystemTime> {
        fs::metadata(folder.trace().join(REQUEST_FILE)).and_then(|file| file.modified()).ok()
    }

    /// Finds what others have done to the trace's folder and to its disk.
    fn look_around(&mut self, shared: &Shared) -> io::Result<()> {
        let request = Disk::request(&self.folder);
        if std::mem::replace(&mut self.latest_request, request) != request && request.is_some() {
            shared.is_asked_to_keep.store(true, Ordering::Relaxed);
        }
        if let Some(attempt) = self.folder.path.parent().filter(|_| self.counts_ranks) {
            let ranks = entries(attempt, fs::FileType::is_dir)
                .filter(|it| rank_number(&it.file_name()).is_some())
                .count() as u64;
            shared.state.lock().retention.share.ranks = ranks.max(1);
        }
        // The program may be filling the disk, and running no op meanwhile.
        self.measure_room(shared);
        let chores = shared.state.lock().retention.make_room();
        let tombstone_bytes = self.files.do_chores(chores)?;
        shared.state.lock().retention.add_lasting(tombstone_bytes);
        Ok(())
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
        let replaced =
            fs::write(&temporary, &smaller).map(|()| sync(&temporary)).and_then(|()| fs::rename(&temporary, &path));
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
        state.count_lasting();
        Ok(())
    }

    /// Makes failures outlive a power cut, or the loss of the machine.
    fn sync_failures(&self, shared: &Shared) {
        let paths = shared.state.lock().retention.take_unsynced();
        for path in &paths {
            sync(path);
            shared.progress.notify_all();
        }
        if !paths.is_empty() {
            self.files.sync_summary();
        }
    }

    fn write_until_closed(&mut self, shared: &Shared) -> io::Result<()> {
        let (mut state, mut next_flush) = (shared.state.lock(), Instant::now() + FLUSH_PERIOD);
        loop {
            if Instant::now() >= next_flush {
                next_flush = Instant::now() + FLUSH_PERIOD;
                drop(state);
                self.look_around(shared)?;
                state = shared.state.lock();
                state.seal_through(Stream::Summary);
            }
            if let Some((chunk, segment)) = state.sealed.pop_front() {
                let is_last = state.sealed.is_empty();
                drop(state);
                self.write(&chunk, segment, shared)?;
                if is_last && chunk.stream == Stream::Summary {
                    self.sync_failures(shared);
                }
                state = shared.state.lock();
                state.chunk_is_written(chunk);
                shared.progress.notify_all();
            } else if state.closing {
                drop(state);
                return self.finish_events(shared).map(|()| self.sync_failures(shared));
            } else {
                let patience = next_flush.saturating_duration_since(Instant::now());
                (state, _) = shared.work.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    /// The thread's whole life.
    pub fn serve(mut self, shared: &Shared, status: StatusFile) {
        block_file_size_signal();
        let written = self.write_until_closed(shared);
        let failure = written.err().map(|error| format!("cannot write to {}: {error}", self.folder.path.display()));
        // Before the program hears of it, since it may then exit.
        match failure.as_ref().or(shared.failure.get()) {
            Some(reason) => status.stop(reason),
            None if shared.state.lock().has_end => status.close(),
            None => {}
        }
        let mut state = shared.state.lock();
        failure.into_iter().for_each(|failure| _ = shared.failure.set(failure));
        state.unwritten_bytes = 0;
        shared.progress.notify_all();
    }
}
