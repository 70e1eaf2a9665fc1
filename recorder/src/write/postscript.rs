//! Adding a last word to the summary of a rank whose writer is dead.

use super::folder::rank_path;
use crate::format::chunk::{CODEC_ZSTD, Header, checksum};
use crate::format::{Stream, Summary, VERSION};
use crate::read::Rank;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// It goes in a file of its own, since the others may end in half a chunk. A rank can have only one.
pub fn add_postscript(trace: &Path, rank: &Rank, record: &Summary) -> io::Result<()> {
    let raw = rmp_serde::to_vec_named(record).map_err(io::Error::other)?;
    let payload = zstd::bulk::compress(&raw, 0)?;
    let header = Header {
        version: VERSION,
        stream: Stream::Summary as u8,
        codec: CODEC_ZSTD,
        attempt: rank.attempt,
        rank: rank.number,
        count: 1,
        run: rank.run,
        first: rank.summary_end(),
        raw_bytes: raw.len() as u32,
        stored_bytes: payload.len() as u32,
        payload_checksum: checksum(&payload),
    };
    let path = rank_path(trace, rank.attempt, rank.number).join("summary.postscript.chunks");
    File::create_new(path)?.write_all(&[&header.encode()[..], &payload].concat())
}
