//! The chunks that have travelled. Those of one address are in one file, which is itself a trace with gaps.

use super::Address;
use super::protocol::Key;
use crate::format::chunk::{Header, checksum};
use crate::read::{Trace, read_at};
use rustc_hash::FxHashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

/// For the files of all addresses together.
const MOST_BYTES: u64 = 2 << 30;

pub struct Cache {
    file: File,
    payloads: FxHashMap<Key, u64>,
}

/// In the system's usual folder for what can be had again.
fn folder() -> Option<PathBuf> {
    let named = std::env::var_os(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
    let usual =
        || Some(std::env::home_dir()?.join(if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" }));
    Some(named.filter(|it| !it.is_empty()).map(PathBuf::from).or_else(usual)?.join("gradtape/remote"))
}

/// Keeps the latest that fit.
fn make_room(folder: &Path) -> io::Result<()> {
    let facts = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let (mut files, mut kept) = (Vec::from_iter(fs::read_dir(folder)?.flatten().filter_map(facts)), 0);
    files.sort();
    for (_, bytes, path) in files.into_iter().rev() {
        kept += bytes;
        if kept > MOST_BYTES {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

impl Cache {
    /// With a home that cannot be written, it lasts only as long as the process.
    pub fn open(address: &Address) -> io::Result<Cache> {
        let lasting = folder().and_then(|folder| Cache::in_folder(&folder, address).ok());
        lasting.map_or_else(|| Ok(Cache { file: tempfile::tempfile()?, payloads: Default::default() }), Ok)
    }

    fn in_folder(folder: &Path, address: &Address) -> io::Result<Cache> {
        let mut builder = DirBuilder::new();
        // It holds weights and batches.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        make_room(folder)?;
        let path = folder.join(format!("{:016x}.chunks", checksum(format!("{address:?}").as_bytes())));
        let file = File::options().read(true).append(true).create(true).open(&path)?;
        let chunks = Trace::open(&path).into_iter().flat_map(|trace| trace.ranks.into_values().flatten());
        Ok(Cache { file, payloads: chunks.map(|chunk| (chunk.header.key(), chunk.payload)).collect() })
    }

    pub fn has(&self, header: &Header) -> bool {
        self.payloads.contains_key(&header.key())
    }

    pub fn get(&mut self, header: &Header) -> Option<Vec<u8>> {
        let payload = read_at(&mut self.file, *self.payloads.get(&header.key())?, header.stored_bytes.into()).ok()?;
        (checksum(&payload) == header.payload_checksum).then_some(payload)
    }

    /// A chunk that finds no room only travels again.
    pub fn put(&mut self, header: &Header, payload: &[u8]) {
        let mut append = || {
            if self.file.metadata()?.len() > MOST_BYTES {
                return Err(io::ErrorKind::StorageFull.into());
            }
            // In one write, since another process may be appending too.
            self.file.write_all(&[header.encode().as_slice(), payload].concat())?;
            self.file.stream_position()
        };
        if let Ok(end) = append() {
            self.payloads.insert(header.key(), end.saturating_sub(payload.len() as u64));
        }
    }
}
