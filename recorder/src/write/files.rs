//! Compressing chunks and appending them to a rank's files. Owned by the writer thread.
//!
//! Files only grow, so a kill at any moment leaves whole chunks and at most one partial one in each.

use super::RankFolder;
use crate::format::chunk::{CODEC_ZSTD, HEADER_BYTES, Header, checksum};
use crate::format::{Stream, VERSION};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use zstd::bulk::Compressor;
use zstd::zstd_safe::{CParameter, compress_bound};

const SEGMENT_BYTES: u64 = 64 << 20;
/// Tensor values hardly compress, so they get a level that mostly looks for runs.
const BLOCK_LEVEL: i32 = -5;
const RECORD_LEVEL: i32 = 2;
/// Wide enough for a step to match the one before it anywhere in a chunk.
const RECORD_WINDOW_LOG: u32 = 22;

/// Whole records of one stream, not yet compressed.
pub(super) struct RawChunk {
    pub stream: Stream,
    pub first: u64,
    pub count: u32,
    pub bytes: Vec<u8>,
}

/// Numbered files of bounded size, so that old ones can be deleted whole.
struct Segments {
    stem: PathBuf,
    limit: u64,
    opened: u32,
    written: u64,
    file: Option<File>,
}

impl Segments {
    fn new(folder: &Path, stem: &str, limit: u64) -> Segments {
        Segments { stem: folder.join(stem), limit, opened: 0, written: 0, file: None }
    }

    fn append(&mut self, header: &[u8], payload: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) if self.written < self.limit => file,
            slot => {
                let file = File::create_new(self.stem.with_extension(format!("{:06}.chunks", self.opened)))?;
                self.opened += 1;
                self.written = 0;
                slot.insert(file)
            }
        };
        self.written += (header.len() + payload.len()) as u64;
        file.write_all(header)?;
        file.write_all(payload)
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

pub(super) struct Files {
    encoder: Encoder,
    summary: Segments,
    events: Segments,
    keyframes: Segments,
}

impl Files {
    pub fn new(folder: &RankFolder) -> io::Result<Files> {
        Ok(Files {
            encoder: Encoder::new(folder.attempt, folder.rank, RECORD_LEVEL)?,
            summary: Segments::new(&folder.path, "summary", u64::MAX),
            events: Segments::new(&folder.path, "events", SEGMENT_BYTES),
            keyframes: Segments::new(&folder.path, "keyframes", SEGMENT_BYTES),
        })
    }

    pub fn write(&mut self, chunk: &RawChunk) -> io::Result<()> {
        let (header, payload) = self.encoder.encode(chunk)?;
        match chunk.stream {
            Stream::Events => self.events.append(&header, payload),
            Stream::Keyframes | Stream::Blocks => self.keyframes.append(&header, payload),
            // Everything else leans on these two, so one bad bit must not be able to take them.
            Stream::Names | Stream::Summary => {
                self.summary.append(&header, payload)?;
                self.events.append(&header, payload)
            }
        }
    }
}
