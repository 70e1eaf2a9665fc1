//! Finding the intact chunk headers in a trace's files.

use super::chunks::Chunk;
use super::source::{Source, read_at};
use super::{OpenError, Trace, archives};
use crate::format::chunk::{HEADER_BYTES, Header, MAGIC};
use crate::format::folders::{attempt_number, rank_number};
use crate::format::status::why_stopped;
use crate::format::{Stream, VERSION};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SEARCH_BYTES: u64 = 1 << 16;
/// How far into a file without a good first header to look for another, before calling it no trace.
const FOREIGN_AFTER_BYTES: u64 = 80 << 20;

const MOST_FILES_HELD: usize = 64;
const MOST_DAMAGES_LISTED: usize = 100;

/// Names and summaries are held in memory. Real ones unpack to under 20 times their size, and take bytes for a record.
const MOST_EXPANSION: u64 = 64;
const FREE_BYTES: u64 = 16 << 20;
const FREE_RECORDS: u64 = 1 << 20;

fn find_magic(file: &mut File, mut offset: u64, end: u64) -> io::Result<Option<u64>> {
    while offset < end {
        if let Some(at) = memchr::memmem::find(&read_at(file, offset, SEARCH_BYTES + MAGIC.len() as u64)?, &MAGIC) {
            return Ok(Some(offset + at as u64));
        }
        offset += SEARCH_BYTES;
    }
    Ok(None)
}

/// Entries of a folder that are of the wanted type themselves, and not by way of a link.
fn children(folder: &Path, wanted: fn(&fs::FileType) -> bool) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| wanted(&kind)));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

struct Scan {
    trace: Trace,
    /// Something was found that only a trace would have, if only the start of a header.
    recognised: bool,
    /// The version in a header that fails its checksum, which counts only if no header passes.
    unchecked_version: u16,
    /// The newest file of events of each rank so far.
    held: VecDeque<Arc<Source>>,
}

impl Scan {
    fn folder(&mut self, root: &Path) -> io::Result<()> {
        for attempt in children(root, fs::FileType::is_dir)? {
            let Some(number) = attempt.file_name().and_then(attempt_number) else { continue };
            self.recognised = true;
            self.trace.attempts.insert(number);
            for rank in children(&attempt, fs::FileType::is_dir)? {
                let stopped = rank.file_name().and_then(rank_number).zip(why_stopped(&rank));
                self.trace.stopped.extend(stopped.map(|(rank, reason)| ((number, rank), reason)));
                for file in children(&rank, fs::FileType::is_file)? {
                    if file.extension().is_some_and(|extension| extension == "chunks") {
                        let name = file.strip_prefix(root).unwrap_or(&file).display().to_string();
                        match self.file(&file, &name) {
                            // Rotation may delete a segment at any moment.
                            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                            Err(error) => self.trace.unreadable.push(format!("{name} cannot be read: {error}")),
                            Ok(()) => {}
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, name: &str) -> io::Result<()> {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let source = Arc::new(Source::File { path: std::path::absolute(path)?, held: Default::default() });
        if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("events.")) {
            let folder = |source: &Source| source.path()?.parent().map(Path::to_owned);
            let older = self.held.pop_back_if(|last| folder(last) == folder(&source));
            let older = older.or_else(|| (self.held.len() == MOST_FILES_HELD).then(|| self.held.pop_front())?);
            older.into_iter().for_each(|older| older.hold(None));
            source.hold(file.try_clone().ok());
            self.held.push_back(Arc::clone(&source));
        }
        self.trace.bytes += size;
        let (mut offset, mut last_payload) = (0, None);
        while offset < size {
            let bytes = read_at(&mut file, offset, HEADER_BYTES as u64)?;
            let header = bytes.first_chunk().and_then(Header::decode);
            let payload = offset + HEADER_BYTES as u64;
            let begins_well = bytes.starts_with(&MAGIC) || MAGIC.starts_with(&bytes);
            self.recognised |= begins_well;
            self.trace.version = self.trace.version.max(header.map_or(0, |header| header.version));
            if let Some(header) = header.filter(|header| payload + u64::from(header.stored_bytes) <= size) {
                self.trace.attempts.insert(header.attempt);
                let chunk = Chunk { source: Arc::clone(&source), payload, header };
                self.trace.ranks.entry((header.attempt, header.rank)).or_default().push(chunk);
                (offset, last_payload) = (payload + u64::from(header.stored_bytes), Some(payload));
                continue;
            }
            // Where files were joined, the chunk before may have been cut, and so have seemed to cover the next ones.
            let covered = last_payload.take().map(|payload| find_magic(&mut file, payload, offset)).transpose()?;
            if let Some(covered) = covered.flatten().filter(|&covered| covered < offset) {
                offset = covered;
                continue;
            }
            let is_cut = header.is_some() || (begins_well && bytes.len() < HEADER_BYTES);
            if let (false, true, Some(&[low, high])) = (is_cut, begins_well, bytes.get(8..10)) {
                self.unchecked_version = self.unchecked_version.max(u16::from_le_bytes([low, high]));
            }
            let end = if self.recognised { size } else { size.min(FOREIGN_AFTER_BYTES) };
            let next = find_magic(&mut file, offset + 1, end)?.unwrap_or(size);
            if self.trace.unreadable.len() < MOST_DAMAGES_LISTED {
                self.trace.unreadable.push(match is_cut && next == size {
                    true => format!("{name} ends in the middle of a chunk, at byte {size}"),
                    false => format!("bytes {offset} to {next} of {name} are damaged"),
                });
            }
            offset = next;
        }
        Ok(())
    }
}

fn unpacks_too_far(trace: &Trace) -> bool {
    let headers = trace.ranks.values().flatten().map(|chunk| &chunk.header);
    let held = headers.filter(|header| matches!(header.stream(), Some(Stream::Names | Stream::Summary)));
    let sum = |field: fn(&Header) -> u32| held.clone().map(|header| u64::from(field(header))).sum::<u64>();
    let stored = sum(|header| header.stored_bytes);
    sum(|header| header.raw_bytes) > FREE_BYTES + stored * MOST_EXPANSION
        || sum(|header| header.count) > FREE_RECORDS + stored
}

impl Trace {
    pub fn open(path: impl AsRef<Path>) -> Result<Trace, OpenError> {
        scan(path.as_ref())
    }

    /// Unless its headers show that this release cannot read it, or should not.
    pub(crate) fn accepted(self) -> Result<Trace, OpenError> {
        if self.version > VERSION {
            return Err(OpenError::Newer { path: self.path, version: self.version });
        }
        if unpacks_too_far(&self) {
            return Err(OpenError::Forged(self.path));
        }
        Ok(self)
    }
}

fn scan(path: &Path) -> Result<Trace, OpenError> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => OpenError::NotFound(path.to_owned()),
        _ => OpenError::Io { path: path.to_owned(), cause },
    };
    let metadata = fs::metadata(path).map_err(failed)?;
    let trace = Trace {
        path: path.to_owned(),
        is_folder: metadata.is_dir(),
        elsewhere: None,
        bytes: 0,
        version: 0,
        unreadable: Vec::new(),
        attempts: Default::default(),
        ranks: Default::default(),
        stopped: Default::default(),
    };
    let mut scan = Scan { trace, recognised: false, unchecked_version: 0, held: VecDeque::new() };
    if metadata.is_dir() {
        scan.folder(path).map_err(failed)?;
    } else if metadata.is_file() {
        let head = File::open(path).and_then(|mut file| read_at(&mut file, 0, archives::HEAD_BYTES));
        archives::refuse(path, &head.map_err(failed)?)?;
        scan.file(path, &path.file_name().unwrap_or_default().to_string_lossy()).map_err(failed)?;
    }
    let Scan { mut trace, recognised, unchecked_version, .. } = scan;
    if !recognised {
        return Err(OpenError::NotATrace(trace.path));
    }
    if trace.version == 0 {
        trace.version = unchecked_version.max(VERSION);
    }
    trace.accepted()
}
