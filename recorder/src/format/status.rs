//! A file in a rank's folder that tells how its writer is doing, even when the disk takes no more data.
//!
//! It is `open`, and locked while the writer lives. A writer that closes its rank deletes it. One that fails renames it
//! to `stopped`, which needs no room.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const OPEN: &str = "open";
const STOPPED: &str = "stopped";
const LONGEST_REASON: u64 = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Running,
    /// Its process died, or its disk failed.
    Broken,
    Closed,
}

impl Status {
    pub fn of(rank: &Path) -> Status {
        match File::open(rank.join(OPEN)).map(|file| file.try_lock_shared()) {
            Ok(Err(TryLockError::WouldBlock)) => Status::Running,
            Err(_) if !rank.join(STOPPED).exists() => Status::Closed,
            _ => Status::Broken,
        }
    }
}

/// Why a rank's writer failed, if it did.
pub(crate) fn why_stopped(rank: &Path) -> Option<String> {
    let (path, mut reason) = (rank.join(STOPPED), String::new());
    path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    let _ = File::open(path).and_then(|file| file.take(LONGEST_REASON).read_to_string(&mut reason));
    Some(if reason.is_empty() { "the disk took no more data".to_owned() } else { reason })
}

pub(crate) struct StatusFile {
    path: PathBuf,
    file: File,
}

impl StatusFile {
    pub fn create(rank: &Path) -> io::Result<StatusFile> {
        let path = rank.join(OPEN);
        let file = File::create(&path)?;
        // Some shared disks have no locks.
        let _ = file.try_lock();
        Ok(StatusFile { path, file })
    }

    pub fn close(self) {
        drop(self.file);
        let _ = fs::remove_file(self.path);
    }

    /// Nobody is left to tell if this fails too.
    pub fn stop(mut self, reason: &str) {
        let _ = self.file.write_all(reason.as_bytes());
        drop(self.file);
        let _ = fs::rename(&self.path, self.path.with_file_name(STOPPED));
    }
}
