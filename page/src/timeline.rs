//! Loss, gradient norm and memory over the run.

use crate::focus::Focus;
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_debugger::report::Redactor;
use gradtape_debugger::timeline::{Bucket, MEASURES, Scale, buckets, in_units, pass_count, pass_index};
use gradtape_debugger::words::{grouped, nearest};
use gradtape_recorder::format::{EventId, Summary};
use gradtape_recorder::read::Rank;
use serde_json::{Value, json};

const MOST_BUCKETS: usize = 400;
const MOST_MARKS: usize = 200;
const LONGEST_MARK: usize = 200;

fn label(rank: &Rank, bucket: &Bucket) -> String {
    let [first, last] = [bucket.passes.start, bucket.passes.end - 1].map(|pass| &rank.steps.passes()[pass]);
    match first.step == last.step {
        true if bucket.passes.len() == 1 && rank.steps.passes_in(first.step).len() > 1 => {
            format!("step {}, pass {}", grouped(first.step), first.number)
        }
        true => format!("step {}", grouped(first.step)),
        false => format!("steps {} to {}", grouped(first.step), grouped(last.step)),
    }
}

fn track(buckets: &[Bucket], measure: usize) -> Option<Value> {
    let scale = Scale::of_measure(buckets, measure);
    let point = |bucket: &Bucket| {
        let extent = bucket.measures[measure];
        let span = extent.finite.zip(scale.as_ref()).map(|(ends, it)| ends.map(|end| (it.share(end) * 1000.0) as u32));
        Some(json!({"span": span, "text": in_units(measure, extent.worst()?), "bad": extent.non_finite.is_some()}))
    };
    let points = Vec::from_iter(buckets.iter().map(point));
    let (ends, is_log) =
        (scale.as_ref().map(|it| it.ends.map(|end| in_units(measure, end))), scale.is_some_and(|it| it.is_log));
    let has_points = points.iter().any(Option::is_some);
    has_points
        .then(|| json!({"name": MEASURES[measure], "measure": measure, "points": points, "ends": ends, "log": is_log}))
}

pub(crate) fn timeline(focus: &Focus, diagnosis: &Diagnosis, redactor: &Redactor) -> Value {
    let rank = focus.rank;
    let mut buckets = buckets(rank, 0..pass_count(rank).max(pass_index(rank, focus.event) + 1), MOST_BUCKETS);
    // Before they become heights, which would give more digits away.
    for extent in buckets.iter_mut().flat_map(|bucket| &mut bucket.measures[..2]) {
        extent.finite = extent.finite.map(|ends| ends.map(nearest));
    }
    let index = |event: EventId| {
        buckets.partition_point(|it| it.passes.end <= pass_index(rank, event)).min(buckets.len().saturating_sub(1))
    };
    let failures = diagnosis.failures.iter().filter(|listed| listed.rank == rank.number).take(MOST_MARKS);
    let marks = rank.summary.iter().rev().filter_map(|record| match record {
        Summary::Mark { before, text } => {
            Some(json!([index(*before), String::from_iter(redactor.message(text).chars().take(LONGEST_MARK))]))
        }
        _ => None,
    });
    json!({
        "labels": Vec::from_iter(buckets.iter().map(|bucket| label(rank, bucket))),
        "tracks": Vec::from_iter((0..MEASURES.len()).filter_map(|measure| track(&buckets, measure))),
        "current": index(focus.event),
        "failures": Vec::from_iter(failures.map(|listed| index(listed.place.event))),
        "skips": Vec::from_iter((0..buckets.len()).filter(|&at| buckets[at].has_skip)),
        "marks": Vec::from_iter(marks.take(MOST_MARKS)),
    })
}
