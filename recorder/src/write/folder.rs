//! Claiming a place in a trace. Creating a directory is the only lock, so it also works on a shared disk.

use super::Launch;
use std::path::{Path, PathBuf};
use std::{fs, io};

const ATTEMPT_PREFIX: &str = "attempt-";
const LAUNCH_PREFIX: &str = "launch-";
pub(super) const RANK_PREFIX: &str = "rank-";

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
#[derive(Clone, Debug)]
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
    attempt_path(trace, attempt).join(format!("{RANK_PREFIX}{rank}"))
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

fn is_empty(attempt: &Path) -> bool {
    fs::read_dir(attempt).is_ok_and(|mut entries| entries.next().is_none())
}

/// Each process of a launch leaves this in its attempt, before anything else.
fn marker(attempt: &Path, launch: &Launch) -> Option<PathBuf> {
    launch.id.map(|id| attempt.join(format!("{LAUNCH_PREFIX}{id:016x}")))
}

/// Whether an attempt holds nothing from another launch, and lacks this rank.
fn has_room(trace: &Path, attempt: u32, launch: &Launch) -> bool {
    let path = attempt_path(trace, attempt);
    let names = Vec::from_iter(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.file_name()));
    let has = |prefix| names.iter().any(|name| name.to_string_lossy().starts_with(prefix));
    let is_ours = match marker(&path, launch) {
        Some(marker) => !(has(LAUNCH_PREFIX) || has(RANK_PREFIX)) || marker.exists(),
        None => !has(LAUNCH_PREFIX),
    };
    is_ours && !rank_path(trace, attempt, launch.rank).exists()
}

/// Gives the number and the folder of an attempt for the processes of a launch to join.
///
/// It is a new one, unless another node of this launch has begun it. If none joins, the trace shows that nothing ran.
pub fn begin_attempt(trace: &Path, launch: &Launch) -> Result<(u32, PathBuf), FolderError> {
    let is_shared =
        |attempt| is_empty(&attempt_path(trace, attempt)) || (launch.id.is_some() && has_room(trace, attempt, launch));
    let attempt = newest_attempt(trace)?.map_or(0, |newest| newest.saturating_add((!is_shared(newest)).into()));
    let path = attempt_path(trace, attempt);
    fs::create_dir_all(&path).map_err(failed(trace))?;
    Ok((attempt, path))
}

impl RankFolder {
    /// Joins the newest attempt if that is of this launch and lacks this rank, and otherwise begins the next.
    pub fn claim(trace: &Path, launch: &Launch) -> Result<RankFolder, FolderError> {
        // The program may change its directory later.
        let trace = &std::path::absolute(trace).map_err(failed(trace))?;
        for attempt in (newest_attempt(trace)?.unwrap_or(0)..u32::MAX).filter(|&it| has_room(trace, it, launch)) {
            let (folder, path) = (attempt_path(trace, attempt), rank_path(trace, attempt, launch.rank));
            fs::create_dir_all(&folder).map_err(failed(trace))?;
            marker(&folder, launch).map(fs::File::create).transpose().map_err(failed(trace))?;
            match fs::create_dir(&path) {
                Ok(()) => return Ok(RankFolder { path, attempt, rank: launch.rank }),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(failed(trace)(error)),
            }
        }
        Err(FolderError::Foreign(trace.to_owned()))
    }
}
