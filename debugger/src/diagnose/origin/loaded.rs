//! Which storages are batches that a data loader gave, and of which samples.

use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

/// A program may fetch a batch long before it uses it, and a worker's may arrive long before the loader gives it.
const MOST_PASSES_TO_LOADER: usize = 128;
/// Bounds the time that the search takes where passes are long.
const MOST_EVENTS_TO_LOADER: u64 = 400_000;

pub struct Loaded<'r> {
    rank: &'r Rank,
    /// For each storage, the event at which it was given.
    given: FxHashMap<EventId, EventId>,
}

impl<'r> Loaded<'r> {
    pub fn around(rank: &'r Rank, event: EventId) -> Loaded<'r> {
        let passes = rank.steps.passes();
        let own = passes.partition_point(|it| it.pass.end_event <= event);
        let first = own.checked_sub(MOST_PASSES_TO_LOADER).map_or(EventId(0), |at| passes[at].pass.first_event);
        let end_of = |at: usize| passes.get(at).map_or(rank.end_event(), |it| it.pass.end_event);
        let near = first.max(EventId(event.0.saturating_sub(MOST_EVENTS_TO_LOADER)))
            ..end_of(own + MOST_PASSES_TO_LOADER).min(EventId(event.0.saturating_add(MOST_EVENTS_TO_LOADER)));
        let mut given = FxHashMap::default();
        for (id, samples) in rank.samples(near) {
            for storage in samples.storages {
                // A storage that is filled again holds the last batch up to the end of this pass.
                let known = given.entry(storage).or_insert(id);
                if id < end_of(own) {
                    *known = id;
                }
            }
        }
        Loaded { rank, given }
    }

    /// The places in the data set of a storage's rows.
    pub fn indices(&self, storage: EventId) -> Option<Vec<u64>> {
        let id = *self.given.get(&storage)?;
        self.rank.samples(id..EventId(id.0.saturating_add(1))).next().map(|(_, samples)| samples.indices)
    }
}
