//! Claiming a place in a trace. Creating a directory is the only lock, so it also works on a shared disk.

use std::path::{Path, PathBuf};
use std::{fs, io};

const ATTEMPT_PREFIX: &str = "attempt-";

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error("{} is a file, and gradtape never overwrites one; choose another path for the trace", .0.display())]
    IsFile(PathBuf),
    #[error("{} is a folder that holds something other than a trace; choose another path", .0.display())]
    Foreign(PathBuf),
    #[error("cannot write a trace at {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

/// The directory of one rank of one attempt, which no other process writes to.
#[derive(Debug)]
pub struct RankFolder {
    pub path: PathBuf,
    pub attempt: u32,
    pub rank: u32,
}

pub(crate) fn attempt_number(folder_name: &std::ffi::OsStr) -> Option<u32> {
    folder_name.to_str()?.strip_prefix(ATTEMPT_PREFIX)?.parse().ok()
}

fn attempt_path(trace: &Path, attempt: u32) -> PathBuf {
    trace.join(format!("{ATTEMPT_PREFIX}{attempt}"))
}

pub(super) fn rank_path(trace: &Path, attempt: u32, rank: u32) -> PathBuf {
    attempt_path(trace, attempt).join(format!("rank-{rank}"))
}

fn failed(path: &Path) -> impl Fn(io::Error) -> FolderError {
    |cause| FolderError::Io { path: path.to_owned(), cause }
}

/// Creates the trace's folder if need be.
fn newest_attempt(trace: &Path) -> Result<Option<u32>, FolderError> {
    if trace.is_file() {
        return Err(FolderError::IsFile(trace.to_owned()));
    }
    fs::create_dir_all(trace).map_err(failed(trace))?;
    let names: Vec<_> = fs::read_dir(trace).map_err(failed(trace))?.flatten().map(|entry| entry.file_name()).collect();
    let newest = names.iter().filter_map(|name| attempt_number(name)).max();
    if newest.is_none() && names.iter().any(|name| !name.to_string_lossy().starts_with('.')) {
        return Err(FolderError::Foreign(trace.to_owned()));
    }
    Ok(newest)
}

/// Creates the first of the numbered directories, from `first` on, that does not exist yet.
fn create_first_free(trace: &Path, first: u32, path_of: impl Fn(u32) -> PathBuf) -> Result<u32, FolderError> {
    for attempt in first..u32::MAX {
        let path = path_of(attempt);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed(trace))?;
        match fs::create_dir(path) {
            Ok(()) => return Ok(attempt),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(failed(trace)(error)),
        }
    }
    Err(FolderError::Foreign(trace.to_owned()))
}

/// Adds an empty attempt for the processes of a launch to join, and returns its number and its folder.
///
/// If none joins, the trace shows that nothing ran.
pub fn begin_attempt(trace: &Path) -> Result<(u32, PathBuf), FolderError> {
    let first = newest_attempt(trace)?.map_or(0, |newest| newest.saturating_add(1));
    create_first_free(trace, first, |attempt| attempt_path(trace, attempt))
        .map(|attempt| (attempt, attempt_path(trace, attempt)))
}

impl RankFolder {
    /// Joins the newest attempt if that lacks this rank, and otherwise begins the next.
    pub fn claim(trace: &Path, rank: u32) -> Result<RankFolder, FolderError> {
        // The program may change its directory later.
        let trace = &std::path::absolute(trace).map_err(failed(trace))?;
        let path_of = |attempt| rank_path(trace, attempt, rank);
        let attempt = create_first_free(trace, newest_attempt(trace)?.unwrap_or(0), path_of)?;
        Ok(RankFolder { path: path_of(attempt), attempt, rank })
    }
}
