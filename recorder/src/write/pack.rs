//! One rank as a single file, with only some of its records.

use super::files::{CHUNK_BYTES, Encoder, RawChunk};
use crate::format::chunk::NIL;
use crate::format::{End, Event, EventId, Record, Stream, Summary};
use std::io::{self, Write};

const CHUNK_RECORDS: u32 = 1 << 16;
/// A shorter gap costs less as records that say nothing than as a new chunk.
const LONGEST_FILLED_GAP: u64 = 4096;
/// Nearer ids are written as distances, which repeat from step to step.
const NEAR_EVENTS: u64 = 1 << 14;
const LEVEL: i32 = 12;

/// Writes as it goes. Each stream's records must come in the order of their ids.
pub struct Pack<W> {
    file: W,
    encoder: Encoder,
    open: [RawChunk; 5],
    dropped: Vec<Summary>,
}

impl<W: Write> Pack<W> {
    pub fn new(file: W, attempt: u32, rank: u32) -> io::Result<Pack<W>> {
        let open = Stream::ALL.map(|stream| RawChunk::empty(stream, 0));
        Ok(Pack { file, encoder: Encoder::new(attempt, rank, LEVEL)?, open, dropped: Vec::new() })
    }

    pub fn next_id(&self, stream: Stream) -> u64 {
        self.open[stream as usize].end()
    }

    fn seal(&mut self, stream: Stream, next: u64) -> io::Result<()> {
        let chunk = std::mem::replace(&mut self.open[stream as usize], RawChunk::empty(stream, next));
        if chunk.count > 0 {
            let (header, payload) = self.encoder.encode(&chunk)?;
            self.file.write_all(&header)?;
            self.file.write_all(payload)?;
        }
        Ok(())
    }

    fn skip_to(&mut self, stream: Stream, id: u64) -> io::Result<()> {
        let first = self.next_id(stream);
        let gap = id.checked_sub(first).ok_or_else(|| io::Error::other("records are out of order"))?;
        if gap > LONGEST_FILLED_GAP {
            self.dropped.push(Summary::Dropped { stream: stream.name().to_owned(), first, end: id });
            return self.seal(stream, id);
        }
        let open = &mut self.open[stream as usize];
        open.bytes.resize(open.bytes.len() + gap as usize, NIL);
        open.count += gap as u32;
        Ok(())
    }

    fn put<R: Record>(&mut self, id: u64, record: &R) -> io::Result<u64> {
        let stream = R::STREAM;
        self.skip_to(stream, id)?;
        let open = &mut self.open[stream as usize];
        record.encode(&mut open.bytes).map_err(io::Error::other)?;
        open.count += 1;
        if open.bytes.len() >= CHUNK_BYTES || open.count >= CHUNK_RECORDS {
            self.seal(stream, id + 1)?;
        }
        Ok(id)
    }

    pub fn add<R: Record>(&mut self, id: u64, record: &R) -> io::Result<()> {
        self.put(id, record).map(drop)
    }

    pub fn add_event(&mut self, id: EventId, mut event: Event) -> io::Result<()> {
        event.make_relative(id, EventId(id.0.saturating_sub(NEAR_EVENTS)));
        self.add(id.0, &event)
    }

    pub fn append<R: Record>(&mut self, record: &R) -> io::Result<u64> {
        self.put(self.next_id(R::STREAM), record)
    }

    /// `end_event` is where the events end, with those that were left out.
    pub fn finish(mut self, end_event: EventId, gave_up: Option<String>) -> io::Result<W> {
        self.skip_to(Stream::Events, end_event.0.max(self.next_id(Stream::Events)))?;
        for record in std::mem::take(&mut self.dropped) {
            self.append(&record)?;
        }
        self.append(&Summary::End(End::new(gave_up, |stream| self.next_id(stream))))?;
        Stream::ALL.into_iter().try_for_each(|stream| self.seal(stream, 0))?;
        self.file.flush().map(|()| self.file)
    }
}
