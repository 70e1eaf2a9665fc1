//! Adding a last word to the summary of a rank whose writer is dead.

use super::RankFolder;
use super::files::{Encoder, RECORD_LEVEL, RawChunk};
use crate::format::folders::{POSTSCRIPT, rank_path};
use crate::format::{Encoded, Exit, Stream, Summary};
use crate::read::{Rank, Trace};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// It goes in a file of its own, since the others may end in half a chunk. A rank can have only one.
pub fn add_postscript(trace: &Path, rank: &Rank, record: &Summary) -> io::Result<()> {
    let mut chunk = RawChunk { count: 1, ..RawChunk::empty(Stream::Summary, rank.summary_end()) };
    crate::secrets::blanked(record).as_deref().unwrap_or(record).encode(&mut chunk.bytes).map_err(io::Error::other)?;
    let mut encoder = Encoder::new(rank.attempt, rank.number, RECORD_LEVEL)?.of_run(rank.run);
    let (header, payload) = encoder.encode(&chunk)?;
    let path = rank_path(trace, rank.attempt, rank.number).join(POSTSCRIPT);
    File::create_new(path)?.write_all(&[&header[..], payload].concat())
}

type AtExit = Box<dyn FnOnce(i32) + Send>;

/// Has a rank's trace say so if this process exits with another status than 0, and then runs `after`. It takes the place
/// of an earlier call's rank. Returns false, and does neither, on a system that does not tell a process its own status.
pub fn watch_exit_status(folder: RankFolder, after: impl FnOnce() + Send + 'static) -> bool {
    let process = std::process::id();
    at_exit(Box::new(move |status| {
        if process != std::process::id() {
            return;
        }
        let ranks = (status & 0xff != 0).then(|| Trace::open(folder.trace()).ok()).flatten();
        let ranks = ranks.map(|trace| trace.ranks(folder.attempt)).unwrap_or_default();
        if let Some(rank) = ranks.iter().find(|rank| rank.number == folder.rank && rank.exit().is_none()) {
            let exit = Exit { before: rank.end_event(), code: Some((status & 0xff).into()), ..Exit::default() };
            // Nobody is left to tell if this fails.
            let _ = add_postscript(folder.trace(), rank, &Summary::Exit(exit));
        }
        after();
    }))
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn at_exit(action: AtExit) -> bool {
    use crate::lock::Mutex;
    use std::ffi::{c_int, c_void};
    static ACTION: Mutex<Option<AtExit>> = Mutex::new(None);
    // SAFETY: this is glibc's signature. It only keeps the handler, and hands it the argument unread.
    unsafe extern "C" {
        safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn run(status: c_int, _: *mut c_void) {
        // This thread's own thread-locals are gone by now.
        if let Some(action) = ACTION.lock().take() {
            let _ = std::thread::Builder::new().spawn(move || action(status)).map(std::thread::JoinHandle::join);
        }
    }
    ACTION.lock().replace(action).is_some() || on_exit(run, std::ptr::null_mut()) == 0
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn at_exit(_: AtExit) -> bool {
    false
}
