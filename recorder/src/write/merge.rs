//! Joining the small chunks of a finished segment.
//!
//! A chunk is written twice a second, so a slow run's hold about a step each. A step compresses to less than half
//! beside the one before it, which it mostly repeats.

use super::files::{CHUNK_BYTES, Encoder, RawChunk};
use crate::format::Stream;
use crate::format::chunk::{HEADER_BYTES, Header};
use std::io;

/// Fewer would gain too little to be worth a new file.
const LEAST_CHUNKS: usize = 8;

/// The same records in fewer chunks, or `None` if that would gain little.
pub(super) fn merged(segment: &[u8], encoder: &mut Encoder) -> io::Result<Option<Vec<u8>>> {
    let (mut rest, mut chunks) = (segment, Vec::new());
    while let Some(header) = rest.first_chunk().and_then(Header::decode)
        && let Some(chunk) = rest.split_off(..HEADER_BYTES + header.stored_bytes as usize)
    {
        chunks.push((header, chunk));
    }
    let (events, others): (Vec<_>, Vec<_>) = chunks.into_iter().partition(|it| it.0.stream() == Some(Stream::Events));
    let raw_bytes: usize = events.iter().map(|(header, _)| header.raw_bytes as usize).sum();
    if !rest.is_empty() || events.len() < LEAST_CHUNKS.max(raw_bytes / (CHUNK_BYTES / 4)) {
        return Ok(None);
    }
    let mut file: Vec<u8> = others.into_iter().flat_map(|(_, chunk)| chunk).copied().collect();
    let mut open = RawChunk::empty(Stream::Events, events[0].0.first);
    for (index, (header, chunk)) in events.iter().enumerate() {
        open.bytes.extend(zstd::bulk::decompress(&chunk[HEADER_BYTES..], header.raw_bytes as usize)?);
        open.count += header.count;
        if open.bytes.len() >= CHUNK_BYTES || index + 1 == events.len() {
            let (encoded, payload) = encoder.encode(&open)?;
            file.extend(encoded.iter().chain(payload));
            (open.first, open.count) = (header.end(), 0);
            open.bytes.clear();
        }
    }
    Ok(Some(file).filter(|file| file.len() < segment.len() / 8 * 7))
}
