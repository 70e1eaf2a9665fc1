//! What the earlier attempts of a trace have on the disk, which counts towards its size.
//!
//! What their diagnoses rest on is never deleted. A failure's values go after all ordinary ops, and the rest goes first.

use super::{Priority, RankFolder};
use crate::format::folders::{POSTSCRIPT, attempt_number};
use crate::format::status::Status;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const FAILURE: &str = "failure";
const KEPT: &str = "kept";
/// An empty file with a segment's name and one of these extensions says what priority the segment has for later attempts.
pub(super) const MARKS: [&str; 2] = [FAILURE, KEPT];
/// A rank's last segments of events show how it ended.
const LAST_SEGMENTS: usize = 2;

/// Segments that are deleted together, with their sizes.
pub(super) struct Group {
    pub attempt: u32,
    pub priority: Priority,
    pub segments: Vec<(PathBuf, u64)>,
}

#[derive(Default)]
pub(super) struct Earlier {
    /// Among those of equal priority, in the order in which they go.
    pub groups: Vec<Group>,
    pub lasting_bytes: u64,
}

pub(super) fn mark_for(priority: Priority) -> Option<&'static str> {
    match priority {
        Priority::Routine | Priority::Notable => None,
        Priority::Wanted | Priority::Recent => Some(KEPT),
        Priority::EarlierFailure | Priority::Failure | Priority::FirstFailure => Some(FAILURE),
    }
}

/// Links are not followed, so that nothing outside the trace is ever deleted.
pub(super) fn entries(folder: &Path, wanted: fn(&fs::FileType) -> bool) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter(move |it| it.file_type().is_ok_and(|it| wanted(&it)))
}

/// Whether a file is a segment of events, if it is a segment.
fn holds_events(path: &Path) -> Option<bool> {
    let (stem, number) = path.file_name()?.to_str()?.strip_suffix(".chunks")?.split_once('.')?;
    (["events", "keyframes"].contains(&stem) && number.parse::<u32>().is_ok()).then_some(stem == "events")
}

impl Earlier {
    fn add_rank(&mut self, attempt: u32, rank: &Path) {
        // Another job's, which keeps to a size of its own.
        let status @ (Status::Broken | Status::Closed) = Status::of(rank) else { return };
        let sized = |file: fs::DirEntry| Some((file.path(), file.metadata().ok()?.len()));
        let files = BTreeMap::from_iter(entries(rank, fs::FileType::is_file).filter_map(sized));
        let may_have_failed = status == Status::Broken
            || files.keys().any(|path| path.ends_with(POSTSCRIPT) || path.extension() == Some(FAILURE.as_ref()));
        let mut later_events = files.keys().filter(|path| holds_events(path) == Some(true)).count();
        let mut of_failures = Vec::new();
        for (path, &bytes) in &files {
            let Some(is_events) = holds_events(path) else {
                self.lasting_bytes += bytes;
                continue;
            };
            later_events -= usize::from(is_events);
            let mark = MARKS.into_iter().find(|mark| files.contains_key(&path.with_extension(mark)));
            let is_telling = mark.is_some() || (is_events && later_events < LAST_SEGMENTS);
            if is_events && is_telling && may_have_failed {
                self.lasting_bytes += bytes;
            } else if mark == Some(FAILURE) {
                of_failures.push((path.clone(), bytes));
            } else {
                let priority = if is_telling { Priority::Notable } else { Priority::Routine };
                self.groups.push(Group { attempt, priority, segments: vec![(path.clone(), bytes)] });
            }
        }
        if !of_failures.is_empty() {
            self.groups.push(Group { attempt, priority: Priority::EarlierFailure, segments: of_failures });
        }
    }

    pub fn than(own: &RankFolder) -> Earlier {
        let mut earlier = Earlier::default();
        for folder in entries(own.trace(), fs::FileType::is_dir) {
            let Some(attempt) = attempt_number(&folder.file_name()).filter(|&it| it < own.attempt) else { continue };
            entries(&folder.path(), fs::FileType::is_dir).for_each(|rank| earlier.add_rank(attempt, &rank.path()));
        }
        // The first failure is the last to go. Otherwise old goes before new, and values before their ops.
        earlier.groups.sort_by_cached_key(|group| {
            let age = if group.priority == Priority::EarlierFailure { u32::MAX - group.attempt } else { group.attempt };
            let (path, _) = &group.segments[0];
            (age, holds_events(path), path.file_name().map(ToOwned::to_owned), path.clone())
        });
        earlier
    }
}
