//! Claiming a place in a trace. Creating or moving a directory is the only lock, so it also works on a shared disk.

use super::Launch;
use crate::format::folders::{attempt_number, attempt_path, rank_name, rank_path};
use std::path::{Path, PathBuf};
use std::{fs, io};

const LAUNCH_PREFIX: &str = "launch-";
/// Other jobs may begin this many while the ranks of one are starting.
const MOST_ATTEMPTS_SEARCHED: usize = 1024;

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

/// An attempt has this from its first moment, and only processes of that launch join it.
fn marker(launch: &Launch) -> Option<String> {
    launch.id.map(|id| format!("{LAUNCH_PREFIX}{id:016x}"))
}

/// The latest attempt that this launch began, if it lacks this rank.
fn attempt_with_room(trace: &Path, newest: u32, launch: &Launch) -> Option<u32> {
    let is_ours = |&attempt: &u32| match marker(launch) {
        Some(marker) => attempt_path(trace, attempt).join(marker).exists(),
        None => {
            let entries = fs::read_dir(attempt_path(trace, attempt)).into_iter().flatten().flatten();
            attempt == newest
                && entries.into_iter().all(|it| !it.file_name().to_string_lossy().starts_with(LAUNCH_PREFIX))
        }
    };
    let own = (0..=newest).rev().take(MOST_ATTEMPTS_SEARCHED).find(is_ours);
    own.filter(|&attempt| !rank_path(trace, attempt, launch.rank).exists())
}

/// The attempt that a process would go to now, and whether its launch has begun that.
fn attempt_for(trace: &Path, launch: &Launch) -> Result<(u32, bool), FolderError> {
    let Some(newest) = newest_attempt(trace)? else { return Ok((0, false)) };
    // In this order, so that one which a peer begins meanwhile is not passed over.
    let next = if is_empty(&attempt_path(trace, newest)) { Some(newest) } else { newest.checked_add(1) };
    let begun = attempt_with_room(trace, newest, launch).map(|attempt| (attempt, true));
    begun.or(next.map(|attempt| (attempt, false))).ok_or_else(|| FolderError::Foreign(trace.to_owned()))
}

/// Gives the number and the folder of an attempt for the processes of a launch to join.
///
/// It is a new one, unless another node of this launch has begun it. If none joins, the trace shows that nothing ran.
pub fn begin_attempt(trace: &Path, launch: &Launch) -> Result<(u32, PathBuf), FolderError> {
    // With no id of its own, a launch would take any attempt that has none for its own.
    let (attempt, _) = attempt_for(trace, &Launch { id: launch.id.or(Some(0)), ..launch.clone() })?;
    let path = attempt_path(trace, attempt);
    fs::create_dir_all(&path).map_err(failed(trace))?;
    Ok((attempt, path))
}

/// Makes the attempt, with its marker and this rank, in one move. Returns false if another process was first.
fn begin_with_rank(trace: &Path, attempt: u32, launch: &Launch) -> io::Result<bool> {
    let (staged, path) = (trace.join(format!(".{}", Launch::new_job())), attempt_path(trace, attempt));
    let rank = staged.join(rank_name(launch.rank));
    let moved = fs::create_dir_all(rank)
        .and_then(|()| marker(launch).map(|marker| fs::File::create(staged.join(marker))).transpose().map(drop))
        // Windows moves nothing onto a folder, even an empty one.
        .and_then(|()| {
            fs::rename(&staged, &path).or_else(|_| fs::remove_dir(&path).and_then(|()| fs::rename(&staged, &path)))
        });
    let _ = fs::remove_dir_all(&staged);
    match moved {
        Err(_) if path.exists() && !is_empty(&path) => Ok(false),
        moved => moved.map(|()| true),
    }
}

impl RankFolder {
    /// One that has been claimed.
    pub fn of(trace: &Path, attempt: u32, rank: u32) -> RankFolder {
        RankFolder { path: rank_path(trace, attempt, rank), attempt, rank }
    }

    /// Joins the latest attempt of this launch if that lacks this rank, and otherwise begins the next.
    pub fn claim(trace: &Path, launch: &Launch) -> Result<RankFolder, FolderError> {
        // The program may change its directory later.
        let trace = &std::path::absolute(trace).map_err(failed(trace))?;
        for _ in 0..MOST_ATTEMPTS_SEARCHED {
            let (attempt, is_begun) = attempt_for(trace, launch)?;
            let path = rank_path(trace, attempt, launch.rank);
            let claimed = match is_begun {
                true => {
                    fs::create_dir(&path).map(|()| true).or_else(|error| path.exists().then_some(false).ok_or(error))
                }
                false => begin_with_rank(trace, attempt, launch),
            };
            if claimed.map_err(failed(trace))? {
                return Ok(RankFolder { path, attempt, rank: launch.rank });
            }
        }
        Err(FolderError::Foreign(trace.to_owned()))
    }
}
