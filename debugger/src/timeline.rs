//! A run at a glance: loss, gradient norm and memory over its passes, and what the trace has kept of them.

use gradtape_recorder::format::{EventId, Pass, Stream};
use gradtape_recorder::read::{Keyframe, Rank};
use std::ops::Range;

/// The values of one measure in some passes. Both ends are kept, so that a spike of one step survives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    /// The least and the greatest of the finite ones.
    pub finite: Option<[f64; 2]>,
    pub non_finite: Option<f64>,
}

impl Extent {
    /// The one to tell of.
    pub fn worst(&self) -> Option<f64> {
        self.non_finite.or(self.finite.map(|[_, high]| high))
    }

    fn add(&mut self, value: f64) {
        match value.is_finite() {
            true => self.finite = Some(self.finite.map_or([value; 2], |[low, high]| [low.min(value), high.max(value)])),
            false => self.non_finite = Some(value),
        }
    }
}

/// The names of a [`Bucket`]'s measures.
pub const MEASURES: [&str; 3] = ["Loss", "Gradient norm", "Memory"];
const MEMORY: usize = 2;

/// The value of the measure at this index.
pub fn in_units(measure: usize, value: f64) -> String {
    if measure == MEMORY { bytesize::ByteSize(value as u64).to_string() } else { crate::words::number(value) }
}

/// Maps values to heights. It is logarithmic where they span orders of magnitude.
pub struct Scale {
    pub ends: [f64; 2],
    pub is_log: bool,
}

impl Scale {
    pub fn over(values: impl Iterator<Item = f64>) -> Option<Scale> {
        let [low, high] = values.map(|value| [value; 2]).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])?;
        Some(Scale { ends: [low, high], is_log: low > 0.0 && high / low > 100.0 })
    }

    pub fn of_measure(buckets: &[Bucket], measure: usize) -> Option<Scale> {
        let from_zero = (measure == MEMORY).then_some(0.0);
        Scale::over(buckets.iter().flat_map(|bucket| bucket.measures[measure].finite).flatten().chain(from_zero))
    }

    /// From 0 at the low end to 1 at the high one.
    pub fn share(&self, value: f64) -> f32 {
        let [low, high, value] =
            [self.ends[0], self.ends[1], value].map(|it| if self.is_log { it.ln() } else { it / 2.0 });
        if high > low { ((value - low) / (high - low)) as f32 } else { 0.5 }
    }
}

/// Consecutive passes, as indices into [`Steps::passes`](gradtape_recorder::read::Steps::passes).
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    pub passes: Range<usize>,
    /// Loss, gradient norm, and the most bytes on any one device.
    pub measures: [Extent; 3],
    /// The trace still has some of their ops.
    pub is_retained: bool,
    pub has_keyframe: bool,
    /// A gradient scaler skipped an update.
    pub has_skip: bool,
}

fn measure(measures: &mut [Extent; 3], pass: &Pass) {
    let bytes = pass.memory.iter().map(|usage| usage.peak_bytes as f64).reduce(f64::max);
    for (extent, value) in measures.iter_mut().zip([pass.loss, pass.gradient_norm, bytes]) {
        value.into_iter().for_each(|value| extent.add(value));
    }
}

/// Those of one pass, as a [`Bucket`] has them.
pub fn measures(rank: &Rank, pass: usize) -> [Extent; 3] {
    let mut measures = Default::default();
    rank.steps.passes().get(pass).into_iter().for_each(|numbered| measure(&mut measures, &numbered.pass));
    measures
}

/// The index of the pass that holds an event, or of the last.
pub fn pass_index(rank: &Rank, event: EventId) -> usize {
    let passes = rank.steps.passes();
    passes.partition_point(|numbered| numbered.pass.end_event <= event).min(passes.len().saturating_sub(1))
}

/// The passes worth showing. What follows the last update is often no more than the program freeing its tensors.
pub fn pass_count(rank: &Rank) -> usize {
    match rank.steps.passes() {
        [.., before, last] if last.pass.ops_so_far == before.pass.ops_so_far && rank.end.is_some() => {
            rank.steps.passes().len() - 1
        }
        passes => passes.len(),
    }
}

/// The nearest pass of the step after an event's, or of the step before.
pub fn neighbouring_step(rank: &Rank, event: EventId, forwards: bool) -> Option<usize> {
    let (step, passes) = (rank.steps.step_of(event), &rank.steps.passes()[..pass_count(rank)]);
    match forwards {
        true => Some(passes.partition_point(|numbered| numbered.step <= step)).filter(|&later| later < passes.len()),
        false => passes.partition_point(|numbered| numbered.step < step).checked_sub(1),
    }
}

/// The ids of the events that the trace lacks, in order.
struct Lost(Vec<Range<u64>>);

impl Lost {
    fn of(rank: &Rank) -> Lost {
        Lost(rank.gaps().into_iter().filter(|gap| gap.stream == Stream::Events).map(|gap| gap.ids).collect())
    }

    fn spares(&self, pass: &Pass) -> bool {
        let next = self.0.get(self.0.partition_point(|ids| ids.end < pass.end_event.0));
        next.is_none_or(|ids| pass.first_event.0 < ids.start)
    }
}

/// The nearest passes before and after an event's of which the trace still has ops.
pub fn nearest_retained(rank: &Rank, event: EventId) -> [Option<usize>; 2] {
    let (lost, own) = (Lost::of(rank), pass_index(rank, event));
    let is_retained = |&pass: &usize| lost.spares(&rank.steps.passes()[pass].pass);
    [(0..own).rfind(is_retained), (own + 1..pass_count(rank)).find(is_retained)]
}

/// Divides some passes evenly into at most `most` buckets.
pub fn buckets(rank: &Rank, shown: Range<usize>, most: usize) -> Vec<Bucket> {
    let passes = rank.steps.passes();
    let shown = shown.start.min(passes.len())..shown.end.min(passes.len());
    let count = shown.len().min(most);
    let lost = Lost::of(rank);
    // A keyframe may begin or end a few events into a neighbouring pass, so a pass counts only if its middle is inside.
    let before =
        |event: EventId| passes.partition_point(|it| it.pass.first_event.0.midpoint(it.pass.end_event.0) < event.0);
    let covered = |Keyframe { events, .. }: &Keyframe| {
        let own_middle = pass_index(rank, EventId(events.start.0.midpoint(events.end.0)));
        [before(events.start)..before(events.end), own_middle..own_middle + 1]
    };
    let keyframes: Vec<_> = rank.keyframes.iter().flat_map(covered).collect();
    let bucket = |index: usize| {
        let own = shown.start + index * shown.len() / count..shown.start + (index + 1) * shown.len() / count;
        let has_keyframe = keyframes.iter().any(|kept| kept.start.max(own.start) < kept.end.min(own.end));
        let mut bucket = Bucket { passes: own.clone(), has_keyframe, ..Bucket::default() };
        for pass in passes[own].iter().map(|numbered| &numbered.pass) {
            measure(&mut bucket.measures, pass);
            bucket.is_retained |= lost.spares(pass);
            bucket.has_skip |= pass.skipped;
        }
        bucket
    };
    (0..count).map(bucket).collect()
}

/// What follows it may be half written, or only the program's end.
pub fn latest_trained_pass(rank: &Rank) -> usize {
    rank.steps
        .passes()
        .iter()
        .rposition(|numbered| numbered.pass.backward)
        .unwrap_or(pass_count(rank).saturating_sub(1))
}

pub fn latest_trained_step(rank: &Rank) -> u64 {
    rank.steps.passes().get(latest_trained_pass(rank)).map_or(0, |numbered| numbered.step)
}
