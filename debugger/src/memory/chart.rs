//! Live bytes by kind, over the run and over one step.
//!
//! Each column is its range of events at the moment of its peak, so no peak falls between two samples.

use super::{Allocation, Change, Device, Inventory, Kind, total};
use gradtape_recorder::format::{Census, EventId, Pass};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

const MOST_COLUMNS: usize = 400;
const MOST_CHECKPOINTS: usize = 16;
/// For the run's chart. They take about half a second.
const MOST_EVENTS_READ: u64 = 1 << 19;

/// Bytes of each kind, in the order of [`Kind::ALL`].
pub type Levels = [u64; Kind::ALL.len()];

impl Kind {
    /// From what lives longest to what lives least, as a chart stacks them.
    pub const ALL: [Kind; 6] =
        [Kind::Parameter, Kind::OptimizerState, Kind::Gradient, Kind::Data, Kind::Activation, Kind::Temporary];

    pub fn index(self) -> usize {
        Kind::ALL.iter().position(|&kind| kind == self).unwrap_or(0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Column {
    pub events: Range<EventId>,
    /// The event that reached the peak.
    pub at: EventId,
    pub levels: Levels,
    /// In place of those where its events were not read: the bytes that outlast the pass, and the rest.
    pub unread: [u64; 2],
}

impl Column {
    /// From the bottom up.
    pub fn bands(&self) -> impl Iterator<Item = u64> {
        self.levels.into_iter().chain(self.unread)
    }

    pub fn bytes(&self) -> u64 {
        total(self.bands())
    }

    fn of_summary(passes: &[&Pass], device: Device) -> Column {
        let usages = passes.iter().flat_map(|pass| pass.memory.iter().map(move |usage| (pass, usage)));
        let highest = usages.filter(|(_, usage)| usage.device == device).max_by_key(|(_, usage)| usage.peak_bytes);
        let (at, unread) = highest.map_or((passes[0].first_event, [0; 2]), |(pass, usage)| {
            (pass.first_event, [usage.end_bytes, usage.peak_bytes.saturating_sub(usage.end_bytes)])
        });
        Column { events: events_of(passes), at, levels: Levels::default(), unread }
    }
}

fn events_of(passes: &[&Pass]) -> Range<EventId> {
    passes[0].first_event..passes[passes.len() - 1].end_event
}

#[derive(Default)]
pub struct Chart {
    pub rank: u32,
    pub devices: BTreeMap<Device, Vec<Column>>,
    /// Whether no event was missing, so that nothing alive is left out.
    pub is_whole: bool,
    /// From which an inventory can begin again.
    checkpoints: Vec<Census>,
}

/// One step's chart, and what it takes to say what was alive at any of its events.
pub struct StepMemory {
    pub chart: Chart,
    pub(super) start: Census,
    /// A kind is sure only in hindsight.
    pub(super) kinds: FxHashMap<EventId, Kind>,
}

/// One device's columns so far. An allocation is added when it ends, to all columns whose moment it lived through.
#[derive(Default)]
struct Sampler {
    moments: Vec<EventId>,
    peak_bytes: u64,
    /// For each finished column, what begins and ends to count there.
    changes: Vec<[i128; Kind::ALL.len()]>,
    /// What has ended since the latest column's peak, and counts in it unless a higher one comes.
    latest: [i128; Kind::ALL.len()],
}

impl Sampler {
    fn begin_column(&mut self, at: EventId, live_bytes: u64) {
        self.changes.resize(self.moments.len() + 2, Default::default());
        if let Some(last) = self.moments.len().checked_sub(1) {
            for (kind, bytes) in std::mem::take(&mut self.latest).into_iter().enumerate() {
                self.changes[last][kind] += bytes;
                self.changes[last + 1][kind] -= bytes;
            }
        }
        self.moments.push(at);
        self.peak_bytes = live_bytes;
    }

    fn rise(&mut self, at: EventId, live_bytes: u64) {
        if let Some(moment) = self.moments.last_mut().filter(|_| live_bytes > self.peak_bytes) {
            (*moment, self.peak_bytes, self.latest) = (at, live_bytes, Default::default());
        }
    }

    fn count(&mut self, allocation: &Allocation, kind: Kind) {
        let first = self.moments.partition_point(|&moment| moment < allocation.born);
        let Some(last) = self.moments.len().checked_sub(1).filter(|&last| first <= last) else { return };
        let (kind, bytes) = (kind.index(), i128::from(allocation.bytes));
        self.changes[first][kind] += bytes;
        self.changes[last][kind] -= bytes;
        self.latest[kind] += bytes;
    }

    fn finish(mut self, ranges: &[Range<EventId>]) -> Vec<Column> {
        self.begin_column(EventId(u64::MAX), 0);
        let mut sums = [0; Kind::ALL.len()];
        let columns = ranges.iter().zip(&self.moments).zip(&self.changes).map(|((events, &at), change)| {
            sums.iter_mut().zip(change).for_each(|(sum, change)| *sum += change);
            let levels = sums.map(|sum| u64::try_from(sum).unwrap_or(u64::MAX));
            Column { events: events.clone(), at, levels, unread: [0; 2] }
        });
        columns.collect()
    }
}

/// `between` is called before each range, and says whether to go on. `ended` gets each allocation's final kind.
fn sample(
    mut inventory: Inventory,
    rank: &Rank,
    ranges: &[Range<EventId>],
    mut between: impl FnMut(usize, &Inventory) -> bool,
    mut ended: impl FnMut(EventId, Kind),
) -> Chart {
    let mut samplers: BTreeMap<Device, Sampler> = inventory.devices().map(|it| (it, Sampler::default())).collect();
    let before = |events: &Range<EventId>| EventId(events.start.0.saturating_sub(1));
    let mut count = |sampler: &mut Sampler, allocation: &Allocation| {
        let kind = allocation.kind(rank);
        sampler.count(allocation, kind);
        ended(allocation.id, kind);
    };
    for (index, events) in ranges.iter().enumerate() {
        if !between(index, &inventory) {
            return Chart::default();
        }
        for (&device, sampler) in &mut samplers {
            sampler.begin_column(before(events), inventory.live_bytes(device));
        }
        inventory.advance(events.end, |inventory, at, change| match change {
            Change::Allocated(new) => {
                let sampler = samplers.entry(new.device).or_default();
                ranges[sampler.moments.len()..=index].iter().for_each(|it| sampler.begin_column(before(it), 0));
                sampler.rise(at, inventory.live_bytes(new.device));
            }
            Change::Freed(old) => count(samplers.entry(old.device).or_default(), old),
            _ => {}
        });
    }
    inventory.live().for_each(|alive| count(samplers.entry(alive.device).or_default(), alive));
    let devices = samplers.into_iter().map(|(device, sampler)| (device, sampler.finish(ranges))).collect();
    Chart { rank: rank.number, devices, is_whole: inventory.is_whole(), checkpoints: Vec::new() }
}

impl Chart {
    /// A column for each of the first `passes`, or for each few. Kinds are known only from events, which are read for as
    /// many of the last columns as can be read quickly. The others come from the summary.
    ///
    /// `progress` gets the share that is done, and says whether to go on.
    pub fn of_run(rank: &Rank, passes: usize, mut progress: impl FnMut(f32) -> bool) -> Chart {
        let passes = Vec::from_iter(rank.steps.passes().iter().take(passes).map(|numbered| &numbered.pass));
        let shares = Vec::from_iter(passes.chunks(passes.len().div_ceil(MOST_COLUMNS).max(1)));
        let end = passes.last().map_or(EventId(0), |last| last.end_event);
        let recent = EventId(end.0.saturating_sub(MOST_EVENTS_READ));
        let inventory = match recent {
            EventId(0) => Some(Inventory::new(rank)),
            _ => rank.censuses(recent..end).next().map(|census| Inventory::starting_from(rank, Some(&census))),
        };
        let start = inventory.as_ref().map_or(end, Inventory::position);
        // A report's events begin at any point of a pass.
        let is_unread = |own: Range<EventId>| own.end <= start || (recent.0 > 0 && own.start < start);
        let unread = shares.iter().take_while(|few| is_unread(events_of(few))).count();
        let ranges = Vec::from_iter(shares[unread..].iter().map(|few| events_of(few)));
        let (mut chart, mut checkpoints) =
            (Chart { rank: rank.number, is_whole: true, ..Chart::default() }, Vec::new());
        if let Some((mut inventory, first)) = inventory.zip(ranges.first()) {
            inventory.advance(first.start, |_, _, _| {});
            let between = |index: usize, inventory: &Inventory| {
                if index.is_multiple_of(ranges.len().div_ceil(MOST_CHECKPOINTS)) {
                    checkpoints.push(inventory.census());
                }
                progress(index as f32 / ranges.len() as f32)
            };
            chart = sample(inventory, rank, &ranges, between, |_, _| {});
        }
        for usage in passes.iter().flat_map(|pass| &pass.memory) {
            chart.devices.entry(usage.device).or_default();
        }
        // Where the ops were rotated out, the inventory only repeats what it last knew.
        let is_gone = |own: &Range<EventId>| rank.rotated_events().any(|it| it.start <= own.start && own.end <= it.end);
        for (&device, columns) in &mut chart.devices {
            let mut read = std::mem::take(columns).into_iter();
            *columns = Vec::from_iter(shares.iter().enumerate().map(|(index, few)| {
                let own = (index >= unread).then(|| read.next()).flatten();
                own.filter(|it| !is_gone(&it.events)).unwrap_or_else(|| Column::of_summary(few, device))
            }));
        }
        Chart { checkpoints, ..chart }
    }

    /// The device that reached the most.
    pub fn fullest(&self) -> Option<Device> {
        let peak = |columns: &[Column]| columns.iter().map(Column::bytes).max();
        self.devices.iter().max_by_key(|(_, columns)| peak(columns)).map(|(device, _)| *device)
    }
}

impl StepMemory {
    /// A closer look at some of a run's events. The run's chart, if it is there yet, saves reading up to them.
    pub fn of(rank: &Rank, events: Range<EventId>, run: Option<&Chart>) -> StepMemory {
        let checkpoint = run.and_then(|run| run.checkpoints.iter().rfind(|census| census.before <= events.start));
        let mut inventory =
            checkpoint.map_or_else(|| Inventory::at(rank, events.start), |it| Inventory::starting_from(rank, Some(it)));
        inventory.advance(events.start, |_, _, _| {});
        let (first, length) = (inventory.position().0, events.end.0.saturating_sub(inventory.position().0));
        let count = length.min(MOST_COLUMNS as u64);
        let bound = |index: u64| EventId(first + (u128::from(index) * u128::from(length) / u128::from(count)) as u64);
        let ranges: Vec<_> = (0..count).map(|index| bound(index)..bound(index + 1)).collect();
        let (start, mut kinds) = (inventory.census(), FxHashMap::default());
        let chart = sample(inventory, rank, &ranges, |_, _| true, |id, kind| _ = kinds.insert(id, kind));
        StepMemory { chart, start, kinds }
    }
}
