//! The bounded queue between the thread that records and the thread that writes.

use super::RankFolder;
use super::files::{Files, RawChunk};
use crate::format::{End, Record, Stream, Summary};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

const CHUNK_BYTES: usize = 4 << 20;
const QUEUE_BYTES: usize = 24 << 20;
/// The longest that a record waits in memory, and so about the most that a kill can lose.
const FLUSH_PERIOD: Duration = Duration::from_millis(500);
/// A disk that takes nothing for this long ends the recording, so that it cannot hang the run.
const DISK_PATIENCE: Duration = Duration::from_secs(60);
const SPARE_BUFFERS: usize = 2;

struct State {
    /// One for each stream. They live here, and not with the producer, so that the timer can seal them.
    open: [RawChunk; 5],
    sealed: VecDeque<RawChunk>,
    /// Counts a chunk until it is on the disk.
    unwritten_bytes: usize,
    spare: Vec<Vec<u8>>,
    closing: bool,
}

impl State {
    fn seal(&mut self) {
        for open in self.open.iter_mut().filter(|open| open.count > 0) {
            let bulky = matches!(open.stream, Stream::Events | Stream::Blocks);
            let bytes = if bulky { self.spare.pop().unwrap_or_default() } else { Vec::new() };
            let next = RawChunk { stream: open.stream, first: open.first + u64::from(open.count), count: 0, bytes };
            self.unwritten_bytes += open.bytes.len();
            self.sealed.push_back(std::mem::replace(open, next));
        }
    }
}

struct Shared {
    state: Mutex<State>,
    work: Condvar,
    progress: Condvar,
    failure: OnceLock<String>,
}

impl Shared {
    fn write_until_closed(&self, mut files: Files) -> io::Result<()> {
        let mut state = self.state.lock();
        let mut next_flush = Instant::now() + FLUSH_PERIOD;
        loop {
            if Instant::now() >= next_flush {
                state.seal();
                next_flush = Instant::now() + FLUSH_PERIOD;
            }
            if let Some(mut chunk) = state.sealed.pop_front() {
                MutexGuard::unlocked(&mut state, || files.write(&chunk))?;
                state.unwritten_bytes -= chunk.bytes.len();
                if chunk.bytes.capacity() >= CHUNK_BYTES / 4 && state.spare.len() < SPARE_BUFFERS {
                    chunk.bytes.clear();
                    state.spare.push(chunk.bytes);
                }
                self.progress.notify_all();
            } else if state.closing {
                return Ok(());
            } else {
                self.work.wait_until(&mut state, next_flush);
            }
        }
    }

    /// Seals what is open, and waits until no more than `allowed` bytes are left to write.
    fn drain(&self, state: &mut MutexGuard<'_, State>, allowed: usize) {
        state.seal();
        self.work.notify_one();
        while state.unwritten_bytes > allowed && self.failure.get().is_none() {
            if self.progress.wait_for(state, DISK_PATIENCE).timed_out() {
                self.failure.get_or_init(|| format!("the disk took no data for {} s", DISK_PATIENCE.as_secs()));
            }
        }
    }
}

/// Appends records to one rank. Appending never fails: after a [`Writer::failure`], records are dropped.
pub struct Writer {
    shared: Arc<Shared>,
    counts: [u64; 5],
}

impl Writer {
    pub fn create(folder: &RankFolder) -> io::Result<Writer> {
        let files = Files::new(folder)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                open: Stream::ALL.map(|stream| RawChunk { stream, first: 0, count: 0, bytes: Vec::new() }),
                sealed: VecDeque::new(),
                unwritten_bytes: 0,
                spare: Vec::new(),
                closing: false,
            }),
            work: Condvar::new(),
            progress: Condvar::new(),
            failure: OnceLock::new(),
        });
        let (theirs, path) = (Arc::clone(&shared), folder.path.clone());
        thread::Builder::new().name("gradtape-writer".into()).spawn(move || {
            if let Err(error) = theirs.write_until_closed(files) {
                let _state = theirs.state.lock();
                theirs.failure.get_or_init(|| format!("cannot write to {}: {error}", path.display()));
                theirs.progress.notify_all();
            }
        })?;
        Ok(Writer { shared, counts: [0; 5] })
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
            let open = &mut state.open[stream as usize];
            open.count += 1;
            if let Err(error) = rmp_serde::encode::write_named(&mut open.bytes, record) {
                self.shared.failure.get_or_init(|| format!("cannot encode a record: {error}"));
            }
            if open.bytes.len() >= CHUNK_BYTES {
                self.shared.drain(&mut state, QUEUE_BYTES);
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
        self.shared.drain(&mut self.shared.state.lock(), 0);
    }

    /// Marks the rank as closed. Returns why that, or something before it, could not be written.
    pub fn close(mut self, gave_up: Option<String>) -> Result<(), String> {
        let others = Stream::ALL.into_iter().filter(|&stream| stream != Stream::Summary);
        let records = others.map(|stream| (stream.name().to_owned(), self.next_id(stream))).collect();
        self.append(&Summary::End(End { gave_up, records }));
        self.flush();
        self.failure().map_or(Ok(()), |failure| Err(failure.to_owned()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closing = true;
        self.shared.drain(&mut state, 0);
    }
}
