//! Compressing chunks and appending them to a rank's files, and deleting old ones. Owned by the writer thread.
//!
//! Files only grow, or are replaced or deleted whole, so a kill leaves at most one partial chunk in each.

use super::RankFolder;
use super::earlier::{MARKS, mark_for};
use super::retention::{Chores, Kind};
use crate::format::chunk::{CODEC_ROTATED, CODEC_ZSTD, HEADER_BYTES, Header, checksum};
use crate::format::{Stream, VERSION};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use zstd::bulk::Compressor;
use zstd::zstd_safe::{CParameter, compress_bound};

pub(super) const CHUNK_BYTES: usize = 4 << 20;

/// Tensor values hardly compress, so they get a level that mostly looks for runs.
const BLOCK_LEVEL: i32 = -5;
pub(super) const RECORD_LEVEL: i32 = 2;
/// Wide enough for a step to match the one before it anywhere in a chunk.
const RECORD_WINDOW_LOG: u32 = 22;

/// The rank's, the attempt's and the trace's.
const FOLDERS_ABOVE: usize = 3;

/// Whole records of one stream, not yet compressed.
pub(super) struct RawChunk {
    pub stream: Stream,
    pub first: u64,
    pub count: u32,
    pub bytes: Vec<u8>,
}

impl RawChunk {
    pub fn empty(stream: Stream, first: u64) -> RawChunk {
        RawChunk { stream, first, count: 0, bytes: Vec::new() }
    }

    /// The id that its next record would get.
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }
}

/// Makes the chunks of one rank.
pub(super) struct Encoder {
    attempt: u32,
    rank: u32,
    run: u64,
    records: Compressor<'static>,
    blocks: Compressor<'static>,
    compressed: Vec<u8>,
}

impl Encoder {
    pub fn new(attempt: u32, rank: u32, record_level: i32) -> io::Result<Encoder> {
        let mut records = Compressor::new(record_level)?;
        records.set_parameter(CParameter::WindowLog(RECORD_WINDOW_LOG))?;
        let run = RandomState::new().hash_one(std::time::SystemTime::now());
        Ok(Encoder { attempt, rank, run, records, blocks: Compressor::new(BLOCK_LEVEL)?, compressed: Vec::new() })
    }

    /// Its chunks then belong with those that another has made.
    pub fn of_run(self, run: u64) -> Encoder {
        Encoder { run, ..self }
    }

    /// The header and the payload.
    pub fn encode(&mut self, chunk: &RawChunk) -> io::Result<([u8; HEADER_BYTES], &[u8])> {
        let compressor = if chunk.stream == Stream::Blocks { &mut self.blocks } else { &mut self.records };
        self.compressed.clear();
        self.compressed.reserve(compress_bound(chunk.bytes.len()));
        compressor.compress_to_buffer(&chunk.bytes, &mut self.compressed)?;
        let payload = &self.compressed;
        let header = Header {
            version: VERSION,
            stream: chunk.stream as u8,
            codec: CODEC_ZSTD,
            attempt: self.attempt,
            rank: self.rank,
            count: chunk.count,
            run: self.run,
            first: chunk.first,
            raw_bytes: chunk.bytes.len() as u32,
            stored_bytes: payload.len() as u32,
            payload_checksum: checksum(payload),
        };
        Ok((header.encode(), payload))
    }
}

impl RankFolder {
    pub(super) fn trace(&self) -> &Path {
        self.path.ancestors().nth(2).unwrap_or(&self.path)
    }
}

/// The one of several files that is being appended to.
#[derive(Default)]
struct Latest(Option<(PathBuf, File)>);

impl Latest {
    fn append(&mut self, path: &Path, parts: [&[u8]; 2]) -> io::Result<()> {
        let (_, file) = match &mut self.0 {
            Some(open) if open.0 == path => open,
            slot => slot.insert((path.to_owned(), File::create_new(path)?)),
        };
        parts.into_iter().try_for_each(|part| file.write_all(part))
    }
}

/// For a file that another rank may have deleted first, or that was never written.
fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Not every disk can, nor can Windows for a folder, and the data is there all the same.
pub(super) fn sync(path: &Path) {
    let _ = File::options().read(true).append(path.is_file()).open(path).and_then(|file| file.sync_all());
}

/// For each stream that only a segment has, a header that says that its records there are gone.
fn tombstones(segment: &mut File) -> io::Result<Vec<u8>> {
    let (mut headers, mut bytes) = (Vec::<Header>::new(), [0; HEADER_BYTES]);
    while let Some(header) = segment.read_exact(&mut bytes).ok().and_then(|()| Header::decode(&bytes)) {
        segment.seek_relative(header.stored_bytes.into())?;
        match headers.iter_mut().rfind(|known| known.stream == header.stream && known.end() == header.first) {
            Some(known) => known.count = known.count.saturating_add(header.count),
            None if matches!(header.stream(), Some(Stream::Events | Stream::Keyframes | Stream::Blocks)) => {
                let payload_checksum = checksum(&[]);
                headers.push(Header {
                    codec: CODEC_ROTATED,
                    raw_bytes: 0,
                    stored_bytes: 0,
                    payload_checksum,
                    ..header
                });
            }
            None => {}
        }
    }
    Ok(headers.iter().flat_map(Header::encode).collect())
}

pub(super) struct Files {
    summary_path: PathBuf,
    /// Each rank has its own in any folder that it deletes from, since appending is not atomic on a shared disk.
    tombstones_name: String,
    summary: Latest,
    segments: [Latest; 2],
    /// On Windows, a scanner or a copier may hold a file for a while.
    undeleted: Vec<PathBuf>,
}

impl Files {
    pub fn new(folder: &RankFolder) -> Files {
        Files {
            summary_path: folder.path.join("summary.000000.chunks"),
            tombstones_name: format!("rotated.{}-{}.chunks", folder.attempt, folder.rank),
            summary: Latest::default(),
            segments: Default::default(),
            undeleted: Vec::new(),
        }
    }

    pub fn append_to_segment(&mut self, kind: Kind, path: &Path, chunk: [&[u8]; 2]) -> io::Result<()> {
        self.segments[kind as usize].append(path, chunk)
    }

    pub fn close_events(&mut self) {
        self.segments[Kind::Events as usize] = Latest::default();
    }

    pub fn append_to_summary(&mut self, chunk: [&[u8]; 2]) -> io::Result<()> {
        self.summary.append(&self.summary_path, chunk)?;
        // An open file takes data even when its folder is gone.
        unless_absent(fs::metadata(&self.summary_path))?.map(drop).ok_or_else(|| io::Error::other("it has vanished"))
    }

    /// The summary, and the folders through which it and the segments are found.
    pub fn sync_summary(&self) {
        self.summary_path.ancestors().take(FOLDERS_ABOVE + 1).for_each(sync);
    }

    fn write_tombstone(&self, segment: &Path) -> io::Result<u64> {
        let (headers, beside) = (tombstones(&mut File::open(segment)?)?, segment.with_file_name(&self.tombstones_name));
        File::options().append(true).create(true).open(beside)?.write_all(&headers)?;
        Ok(headers.len() as u64)
    }

    /// Returns the bytes of the tombstones. A file that another rank or user has in hand is no reason to stop recording.
    pub fn do_chores(&mut self, chores: Chores) -> io::Result<u64> {
        for (path, mark) in chores.to_mark.iter().filter_map(|(path, priority)| Some((path, mark_for(*priority)?))) {
            File::create(path.with_extension(mark))?;
        }
        let mut written = 0;
        for path in &chores.to_delete {
            // An open file would keep its space.
            self.segments.iter_mut().for_each(|latest| _ = latest.0.take_if(|(open, _)| open == path));
            written += self.write_tombstone(path).unwrap_or(0);
            self.undeleted.extend(MARKS.map(|mark| path.with_extension(mark)).into_iter().chain([path.clone()]));
        }
        if !chores.to_delete.is_empty() {
            self.undeleted.retain(|path| unless_absent(fs::remove_file(path)).is_err());
        }
        Ok(written)
    }
}
