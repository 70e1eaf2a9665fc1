//! Which storages are batches that a data loader gave, and of which samples.

use gradtape_recorder::format::{EventId, Samples};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

/// A program may fetch a batch long before it uses it, and a worker's may arrive long before the loader gives it.
const MOST_EVENTS_TO_LOADER: u64 = 400_000;

/// The batches before an event. It reads back only as far as the storages that it is asked about are old.
pub struct Loaded<'r> {
    rank: &'r Rank,
    earliest: EventId,
    read_from: EventId,
    /// For each storage, the events at which it was given, the latest first. A loader may fill the same one again.
    given: FxHashMap<EventId, Vec<EventId>>,
}

impl<'r> Loaded<'r> {
    pub fn before(rank: &'r Rank, end: EventId) -> Loaded<'r> {
        let earliest = EventId(end.0.saturating_sub(MOST_EVENTS_TO_LOADER));
        Loaded { rank, earliest, read_from: end, given: FxHashMap::default() }
    }

    /// The places in the data set of the rows that a storage has when an op reads it.
    pub fn indices(&mut self, storage: EventId, reader: EventId) -> Option<Vec<u64>> {
        let first = storage.max(self.earliest);
        if first < self.read_from {
            for (id, samples) in self.rank.samples(first..self.read_from).rev() {
                samples.storages.into_iter().for_each(|storage| self.given.entry(storage).or_default().push(id));
            }
            self.read_from = first;
        }
        let &id = self.given.get(&storage)?.iter().find(|&&id| id < reader)?;
        self.rank.samples(id..reader).next().map(|(_, samples)| samples.indices)
    }
}

/// The batches that loaders gave after an event, in order.
pub fn given_after(rank: &Rank, event: EventId) -> impl Iterator<Item = Samples> {
    rank.samples(event..EventId(event.0.saturating_add(MOST_EVENTS_TO_LOADER))).map(|(_, samples)| samples)
}
