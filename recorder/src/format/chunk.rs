//! The frame around every run of records. Its layout is the same in every format version.

use super::Stream;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) const MAGIC: [u8; 8] = *b"\x89GTAPE\r\n";
pub const HEADER_BYTES: usize = 64;
/// The most that a chunk may hold, compressed or not. A reader allocates no more on a header's word.
pub(crate) const MAX_CHUNK_BYTES: u32 = 64 << 20;
/// A reader refuses a chunk with a longer list, since an item of one byte may take hundreds once it is decoded.
pub(crate) const LONGEST_LIST: u64 = 1 << 19;
/// The chunk has no payload, and says that rotation deleted its records.
pub(crate) const CODEC_ROTATED: u8 = 0;
pub(crate) const CODEC_ZSTD: u8 = 1;
/// In a payload, a record that a report has left out.
pub(crate) const NIL: u8 = 0xc0;
const CHECKED_BYTES: usize = HEADER_BYTES - 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The oldest format version whose readers can use this chunk.
    pub version: u16,
    pub stream: u8,
    pub codec: u8,
    pub attempt: u32,
    pub rank: u32,
    /// Records in this chunk.
    pub count: u32,
    /// Random, and the same in all chunks of one rank of one attempt.
    pub run: u64,
    /// Id of the first record.
    pub first: u64,
    pub raw_bytes: u32,
    pub stored_bytes: u32,
    pub payload_checksum: u64,
}

impl Header {
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let fields: [&[u8]; 12] = [
            &MAGIC,
            &self.version.to_le_bytes(),
            &[self.stream],
            &[self.codec],
            &self.attempt.to_le_bytes(),
            &self.rank.to_le_bytes(),
            &self.count.to_le_bytes(),
            &self.run.to_le_bytes(),
            &self.first.to_le_bytes(),
            &self.raw_bytes.to_le_bytes(),
            &self.stored_bytes.to_le_bytes(),
            &self.payload_checksum.to_le_bytes(),
        ];
        let mut bytes = [0; HEADER_BYTES];
        bytes[..CHECKED_BYTES].copy_from_slice(&fields.concat());
        let checksum = checksum(&bytes[..CHECKED_BYTES]);
        bytes[CHECKED_BYTES..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// `None` unless the bytes are an intact header.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Header> {
        let field = |at: usize, size: usize| bytes[at..at + size].iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
        (bytes.starts_with(&MAGIC) && field(CHECKED_BYTES, 8) == checksum(&bytes[..CHECKED_BYTES])).then(|| Header {
            version: field(8, 2) as u16,
            stream: bytes[10],
            codec: bytes[11],
            attempt: field(12, 4) as u32,
            rank: field(16, 4) as u32,
            count: field(20, 4) as u32,
            run: field(24, 8),
            first: field(32, 8),
            raw_bytes: field(40, 4) as u32,
            stored_bytes: field(44, 4) as u32,
            payload_checksum: field(48, 8),
        })
    }

    /// `None` for a stream that a later release added.
    pub fn stream(&self) -> Option<Stream> {
        Stream::ALL.into_iter().chain([Stream::Censuses]).nth(usize::from(self.stream))
    }

    /// The same in a chunk's copies, and in no other chunk.
    pub(crate) fn key(&self) -> u64 {
        checksum(&self.encode())
    }

    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.count.into())
    }
}

pub fn checksum(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}
