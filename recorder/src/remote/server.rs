//! The far end. It writes nothing, and sends only chunks of the trace that it has listed.

use super::protocol::{Changes, GREETING, Key, Listed, Payload, Request, receive, send};
use crate::read::{Chunk, OpenError, Trace};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

/// Each may keep a replaced file open.
const MOST_EARLIER_LISTINGS: usize = 32;

/// Every copy of each chunk.
type Chunks = FxHashMap<Key, Vec<Chunk>>;

#[derive(Default)]
struct Server {
    listed: Chunks,
    /// What earlier listings had and later ones lack. A reader that opened the trace then may still ask for it.
    replaced: VecDeque<Chunks>,
}

impl Server {
    fn list(&mut self, path: &Path) -> Listed {
        let trace = match Trace::open(crate::expand_home(path)) {
            Ok(trace) => trace,
            Err(OpenError::NotFound(_)) => return Listed::NotFound,
            Err(error) => return Listed::Refused(error.to_string()),
        };
        let (mut before, mut added) = (std::mem::take(&mut self.listed), Vec::new());
        for chunk in trace.ranks.into_values().flatten() {
            let key = chunk.header.key();
            if before.remove(&key).is_none() && !self.listed.contains_key(&key) {
                added.extend(chunk.header.encode());
            }
            self.listed.entry(key).or_default().push(chunk);
        }
        let removed = Vec::from_iter(before.keys().copied());
        if !removed.is_empty() {
            self.replaced.truncate(MOST_EARLIER_LISTINGS - 1);
            self.replaced.push_front(before);
        }
        Listed::Trace(Changes {
            added_headers: added.into(),
            removed,
            is_folder: trace.is_folder,
            bytes: trace.bytes,
            version: trace.version,
            unreadable: trace.unreadable,
            attempts: trace.attempts,
            stopped: trace.stopped.into_iter().collect(),
        })
    }

    fn payload(&self, key: &Key) -> Payload {
        let copies = [&self.listed].into_iter().chain(&self.replaced).filter_map(|chunks| chunks.get(key));
        copies.flatten().find_map(Chunk::checked_payload).map(Into::into)
    }

    fn damaged(&self) -> Vec<Key> {
        let is_lost = |copies: &[Chunk]| copies.iter().all(|copy| copy.checked_payload().is_none());
        self.listed.iter().filter(|(_, copies)| is_lost(copies)).map(|(key, _)| *key).collect()
    }
}

/// Answers requests until they end.
pub fn serve(mut requests: impl Read, answers: impl Write) -> io::Result<()> {
    let (mut answers, mut server) = (BufWriter::new(answers), Server::default());
    // A shell's start-up files may have left a line unfinished.
    write!(answers, "\n{GREETING}\n")?;
    loop {
        answers.flush()?;
        match receive(&mut requests) {
            Ok(Request::List { path }) => send(&mut answers, &server.list(Path::new(&path)))?,
            Ok(Request::Read(keys)) => keys.iter().try_for_each(|key| send(&mut answers, &server.payload(key)))?,
            Ok(Request::Verify) => send(&mut answers, &server.damaged())?,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}
