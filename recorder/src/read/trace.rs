use super::source::Elsewhere;
use super::{OpenError, Rank, chunks};
use crate::format::{End, Start, Stream, Summary};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

/// Every attempt and rank under one path. Only chunk headers have been read.
#[derive(Clone)]
pub struct Trace {
    pub path: PathBuf,
    /// It is a recording, and no packed file.
    pub is_folder: bool,
    pub bytes: u64,
    /// The highest format version among its chunks.
    pub version: u16,
    /// Parts of files that hold no intact chunk, in words.
    pub unreadable: Vec<String>,
    pub(crate) attempts: BTreeSet<u32>,
    pub(crate) ranks: BTreeMap<(u32, u32), Vec<chunks::Chunk>>,
    /// Why the writers failed that could not say so in a record.
    pub(crate) stopped: BTreeMap<(u32, u32), String>,
    pub(crate) elsewhere: Option<Arc<dyn Elsewhere>>,
}

impl Trace {
    /// The last part of its path, with no host.
    pub fn name(&self) -> String {
        let name = self.path.file_name().unwrap_or("run".as_ref()).to_string_lossy();
        name.rsplit_once(':').filter(|_| self.is_remote()).map_or(&*name, |(_, own)| own).to_owned()
    }

    pub fn is_remote(&self) -> bool {
        self.elsewhere.is_some()
    }

    /// Fails if it is on another machine and the connection has dropped. The chunks that did not come then seem
    /// damaged, so ask this before giving an answer.
    pub fn check_connection(&self) -> Result<(), OpenError> {
        self.elsewhere.as_ref().map_or(Ok(()), |machine| machine.check())
    }

    /// In order. An attempt whose launch recorded nothing has no ranks.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.attempts.iter().copied()
    }

    /// The first record of each rank of an attempt, which costs little to read.
    pub fn starts(&self, attempt: u32) -> impl Iterator<Item = Start> {
        self.ranks.range((attempt, 0)..=(attempt, u32::MAX)).filter_map(|(_, chunks)| {
            let first =
                |chunk: &&chunks::Chunk| chunk.header.stream() == Some(Stream::Summary) && chunk.header.first == 0;
            let (_, record) = chunks::Index::new(chunks.iter().filter(first)).records(0..1).next()?;
            if let Summary::Start(start) = record { Some(start) } else { None }
        })
    }

    /// Why a writer of an attempt failed, though it may have left no record.
    pub fn why_stopped(&self, attempt: u32) -> Option<&String> {
        self.stopped.range((attempt, 0)..=(attempt, u32::MAX)).map(|(_, reason)| reason).next()
    }

    /// Reads the names and the summary of each rank of an attempt.
    pub fn ranks(&self, attempt: u32) -> Vec<Rank> {
        let ranks = self.ranks.range((attempt, 0)..=(attempt, u32::MAX));
        let has_peers = ranks.clone().count() > 1;
        let peers = ranks.clone().filter(|_| has_peers).map(|(&(_, number), chunks)| (number, chunks.clone()));
        let peers = Arc::new(Vec::from_iter(peers));
        let load = |(place @ &(attempt, number), chunks): (_, &Vec<_>)| {
            let mut rank = Rank::load(attempt, number, chunks);
            let stopped = self.stopped.get(place).map(|reason| End { gave_up: Some(reason.clone()), ..End::default() });
            (rank.end, rank.peers.0) = (rank.end.or(stopped), Arc::clone(&peers));
            rank
        };
        ranks.map(load).collect()
    }
}
