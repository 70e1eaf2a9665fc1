//! A packed trace as plain MessagePack values, which can hold what the format's own types cannot.

use gradtape_recorder::format::Stream;
use gradtape_recorder::format::chunk::{HEADER_BYTES, Header, checksum};
use rmpv::Value;

#[derive(Clone)]
pub struct Chunk {
    pub header: Header,
    pub records: Vec<Value>,
}

#[derive(Clone)]
pub struct Records(pub Vec<Chunk>);

impl Records {
    pub fn unpack(mut file: &[u8]) -> Records {
        let mut chunks: Vec<Chunk> = Vec::new();
        while let Some(header) = file.first_chunk().and_then(Header::decode) {
            let stored = file.split_off(..HEADER_BYTES + header.stored_bytes as usize).unwrap();
            let raw = zstd::decode_all(&stored[HEADER_BYTES..]).unwrap();
            let mut rest = raw.as_slice();
            // An edit to a second copy would never be read.
            if chunks.iter().all(|known| known.header != header) {
                let records = (0..header.count).map(|_| rmpv::decode::read_value(&mut rest).unwrap()).collect();
                chunks.push(Chunk { header, records });
            }
        }
        Records(chunks)
    }

    pub fn pack(&self) -> Vec<u8> {
        let mut file = Vec::new();
        for Chunk { header, records } in &self.0 {
            let mut raw = Vec::new();
            records.iter().for_each(|record| rmpv::encode::write_value(&mut raw, record).unwrap());
            let stored = zstd::bulk::compress(&raw, 1).unwrap();
            let header = Header {
                count: records.len() as u32,
                raw_bytes: raw.len() as u32,
                stored_bytes: stored.len() as u32,
                payload_checksum: checksum(&stored),
                ..*header
            };
            file.extend(header.encode().into_iter().chain(stored));
        }
        file
    }

    /// Each record of a stream, as its chunk and its place there.
    pub fn places(&self, stream: Stream) -> Vec<(usize, usize)> {
        let chunks = self.0.iter().enumerate().filter(|(_, chunk)| chunk.header.stream() == Some(stream));
        chunks.flat_map(|(at, chunk)| (0..chunk.records.len()).map(move |record| (at, record))).collect()
    }
}
