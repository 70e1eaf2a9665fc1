//! Which storages are batches that a data loader gave, and of which samples.

use crate::Node;
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

/// A program may fetch a batch long before it uses it, and a worker's may arrive long before the loader gives it.
const MOST_PASSES_TO_LOADER: usize = 128;
/// Bounds the time that the search takes where passes are long.
const MOST_EVENTS_TO_LOADER: u64 = 400_000;

pub struct Loaded<'r> {
    rank: &'r Rank,
    /// For each storage, the events at which it was given. A loader may fill the same one again.
    given: FxHashMap<EventId, Vec<EventId>>,
}

impl<'r> Loaded<'r> {
    pub fn around(rank: &'r Rank, event: EventId) -> Loaded<'r> {
        let passes = rank.steps.passes();
        let own = passes.partition_point(|it| it.pass.end_event <= event);
        let first = own.checked_sub(MOST_PASSES_TO_LOADER).map_or(EventId(0), |at| passes[at].pass.first_event);
        let end = passes.get(own + MOST_PASSES_TO_LOADER).map_or(rank.end_event(), |it| it.pass.end_event);
        let near = first.max(EventId(event.0.saturating_sub(MOST_EVENTS_TO_LOADER)))
            ..end.min(EventId(event.0.saturating_add(MOST_EVENTS_TO_LOADER)));
        let mut given: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (id, samples) in rank.samples(near) {
            samples.storages.into_iter().for_each(|storage| given.entry(storage).or_default().push(id));
        }
        Loaded { rank, given }
    }

    /// The places in the data set of the rows that a storage has when a node reads it, or has filled it anew.
    pub fn indices(&self, storage: EventId, node: &Node) -> Option<Vec<u64>> {
        let given = self.given.get(&storage)?;
        let earlier = given.partition_point(|&id| id < node.id);
        let reads = node.inputs.iter().any(|input| input.tensor.storage == storage && input.access.reads());
        let id = *given.get(earlier.saturating_sub(reads.into())).or(given.last())?;
        self.rank.samples(id..EventId(id.0.saturating_add(1))).next().map(|(_, samples)| samples.indices)
    }
}
