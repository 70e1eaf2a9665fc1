//! Where a chunk's payload is.

use super::OpenError;
use crate::format::chunk::Header;
use crate::lock::Mutex;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) fn read_at(file: &mut File, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most as usize);
    file.seek(SeekFrom::Start(offset))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Another machine.
pub(crate) trait Elsewhere: Send + Sync {
    fn payload(&self, header: &Header) -> Option<Vec<u8>>;

    /// There, whatever a cache has.
    fn is_intact(&self, header: &Header) -> bool;

    /// Fails once it can no longer be reached.
    fn check(&self) -> Result<(), OpenError>;
}

pub(crate) enum Source {
    File {
        path: PathBuf,
        /// Kept open if its writer may yet put another file in its place.
        held: Mutex<Option<File>>,
    },
    Elsewhere(Arc<dyn Elsewhere>),
}

impl Source {
    pub(super) fn read(&self, offset: u64, header: &Header) -> Option<Vec<u8>> {
        let (path, held) = match self {
            Source::File { path, held } => (path, held),
            Source::Elsewhere(machine) => return machine.payload(header),
        };
        if let Some(file) = &mut *held.lock() {
            return read_at(file, offset, header.stored_bytes.into()).ok();
        }
        read_at(&mut File::open(path).ok()?, offset, header.stored_bytes.into()).ok()
    }

    pub(super) fn path(&self) -> Option<&PathBuf> {
        if let Source::File { path, .. } = self { Some(path) } else { None }
    }

    pub(super) fn hold(&self, file: Option<File>) {
        if let Source::File { held, .. } = self {
            *held.lock() = file;
        }
    }
}
