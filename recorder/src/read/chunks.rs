//! One stream's chunks: checking, decompressing and decoding them on demand.

use super::records::Records;
use super::skipped::Skipped;
use super::source::Source;
use crate::format::Record;
use crate::format::chunk::{CODEC_ROTATED, CODEC_ZSTD, Header, MAX_CHUNK_BYTES, checksum};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// No writer comes near this, and it bounds what a forged chunk of one-byte records can make a reader allocate.
const MOST_RECORDS_IN_CHUNK: u32 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Chunk {
    pub source: Arc<Source>,
    /// Where in a file its compressed bytes begin.
    pub payload: u64,
    pub header: Header,
}

impl Chunk {
    pub fn checked_payload(&self) -> Option<Vec<u8>> {
        let Header { codec, raw_bytes, stored_bytes, count, payload_checksum, .. } = self.header;
        if codec != CODEC_ZSTD || raw_bytes.max(stored_bytes) > MAX_CHUNK_BYTES || count > MOST_RECORDS_IN_CHUNK {
            return None;
        }
        let stored = self.source.read(self.payload, &self.header)?;
        (checksum(&stored) == payload_checksum).then_some(stored)
    }

    fn is_intact(&self) -> bool {
        match &*self.source {
            Source::Elsewhere(machine) => machine.is_intact(&self.header),
            Source::File { .. } => self.checked_payload().is_some(),
        }
    }

    fn unpack(&self, skipped: &Arc<OnceLock<Skipped>>) -> Option<Records> {
        let raw = zstd::bulk::decompress(&self.checked_payload()?, self.header.raw_bytes as usize).ok()?;
        Records::split(raw, self.header.count, Arc::clone(skipped))
    }
}

/// A run of record ids, and every copy of the chunk that holds them.
pub(super) struct Entry {
    pub ids: Range<u64>,
    copies: Vec<Chunk>,
    /// Every copy has been found to be damaged.
    lost: AtomicBool,
    skipped: Arc<OnceLock<Skipped>>,
}

impl Entry {
    fn first_good<T>(&self, read: impl Fn(&Chunk) -> Option<T>) -> Option<T> {
        let found = self.copies.iter().find_map(read);
        self.lost.fetch_or(found.is_none(), Ordering::Relaxed);
        found
    }

    pub fn unpack(&self) -> Option<Records> {
        self.first_good(|chunk| chunk.unpack(&self.skipped))
    }

    /// Reads every record, so that those which cannot be decoded are known.
    pub fn decode_all<R: Record>(&self) {
        let records = self.unpack().unwrap_or_default();
        // The first that fails has all the others looked at.
        (0..records.len()).find(|&index| records.decode::<R>(index).is_none());
    }

    /// A record that cannot be decoded is `None`, and the rest still read.
    pub fn records<R: Record>(&self) -> Option<Vec<Option<R>>> {
        let records = self.unpack()?;
        Some((0..records.len()).map(|index| records.decode(index)).collect())
    }

    /// Checks every copy, and returns how many bytes that read and the copies that failed.
    pub fn verify(&self) -> (u64, Vec<&Chunk>) {
        let mut bad: Vec<_> = self.copies.iter().filter(|copy| !copy.is_intact()).collect();
        self.lost.fetch_or(bad.len() == self.copies.len(), Ordering::Relaxed);
        // Rotation may have deleted it since the trace was opened.
        bad.retain(|copy| copy.source.path().is_none_or(|path| path.exists()));
        (self.copies.iter().map(|copy| u64::from(copy.header.stored_bytes)).sum(), bad)
    }
}

#[derive(Default)]
pub(super) struct Index {
    entries: Vec<Entry>,
    /// The ids that rotation deleted, in order and joined.
    pub rotated: Vec<Range<u64>>,
}

impl Index {
    pub fn new<'a>(chunks: impl Iterator<Item = &'a Chunk>) -> Index {
        let mut chunks: Vec<_> = chunks.filter(|chunk| chunk.header.count > 0).collect();
        chunks.sort_by_key(|chunk| chunk.header.first);
        let (mut entries, mut rotated) = (Vec::<Entry>::new(), Vec::<Range<u64>>::new());
        for chunk in chunks {
            let ids = chunk.header.first..chunk.header.end();
            if chunk.header.codec == CODEC_ROTATED {
                let joined = rotated.pop_if(|last| last.end >= ids.start).unwrap_or(ids.clone());
                rotated.push(joined.start..joined.end.max(ids.end));
                continue;
            }
            match entries.last_mut() {
                Some(last) if last.ids == ids => last.copies.push(chunk.clone()),
                Some(last) if last.ids.end > ids.start => {}
                _ => entries.push(Entry {
                    ids,
                    copies: vec![chunk.clone()],
                    lost: AtomicBool::new(false),
                    skipped: Arc::default(),
                }),
            }
        }
        Index { entries, rotated }
    }

    pub fn end(&self) -> u64 {
        self.entries.last().map(|entry| entry.ids.end).max(self.rotated.last().map(|ids| ids.end)).unwrap_or(0)
    }

    /// The first of these ids that rotation deleted.
    pub fn first_rotated(&self, ids: Range<u64>) -> Option<u64> {
        let gone = self.rotated.get(self.rotated.partition_point(|gone| gone.end <= ids.start))?;
        Some(gone.start.max(ids.start)).filter(|&first| first < ids.end)
    }

    pub fn overlapping(&self, ids: Range<u64>) -> &[Entry] {
        let first = self.entries.partition_point(|entry| entry.ids.end <= ids.start);
        let end = self.entries.partition_point(|entry| entry.ids.start < ids.end);
        &self.entries[first..end.max(first)]
    }

    /// The records that can be read, with their ids.
    pub fn records<R: Record>(&self, ids: Range<u64>) -> impl Iterator<Item = (u64, R)> {
        self.overlapping(ids.clone())
            .iter()
            .flat_map(|entry| entry.ids.clone().zip(entry.records().unwrap_or_default()))
            .filter_map(move |(id, record)| Some((id, record.filter(|_| ids.contains(&id))?)))
    }

    /// The ids that have been read, and could not be decoded. Only a report may leave out a record as nil.
    pub fn undecodable(&self, is_report: bool) -> impl Iterator<Item = Range<u64>> {
        let known = self.entries.iter().filter_map(|entry| Some((entry.ids.start, entry.skipped.get()?)));
        known.flat_map(move |(first, skipped)| {
            let runs = skipped.damaged.iter().chain(skipped.nil.iter().filter(move |_| !is_report));
            runs.map(move |run| first.saturating_add(run.start)..first.saturating_add(run.end))
        })
    }

    /// The kinds of a later release that have been met, each with a count, chunk by chunk.
    pub fn unknown_kinds(&self) -> impl Iterator<Item = (&String, &u64)> {
        self.entries.iter().filter_map(|entry| entry.skipped.get()).flat_map(|skipped| &skipped.unknown)
    }

    /// The ids below `end` that no chunk holds, or only one known to be damaged.
    pub fn missing(&self, end: u64) -> Vec<Range<u64>> {
        let present =
            self.entries.iter().filter(|entry| !entry.lost.load(Ordering::Relaxed)).map(|entry| entry.ids.clone());
        let end = end.max(self.end());
        let mut next = 0;
        let between =
            present.chain(std::iter::once(end..end)).map(|ids| std::mem::replace(&mut next, ids.end)..ids.start);
        between.filter(|gap| !gap.is_empty()).collect()
    }
}
