//! One process's share of one attempt.

use super::chunks::{Chunk, Entry, Index};
use super::records::Records;
use super::skipped::Reason;
use super::{Regions, Steps};
use crate::format::*;
use crate::lock::Mutex;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, OnceLock};

const CACHED_EVENT_CHUNKS: usize = 6;
/// Leaves room for a report to number its own events after those of any forged trace.
const MOST_EVENTS: u64 = 1 << 62;
const EVENT_BATCH: usize = 2048;

/// A range of events that can be replayed.
#[derive(Clone, Debug)]
pub struct Keyframe {
    pub events: Range<EventId>,
    pub reason: String,
    pub settings: Facts,
    /// A replay can run on past `events`, and up to this one.
    pub runs_on_to: Option<EventId>,
    records: Range<u64>,
    is_spare: bool,
}

impl Keyframe {
    fn is_open(&self) -> bool {
        self.records.end == u64::MAX
    }

    /// Whether the trace breaks off before it was all written.
    pub fn is_unfinished(&self) -> bool {
        self.is_open() || self.is_spare
    }
}

/// Records that should be in the trace and are not.
#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    pub stream: Stream,
    pub ids: Range<u64>,
    /// Rotation or a report left them out on purpose.
    pub rotated: bool,
    /// They are there, and cannot be decoded.
    pub undecodable: bool,
}

/// Each event is decoded when it is first asked for.
struct EventChunk {
    first: u64,
    records: Records,
    decoded: Vec<OnceLock<Option<Arc<Event>>>>,
}

impl EventChunk {
    fn get(&self, index: usize) -> Option<(EventId, Arc<Event>)> {
        let id = EventId(self.first.checked_add(index as u64)?);
        let decode = || {
            let mut event: Event = self.records.decode(index)?;
            event.make_absolute(id);
            Some(Arc::new(event))
        };
        Some((id, self.decoded[index].get_or_init(decode).clone()?))
    }
}

type ChunksOfRank = (u32, Vec<Chunk>);

pub struct Rank {
    pub attempt: u32,
    pub number: u32,
    pub names: Names,
    pub start: Start,
    pub environment: Facts,
    pub steps: Steps,
    pub keyframes: Vec<Keyframe>,
    pub regions: Regions,
    /// The summary's other records, in order.
    pub summary: Vec<Summary>,
    /// `None` while the run goes on, or if it was killed.
    pub end: Option<End>,
    pub(crate) run: u64,
    /// The chunks of the attempt's ranks, if it has several, and those ranks once they have been asked for.
    pub(super) peers: (Arc<Vec<ChunksOfRank>>, OnceLock<Vec<Rank>>),
    /// Set if this is a report.
    pub report: Option<Report>,
    streams: [Index; 5],
    censuses: Index,
    /// The records in streams that a later release added.
    in_unknown_streams: u64,
    /// While someone is watching, the events that are asked for one by one.
    consulted: Mutex<Option<BTreeSet<EventId>>>,
    /// Ops that have been given their statistics after the fact.
    completed: OnceLock<BTreeMap<EventId, Arc<Event>>>,
    /// Most recently used first.
    cached_events: Mutex<VecDeque<Arc<EventChunk>>>,
    cached_blocks: Mutex<(u64, Vec<Option<Block>>)>,
}

/// For a large model each takes a good part of a second, so two threads share them.
fn names_and_summary(names: &Index, summary: &Index) -> (Names, Vec<Summary>) {
    let read_summary = || Vec::from_iter(summary.records(0..u64::MAX).map(|(_, record)| record));
    std::thread::scope(|scope| {
        let (other, mut known) = (std::thread::Builder::new().spawn_scoped(scope, read_summary), Names::default());
        names.records(0..u32::MAX.into()).for_each(|(id, name)| known.insert(NameId(id as u32), name));
        let joined = other.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        (known, joined.unwrap_or_else(|_| read_summary()))
    })
}

impl Rank {
    pub(super) fn load(attempt: u32, number: u32, chunks: &[Chunk]) -> Rank {
        // A chunk of another run can only be a stray copy, or bytes inside a tensor that look like one.
        let run = chunks.first().map(|chunk| chunk.header.run);
        let own = chunks.iter().filter(|chunk| Some(chunk.header.run) == run);
        let index = |stream| Index::new(own.clone().filter(|chunk| chunk.header.stream() == Some(stream)));
        let streams = Stream::ALL.map(index);
        let unknown = own.clone().filter(|chunk| chunk.header.stream().is_none());
        let mut rank = Rank {
            attempt,
            number,
            names: Names::default(),
            start: Start::default(),
            environment: Facts::new(),
            steps: Steps::default(),
            keyframes: Vec::new(),
            regions: Regions::default(),
            summary: Vec::new(),
            end: None,
            run: run.unwrap_or(0),
            peers: Default::default(),
            report: None,
            streams: Default::default(),
            censuses: index(Stream::Censuses),
            in_unknown_streams: unknown.map(|chunk| u64::from(chunk.header.count)).sum(),
            consulted: Mutex::default(),
            completed: OnceLock::new(),
            cached_events: Mutex::default(),
            cached_blocks: Mutex::default(),
        };
        let summary;
        (rank.names, summary) = names_and_summary(&streams[Stream::Names as usize], &streams[Stream::Summary as usize]);
        let end_event = EventId(streams[Stream::Events as usize].end());
        let (mut passes, mut first_running_on) = (Vec::new(), 0);
        for record in summary {
            match record {
                Summary::Start(start) => rank.start = start,
                Summary::Environment(facts) => rank.environment.extend(facts),
                Summary::Pass(pass) => passes.push(pass),
                Summary::KeyframeStart(KeyframeStart { first_event, first_record, reason, settings, spare }) => {
                    rank.end_keyframe(first_event, first_record, None);
                    rank.keyframes.pop_if(|last| last.is_spare);
                    let (events, records) = (first_event..end_event, first_record..u64::MAX);
                    rank.keyframes.push(Keyframe {
                        events,
                        reason,
                        settings,
                        runs_on_to: None,
                        records,
                        is_spare: spare,
                    });
                }
                Summary::KeyframeEnd { end_event: own_end, end_record, runs_on } => {
                    rank.end_keyframe(own_end, end_record, runs_on.then_some(end_event));
                }
                Summary::RunOnEnd { end_event, .. } => {
                    let running_on = rank.keyframes.get_mut(first_running_on..).unwrap_or_default();
                    running_on.iter_mut().flat_map(|keyframe| &mut keyframe.runs_on_to).for_each(|to| *to = end_event);
                    // One that is still open may yet run on by itself.
                    first_running_on += running_on.iter().take_while(|keyframe| !keyframe.is_open()).count();
                    rank.summary.push(record);
                }
                Summary::Report(report) => rank.report = Some(report),
                Summary::End(end) => rank.end = Some(end),
                other => rank.summary.push(other),
            }
        }
        (rank.streams, rank.regions) = (streams, Regions::new(&rank.summary));
        rank.forget_rotated_keyframes();
        rank.steps = Steps::new(passes, rank.end_event());
        rank.steps.reproducer = rank.reproducer().map(|reproducer| (reproducer.first_event, reproducer.step));
        rank
    }

    fn end_keyframe(&mut self, end_event: EventId, end_record: u64, runs_on_to: Option<EventId>) {
        if let Some(open) = self.keyframes.last_mut().filter(|last| last.is_open()) {
            (open.events.end, open.records.end, open.runs_on_to) = (end_event, end_record, runs_on_to);
        }
    }

    fn forget_rotated_keyframes(&mut self) {
        let [_, blocks, records, events, _] = &self.streams;
        let lacks_block = |record: KeyframeRecord| {
            record.blocks().iter().any(|&id| blocks.first_rotated(id..id.saturating_add(1)).is_some())
        };
        let all = (!blocks.rotated.is_empty()).then(|| records.records(0..u64::MAX)).into_iter().flatten();
        let lacking: Vec<_> = all.filter_map(|(id, record)| lacks_block(record).then_some(id)).collect();
        self.keyframes.retain(|keyframe| {
            let next_lacking = lacking.get(lacking.partition_point(|&id| id < keyframe.records.start));
            events.first_rotated(keyframe.events.start.0..keyframe.events.end.0).is_none()
                && records.first_rotated(keyframe.records.clone()).is_none()
                && next_lacking.is_none_or(|&id| id >= keyframe.records.end)
        });
        for keyframe in &mut self.keyframes {
            let first_gone = events.first_rotated(keyframe.events.end.0..u64::MAX).unwrap_or(u64::MAX);
            keyframe.runs_on_to = keyframe.runs_on_to.map(|to| to.min(EventId(first_gone)));
        }
    }

    /// The events that rotation deleted, in order.
    pub fn rotated_events(&self) -> impl DoubleEndedIterator<Item = Range<EventId>> {
        self.stream(Stream::Events).rotated.iter().map(|ids| EventId(ids.start)..EventId(ids.end))
    }

    /// Whether rotation deleted any of these.
    pub fn is_rotated(&self, events: Range<EventId>) -> bool {
        self.stream(Stream::Events).first_rotated(events.start.0..events.end.0).is_some()
    }

    /// The censuses that were taken before these events, in order. Each is read when the iterator reaches it.
    pub fn censuses(&self, events: Range<EventId>) -> impl DoubleEndedIterator<Item = Census> {
        let own = self.censuses.overlapping(events.start.0..events.end.0).iter();
        let of_report = self.summary.iter().filter_map(move |record| match record {
            Summary::Census(census) if events.contains(&census.before) => Some(census.clone()),
            _ => None,
        });
        own.filter_map(|entry| entry.records()?.pop()?).chain(of_report)
    }

    /// The latest keyframe that runs on through these events, extended to their end.
    pub fn running_on_through(&self, events: Range<EventId>) -> Option<Keyframe> {
        let begun = &self.keyframes[..self.keyframes.partition_point(|keyframe| keyframe.events.start <= events.start)];
        let from = begun.iter().rfind(|keyframe| keyframe.runs_on_to.is_some())?;
        // A keyframe's records follow those that are fed to the events before it.
        let later = self.keyframes[begun.len()..].iter().find(|keyframe| keyframe.events.start >= events.end);
        let records = from.records.start..later.map_or(u64::MAX, |later| later.records.start);
        let reaches = from.runs_on_to >= Some(events.end) && from.events.start < events.end;
        let reaches = reaches && self.stream(Stream::Keyframes).first_rotated(records.clone()).is_none();
        reaches.then(|| Keyframe { events: from.events.start..events.end, records, ..from.clone() })
    }

    fn stream(&self, stream: Stream) -> &Index {
        &self.streams[stream as usize]
    }

    /// Whether the writer closed it, having recorded to the end.
    pub fn is_complete(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.gave_up.is_none())
    }

    /// The first word of how its process ended, if that was not well.
    pub fn exit(&self) -> Option<&Exit> {
        self.summary.iter().find_map(|record| if let Summary::Exit(exit) = record { Some(exit) } else { None })
    }

    /// A process that began alone has none, though it may have started other ranks later, as Lightning's does.
    pub fn launch(&self) -> Option<&String> {
        self.environment.get("launch")
    }

    pub fn is_launched_with(&self, other: &Rank) -> bool {
        self.launch().zip(other.launch()).is_none_or(|(own, others)| own == others)
    }

    /// Another rank of its attempt.
    pub fn peer(&self, number: u32) -> Option<&Rank> {
        let (all, loaded) = &self.peers;
        let load = || all.iter().map(|(number, chunks)| Rank::load(self.attempt, *number, chunks)).collect();
        loaded.get_or_init(load).iter().find(|rank| rank.number == number && rank.is_launched_with(self))
    }

    pub(crate) fn summary_end(&self) -> u64 {
        self.stream(Stream::Summary).end()
    }

    pub fn reproducer(&self) -> Option<&Reproducer> {
        self.report.as_ref()?.reproducer.as_ref()
    }

    /// Of the run's own events, which a report's reproducer follows.
    pub fn end_event(&self) -> EventId {
        let end = self.reproducer().map_or(self.stream(Stream::Events).end(), |reproducer| reproducer.first_event.0);
        EventId(end.min(MOST_EVENTS))
    }

    /// The program's ops, including any that have since been lost or rotated out.
    pub fn op_count(&self) -> u64 {
        let Some(last) = self.steps.passes().last().map(|numbered| &numbered.pass) else { return 0 };
        if self.end.is_some() || last.update.is_some() {
            return last.ops_so_far;
        }
        let before = self.steps.passes().iter().nth_back(1).map_or(0, |numbered| numbered.pass.ops_so_far);
        let is_program_op = |op: &Op| self.names.site_op(op.site).is_none_or(|def| !def.is_observation());
        let events = self.ops(last.first_event..last.end_event);
        before.saturating_add(
            events.filter(|(_, event)| matches!(&**event, Event::Op(op) if is_program_op(op))).count() as u64,
        )
    }

    /// The lock is not held while a chunk is unpacked, so that one thread's reading does not hold up another's.
    fn event_chunk(&self, entry: &Entry) -> Arc<EventChunk> {
        let first = entry.ids.start;
        let cached = self.cached_events.lock().iter().find(|chunk| chunk.first == first).cloned();
        let chunk = cached.unwrap_or_else(|| {
            let records = entry.unpack().unwrap_or_default();
            Arc::new(EventChunk { first, decoded: vec![OnceLock::new(); records.len()], records })
        });
        let mut cache = self.cached_events.lock();
        cache.retain(|other| other.first != first);
        cache.push_front(Arc::clone(&chunk));
        cache.truncate(CACHED_EVENT_CHUNKS);
        chunk
    }

    fn events_where(
        &self,
        range: Range<EventId>,
        is_wanted: impl Fn(&Records, usize) -> bool + Copy,
    ) -> impl DoubleEndedIterator<Item = (EventId, Arc<Event>)> {
        self.stream(Stream::Events).overlapping(range.start.0..range.end.0).iter().flat_map(move |entry| {
            let chunk = self.event_chunk(entry);
            let index = |id: EventId| id.0.saturating_sub(chunk.first).min(chunk.records.len() as u64) as usize;
            (index(range.start)..index(range.end))
                .filter_map(move |index| is_wanted(&chunk.records, index).then(|| chunk.get(index))?)
                .map(|(id, event)| (id, self.completed.get().and_then(|ops| ops.get(&id)).cloned().unwrap_or(event)))
        })
    }

    /// From now on, these ops stand in for the recorded ones. Only the first call does anything.
    pub fn complete_ops(&self, work: impl FnOnce() -> BTreeMap<EventId, Arc<Event>>) {
        self.completed.get_or_init(work);
    }

    /// The events in a range that can be read. They are decoded as the iterator reaches them.
    pub fn events(&self, range: Range<EventId>) -> impl DoubleEndedIterator<Item = (EventId, Arc<Event>)> {
        self.events_where(range, |_, _| true)
    }

    /// Visits the same in order. Another thread decodes a long range meanwhile.
    pub fn for_each_event(&self, range: Range<EventId>, mut visit: impl FnMut(EventId, Arc<Event>)) {
        std::thread::scope(|scope| {
            let (sender, batches) = sync_channel::<Vec<_>>(4);
            let mut events = self.events(range.clone());
            let decode = move || {
                let batches = std::iter::repeat_with(|| events.by_ref().take(EVENT_BATCH).collect::<Vec<_>>());
                batches.take_while(|batch| !batch.is_empty()).try_for_each(|batch| sender.send(batch))
            };
            let is_long = range.end.0.saturating_sub(range.start.0) > 16 * EVENT_BATCH as u64;
            if is_long && std::thread::Builder::new().spawn_scoped(scope, decode).is_ok() {
                batches.into_iter().flatten().for_each(|(id, event)| visit(id, event));
            } else {
                self.events(range).for_each(|(id, event)| visit(id, event));
            }
        });
    }

    /// Those of them that are ops, without the cost of decoding the rest.
    pub fn ops(&self, range: Range<EventId>) -> impl DoubleEndedIterator<Item = (EventId, Arc<Event>)> {
        let likely = self.events_where(range, |records, index| records.may_be(index, "op"));
        likely.filter(|(_, event)| matches!(**event, Event::Op(_)))
    }

    /// Likewise the batches of data loaders.
    pub fn samples(&self, range: Range<EventId>) -> impl DoubleEndedIterator<Item = (EventId, Samples)> {
        let likely = self.events_where(range, |records, index| records.may_be(index, "samples"));
        likely.filter_map(|(id, event)| if let Event::Samples(it) = &*event { Some((id, it.clone())) } else { None })
    }

    /// Gives the events that `work` asks for by their ids, and not those that it only passes in a range.
    pub fn consulted_by(&self, work: impl FnOnce()) -> BTreeSet<EventId> {
        *self.consulted.lock() = Some(BTreeSet::new());
        work();
        self.consulted.lock().take().unwrap_or_default()
    }

    pub fn event(&self, id: EventId) -> Option<Arc<Event>> {
        self.consulted.lock().iter_mut().for_each(|ids| _ = ids.insert(id));
        self.events(id..EventId(id.0.saturating_add(1))).next().map(|(_, event)| event)
    }

    pub fn keyframe_records(&self, keyframe: &Keyframe) -> impl Iterator<Item = KeyframeRecord> {
        self.stream(Stream::Keyframes).records(keyframe.records.clone()).map(|(_, record)| record)
    }

    /// Whether anything that the keyframe needs is known to be missing, its blocks aside.
    pub fn lacks_part_of(&self, keyframe: &Keyframe) -> bool {
        self.gaps().iter().any(|gap| {
            let needed = match gap.stream {
                Stream::Events => keyframe.events.start.0..keyframe.events.end.0,
                Stream::Keyframes => keyframe.records.clone(),
                _ => return false,
            };
            gap.ids.start < needed.end && needed.start < gap.ids.end
        })
    }

    /// `None` if the block is missing or damaged.
    pub fn block(&self, id: u64) -> Option<Vec<u8>> {
        let entry = self.stream(Stream::Blocks).overlapping(id..id.saturating_add(1)).first()?;
        let mut cache = self.cached_blocks.lock();
        if cache.0 != entry.ids.start || cache.1.is_empty() {
            *cache = (entry.ids.start, entry.records()?);
        }
        cache.1.get((id - entry.ids.start) as usize)?.as_ref().map(|block| block.0.clone())
    }

    /// Checks every chunk's checksum, so that [`Rank::gaps`] is exact, and describes the copies that fail.
    pub fn verify(&self, mut read_bytes: impl FnMut(u64)) -> Vec<String> {
        let mut damaged = Vec::new();
        for entry in self.streams.iter().chain([&self.censuses]).flat_map(|index| index.overlapping(0..u64::MAX)) {
            let (bytes, bad) = entry.verify();
            read_bytes(bytes);
            damaged.extend(bad.iter().map(|chunk| match chunk.source.path().and_then(|path| path.file_name()) {
                Some(name) => {
                    let start = chunk.payload - chunk::HEADER_BYTES as u64;
                    format!("the chunk at byte {start} of {} is damaged", name.display())
                }
                None => format!("a chunk of {} is damaged", chunk.header.stream().map_or("records", Stream::name)),
            }));
        }
        damaged
    }

    /// Decodes all that is otherwise decoded on demand, but for tensors' values, so that [`Rank::gaps`] has what fails.
    pub fn decode_all(&self) {
        self.stream(Stream::Events).overlapping(0..u64::MAX).iter().for_each(Entry::decode_all::<Event>);
        self.stream(Stream::Keyframes).overlapping(0..u64::MAX).iter().for_each(Entry::decode_all::<KeyframeRecord>);
        self.censuses.overlapping(0..u64::MAX).iter().for_each(Entry::decode_all::<Census>);
    }

    /// How many records have been met of each kind that a later release added. They are left out, and are no damage.
    pub fn unknown_kinds(&self) -> BTreeMap<&str, u64> {
        let mut kinds = BTreeMap::from_iter((self.in_unknown_streams > 0).then_some(("...", self.in_unknown_streams)));
        for (kind, count) in self.streams.iter().flat_map(Index::unknown_kinds) {
            *kinds.entry(kind).or_default() += count;
        }
        kinds
    }

    /// Whether an event is of such a kind.
    pub fn is_unknown(&self, id: EventId) -> bool {
        self.stream(Stream::Events).overlapping(id.0..id.0.saturating_add(1)).iter().any(|entry| {
            let (chunk, index) = (self.event_chunk(entry), (id.0 - entry.ids.start) as usize);
            index < chunk.records.len() && matches!(chunk.records.try_decode::<Event>(index), Err(Reason::Unknown(_)))
        })
    }

    /// What is missing. A damaged chunk or record counts once something has tried to read it.
    pub fn gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        for stream in Stream::ALL {
            let stated = self.end.as_ref().and_then(|end| end.records.get(stream.name()).copied());
            let in_passes =
                self.steps.passes().last().filter(|_| stream == Stream::Events).map(|last| last.pass.end_event.0);
            let mut dropped: Vec<_> = (self.summary.iter())
                .filter_map(|record| match record {
                    Summary::Dropped { stream: name, first, end } if name == stream.name() => Some(*first..*end),
                    _ => None,
                })
                .chain(self.stream(stream).rotated.iter().cloned())
                .collect();
            dropped.sort_by_key(|ids| ids.start);
            for ids in self.stream(stream).missing(stated.max(in_passes).unwrap_or(0)) {
                let explained_to =
                    dropped.iter().fold(ids.start, |to, next| if next.start <= to { to.max(next.end) } else { to });
                gaps.push(Gap { stream, rotated: explained_to >= ids.end, undecodable: false, ids });
            }
        }
        for (stream, index) in Stream::ALL.into_iter().zip(&self.streams).chain([(Stream::Censuses, &self.censuses)]) {
            let ranges = index.undecodable(self.report.is_some());
            gaps.extend(ranges.map(|ids| Gap { stream, ids, rotated: false, undecodable: true }));
        }
        gaps
    }
}
