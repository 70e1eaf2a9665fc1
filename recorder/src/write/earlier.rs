//! What the earlier attempts of a trace have on the disk, which counts towards its size and is the first to go.

use super::{RankFolder, Worth, attempt_number};
use std::fs;
use std::path::{Path, PathBuf};

/// An empty file with a segment's name and one of these extensions says what the segment is worth to later attempts.
pub(super) const MARKS: [(&str, Worth); 2] = [("failure", Worth::Wanted), ("kept", Worth::Notable)];
/// A rank's last segments of events show how it ended.
const LAST_SEGMENTS: usize = 2;

#[derive(Default)]
pub(super) struct Earlier {
    /// With their sizes. Among those of equal worth, in the order in which they go.
    pub segments: Vec<(PathBuf, u64, Worth)>,
    pub lasting_bytes: u64,
}

pub(super) fn mark_for(worth: Worth) -> Option<&'static str> {
    match worth {
        Worth::Routine | Worth::Notable => None,
        Worth::Wanted | Worth::Recent => Some(MARKS[1].0),
        Worth::Failure | Worth::FirstFailure => Some(MARKS[0].0),
    }
}

/// Links are not followed, so that nothing outside the trace is ever deleted.
pub(super) fn entries(folder: &Path, wanted: fn(&fs::FileType) -> bool) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter(move |it| it.file_type().is_ok_and(|it| wanted(&it)))
}

/// Whether a file is a segment of events, and its number, if it is a segment.
fn segment(path: &Path) -> Option<(bool, u32)> {
    let (stem, number) = path.file_name()?.to_str()?.strip_suffix(".chunks")?.split_once('.')?;
    ["events", "keyframes"].contains(&stem).then_some((stem == "events", number.parse().ok()?))
}

impl Earlier {
    pub fn than(own: &RankFolder) -> Earlier {
        let (mut earlier, mut found) = (Earlier::default(), Vec::new());
        for folder in entries(own.trace(), fs::FileType::is_dir) {
            let Some(attempt) = attempt_number(&folder.file_name()).filter(|&it| it < own.attempt) else { continue };
            for rank in entries(&folder.path(), fs::FileType::is_dir) {
                let sized = |file: fs::DirEntry| Some((file.path(), file.metadata().ok()?.len()));
                let files: std::collections::BTreeMap<_, _> =
                    entries(&rank.path(), fs::FileType::is_file).filter_map(sized).collect();
                let mut later_events = 0;
                for (path, &bytes) in files.iter().rev() {
                    let Some((is_events, number)) = segment(path) else {
                        earlier.lasting_bytes += bytes;
                        continue;
                    };
                    later_events += usize::from(is_events);
                    let unmarked =
                        if is_events && later_events <= LAST_SEGMENTS { Worth::Notable } else { Worth::Routine };
                    let mark = MARKS.iter().find(|(mark, _)| files.contains_key(&path.with_extension(mark)));
                    let worth = mark.map_or(unmarked, |&(_, worth)| worth);
                    // Of failures, the first is the last to go, and values go before the ops that explain it.
                    let order = match worth {
                        Worth::Wanted => (u32::from(is_events), u32::MAX - attempt, number),
                        _ => (attempt, u32::from(is_events), number),
                    };
                    found.push((order, path.clone(), bytes, worth));
                }
            }
        }
        found.sort();
        earlier.segments = found.into_iter().map(|(_, path, bytes, worth)| (path, bytes, worth)).collect();
        earlier
    }
}
