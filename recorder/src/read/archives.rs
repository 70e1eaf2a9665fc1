//! Telling an archive, which is how a trace's folder travels and all that some bug trackers accept.

use super::OpenError;
use crate::format::chunk::MAGIC;
use std::path::Path;

pub(super) const HEAD_BYTES: u64 = 512;

/// Where a format's mark is, the mark, what it is called, and what unpacks it with no tar inside.
const MARKS: [(usize, &[u8], &str, &str); 7] = [
    (0, b"PK\x03\x04", "a zip archive", "unzip"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", "7z x"),
    (257, b"ustar", "a tar archive", "tar xf"),
    (0, b"\x1f\x8b\x08", "a gzip file", "gunzip"),
    (0, b"\xfd7zXZ\x00", "an xz file", "unxz"),
    (4, b"1AY&SY", "a bzip2 file", "bunzip2"),
    (0, b"\x28\xb5\x2f\xfd", "a zstd file", "unzstd"),
];

/// An archive that does not compress has intact chunks in it, so this is asked before any are looked for.
pub(super) fn refuse(path: &Path, head: &[u8]) -> Result<(), OpenError> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_mark = |(at, mark, ..): &(usize, &[u8], _, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(mark));
    match MARKS.into_iter().find(has_mark).filter(|_| !head.starts_with(&MAGIC)) {
        // So begins a trace that has lost its first header.
        Some((.., "unzstd")) if !name.ends_with("zst") => Ok(()),
        Some((.., kind, tool)) => {
            let has_tar = name.contains(".tar.") || [".tgz", ".txz", ".tzst"].iter().any(|end| name.ends_with(end));
            Err(OpenError::Archive { path: path.to_owned(), kind, tool: if has_tar { "tar xf" } else { tool } })
        }
        None => Ok(()),
    }
}
