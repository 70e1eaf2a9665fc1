//! Writing a file without losing one. Whatever gradtape writes for its user goes through here.
//!
//! The new file is written beside the old one, and takes its place only when complete. It has a [`STAMP`] somewhere
//! near one of its ends, which is filled in with a checksum of all the rest. So a later command knows a file that
//! gradtape wrote and nobody has edited, whatever its format and wherever it has been copied, and replaces no other.

use gradtape_recorder::read::Trace;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3Default;

/// For a format to put wherever it has room for a comment.
pub const STAMP: &str = "Written by gradtape, checksum 0000000000000000";
const DIGITS: usize = 16;
const SEARCHED_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum OutputError {
    #[error("{} is there already, and is no file that gradtape wrote, or has been changed since. Choose another path", .0.display())]
    Taken(PathBuf),
    #[error("cannot write {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

/// Where a file's checksum stands, what stands there, and what should.
fn checksum(mut file: &File) -> io::Result<Option<(u64, [u8; DIGITS], String)>> {
    let words = &STAMP.as_bytes()[..STAMP.len() - DIGITS];
    for start in [0, file.metadata()?.len().saturating_sub(SEARCHED_BYTES)] {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(start))?;
        file.take(SEARCHED_BYTES).read_to_end(&mut bytes)?;
        let Some(at) = memchr::memmem::find(&bytes, words).map(|at| at + words.len()) else { continue };
        let Some(&digits) = bytes[at..].first_chunk() else { continue };
        let (at, mut hash) = (start + at as u64, Xxh3Default::new());
        for (from, length) in [(0, at), (at + DIGITS as u64, u64::MAX)] {
            file.seek(SeekFrom::Start(from))?;
            let mut part = file.take(length);
            while let read @ 1.. = part.read(&mut bytes)? {
                hash.update(&bytes[..read]);
            }
        }
        return Ok(Some((at, digits, format!("{:016x}", hash.digest()))));
    }
    Ok(None)
}

/// A report has checksums of its own, and no room for a stamp.
fn is_own(path: &Path) -> bool {
    let is_report = |trace: Trace| {
        let mut ranks = trace.attempts().flat_map(|attempt| trace.ranks(attempt));
        trace.unreadable.is_empty() && ranks.all(|rank| rank.report.is_some())
    };
    match File::open(path).and_then(|file| checksum(&file)) {
        Ok(Some((_, written, right))) => written == right.as_bytes(),
        _ => Trace::open(path).is_ok_and(is_report),
    }
}

/// A path that may be written to.
pub struct Output {
    typed: PathBuf,
    /// With links followed, so that they stay links. `None` for a pipe or a device, which is not to be replaced.
    file: Option<PathBuf>,
    force: bool,
}

impl Output {
    /// With `force`, any file at the path may be replaced.
    pub fn new(path: &Path, force: bool) -> Result<Output, OutputError> {
        let is_stream = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        let file = (!is_stream).then(|| path.canonicalize().unwrap_or_else(|_| path.to_owned()));
        let output = Output { typed: path.to_owned(), file, force };
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) || path.file_name().is_none() {
            return Err(output.failed(io::Error::other("that names a folder, and a file is needed")));
        }
        output.check()?;
        output.draft().map(|_| output)
    }

    pub fn path(&self) -> &Path {
        &self.typed
    }

    /// Whether what is written can be read again, as a pipe's contents cannot.
    pub fn is_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn failed(&self, cause: io::Error) -> OutputError {
        OutputError::Io { path: self.typed.clone(), cause }
    }

    fn check(&self) -> Result<(), OutputError> {
        let has_contents = |file: &Path| file.symlink_metadata().is_ok_and(|found| found.len() > 0);
        match &self.file {
            Some(file) if !self.force && has_contents(file) && !is_own(file) => {
                Err(OutputError::Taken(self.typed.clone()))
            }
            _ => Ok(()),
        }
    }

    /// An empty file to give to [`Output::finish`]. It is deleted if it is dropped.
    pub fn draft(&self) -> Result<NamedTempFile, OutputError> {
        let beside = self.file.as_ref().and_then(|file| Some(std::path::absolute(file).ok()?.parent()?.to_owned()));
        // The library's own way would let only the owner read it, and name the draft in an error.
        let create = |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
        let made =
            tempfile::Builder::new().prefix(".gradtape").make_in(beside.unwrap_or_else(std::env::temp_dir), create);
        made.map_err(|cause| self.failed(cause))
    }

    pub fn finish(&self, mut draft: NamedTempFile) -> Result<(), OutputError> {
        self.check()?;
        let finish = || {
            if let Some((at, _, right)) = checksum(draft.as_file())? {
                draft.seek(SeekFrom::Start(at))?;
                draft.write_all(right.as_bytes())?;
            }
            let Some(file) = &self.file else {
                draft.rewind()?;
                return io::copy(&mut draft, &mut File::options().write(true).open(&self.typed)?).map(drop);
            };
            // Some file systems have no permissions to set.
            let _ = fs::metadata(file).and_then(|old| draft.as_file().set_permissions(old.permissions()));
            draft.as_file().sync_all()?;
            draft.persist(file).map(drop).map_err(|failed| failed.error)
        };
        finish().map_err(|cause| self.failed(cause))
    }

    pub fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), OutputError> {
        let draft = self.draft()?;
        let mut file = BufWriter::new(draft.as_file());
        contents(&mut file).and_then(|()| file.flush()).map_err(|cause| self.failed(cause))?;
        drop(file);
        self.finish(draft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(path: &Path, force: bool, text: &str) -> Result<(), OutputError> {
        Output::new(path, force)?.write(|file| file.write_all(text.as_bytes()))
    }

    #[test]
    fn only_a_file_that_is_as_it_was_written_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, long) = (folder.path().join("out"), "x".repeat(3 * SEARCHED_BYTES as usize));
        for text in [format!("# {STAMP}\n{long}"), format!("{long}{STAMP}"), STAMP.to_owned()] {
            write(&path, true, &text).unwrap();
            write(&path, false, &text).unwrap();
            let edited = fs::read_to_string(&path).unwrap() + "mine";
            fs::write(&path, &edited).unwrap();
            assert!(matches!(write(&path, false, &text), Err(OutputError::Taken(_))));
            assert!(fs::read_to_string(&path).unwrap() == edited);
        }
    }

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        let half = |file: &mut dyn Write| file.write_all(&[0; 1 << 16]).and(Err(io::ErrorKind::StorageFull.into()));
        assert!(Output::new(&path, true).unwrap().write(half).is_err());
        assert_eq!((fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()), (b"old".to_vec(), 1));
    }

    #[test]
    fn a_file_that_appears_meanwhile_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let appears = |_: &mut dyn Write| fs::write(&path, "mine");
        assert!(matches!(Output::new(&path, false).unwrap().write(appears), Err(OutputError::Taken(_))));
    }
}
