//! The names of the folders in a trace.

use std::path::{Path, PathBuf};

const ATTEMPT_PREFIX: &str = "attempt-";
const RANK_PREFIX: &str = "rank-";
/// In a rank's folder, the last word that was added once its writer was dead.
pub const POSTSCRIPT: &str = "summary.postscript.chunks";

pub fn attempt_number(folder_name: &std::ffi::OsStr) -> Option<u32> {
    folder_name.to_str()?.strip_prefix(ATTEMPT_PREFIX)?.parse().ok()
}

pub fn rank_number(folder_name: &std::ffi::OsStr) -> Option<u32> {
    folder_name.to_str()?.strip_prefix(RANK_PREFIX)?.parse().ok()
}

pub fn attempt_path(trace: &Path, attempt: u32) -> PathBuf {
    trace.join(format!("{ATTEMPT_PREFIX}{attempt}"))
}

pub fn rank_name(rank: u32) -> String {
    format!("{RANK_PREFIX}{rank}")
}

pub fn rank_path(trace: &Path, attempt: u32, rank: u32) -> PathBuf {
    attempt_path(trace, attempt).join(rank_name(rank))
}
