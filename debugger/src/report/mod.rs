//! One small file that fails as the run did.
//!
//! A report is a trace. It has the run's history, the recorded ops that the diagnosis rests on, with no values, and a
//! *reproducer*: the few ops around the cause, shrunk, with made-up values on which they fail, or if
//! its author asks, with the real ones.

mod array;
mod contents;
mod piece;
mod privacy;
mod redactor;
mod reduce;
mod reproducer;
mod rounding;
mod shrink;
mod synthetic;
mod texts;
mod upstream;

pub(crate) use array::Array;
pub use redactor::{Redacted, Redactor, rounded_diagnosis};
pub use texts::{Texts, texts};

use crate::diagnose::{
    Diagnosis, Evidence, Question, Verdict, diagnose, highest_spike, replay_request, sampled_events,
};
use crate::replay::{Backend, Request, Witness, replay};
use crate::words::counted;
use crate::{Error, Output, Run, unanswerable};
use bytesize::ByteSize;
use contents::{Contents, Written};
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use privacy::Scrubber;
use reduce::Reduction;
use serde::Serialize;
use std::io::BufWriter;
use std::ops::Range;
use tempfile::NamedTempFile;

/// More evidence is added only while the file stays below this.
const LARGEST_BYTES: u64 = 900_000;
/// No more events than this could fit, so they are not tried.
const MOST_EVENTS: u64 = 4 << 20;
const STEPS_BEFORE_A_SPIKE: u64 = 4;
const MOST_EVENTS_OF_A_SPIKE: u64 = 30_000;
const TOO_LARGE: &str = "The failing op's inputs are too large to keep, or the trace cannot give them, so they are made up from their statistics.";
pub(crate) const NEEDS_VALUES: &str =
    "Only the real values make the op fail: no made-up ones did. If you may share them, add --values.";
const NOT_ALONE: &str = "The failing op could not be made to fail alone, so the file has the diagnosis and no values. --full keeps the whole step.";

#[derive(Debug, Default)]
pub struct Options {
    pub question: Question,
    /// Keep the whole step, with all its values.
    pub full: bool,
    /// Keep the real values that the failing ops read, and exact statistics.
    pub values: bool,
    /// In a run with no failure, the step to keep. By default it is that of the highest spike.
    pub step: Option<u64>,
}

/// Whose values a report holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    None,
    Synthetic,
    Recorded,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub bytes: u64,
    pub verdict: Verdict,
    /// Whether a replay of the file failed as the run did. `None` if there is nothing that a replay could show.
    pub reproduced: Option<bool>,
    /// As in a [`Replay`](crate::replay::Replay).
    pub repeats_only_the_write: bool,
    /// The backend that it was proved with.
    pub backend: Option<&'static str>,
    pub values: Values,
    pub value_bytes: u64,
    /// The failure would reproduce with the real values, and does with no made-up ones.
    pub needs_values: bool,
    /// Its statistics are rounded, and it has no recorded digest.
    pub rounded: bool,
    /// The ops that a replay runs, and what they read.
    #[serde(rename = "specimen")]
    pub reproducer: Vec<String>,
    /// Ops that it describes, by their shapes and statistics.
    pub ops: u64,
    /// Of the user's own code.
    pub source_lines: u64,
    pub marks: u64,
    pub notes: Vec<String>,
}

impl Report {
    /// What its reader learns, a line for each kind of thing.
    pub fn disclosures(&self) -> Vec<String> {
        let size = ByteSize(self.value_bytes);
        let values = match self.values {
            Values::None => "No tensor's values".to_owned(),
            Values::Synthetic => "Made-up values, and none of yours".to_owned(),
            Values::Recorded if self.reproducer.is_empty() => {
                format!("{size} of real values: the weights and the batch")
            }
            Values::Recorded => format!("{size} of real values, from weights, activations or data"),
        };
        let exactness = match self.rounded {
            true => "to 2 digits",
            false => "exactly. Those of a single number give it away",
        };
        let marks = if self.marks > 0 { format!(", and {}", counted(self.marks, "mark")) } else { String::new() };
        vec![
            values,
            format!("{} of your source, with file, module and parameter names", counted(self.source_lines, "line")),
            format!("The shapes and arguments of {}, and their statistics {exactness}", counted(self.ops, "op")),
            format!("The history of loss, gradient norm and memory, any error's message{marks}"),
            "Versions, devices and the settings that change results".to_owned(),
        ]
    }
}

/// What to try, the least first.
fn choices<'a>(rank: &Rank, diagnosis: &Diagnosis, evidence: &Evidence, base: Contents<'a>) -> Vec<Contents<'a>> {
    let passes = rank.steps.passes();
    let last = evidence.core.last().map_or(rank.end_event(), |last| EventId(last.0.saturating_add(1)));
    let last = if diagnosis.verdict == Verdict::Oom && evidence.symptoms.is_empty() { rank.end_event() } else { last };
    let here = passes.partition_point(|numbered| numbered.pass.end_event < last).min(passes.len().saturating_sub(1));
    let end = passes.get(here).map_or(last, |numbered| numbered.pass.end_event);
    let back_by =
        |count: usize| passes.get(here.saturating_sub(count)).map_or(EventId(0), |it| it.pass.first_event)..end;
    let with_range = |range| Contents { ranges: [base.ranges.clone(), vec![range]].concat(), ..base.clone() };
    if diagnosis.verdict == Verdict::Oom {
        let mut ranges: Vec<_> = [0, 2, 8, 32, 128, 512, usize::MAX].map(back_by).into();
        ranges.dedup();
        ranges.retain(|range| range.end.0.saturating_sub(range.start.0) <= MOST_EVENTS);
        let just_before = EventId(last.0.saturating_sub(1 << 10))..end;
        let ranges = [just_before].into_iter().filter(|range| range.start > back_by(0).start).chain(ranges);
        return ranges.map(|range| Contents { is_for_memory: true, ..with_range(range) }).collect();
    }
    if diagnosis.verdict == Verdict::Suspect {
        let (base, sampled) = (Contents { has_counts: true, ..base }, sampled_events(rank));
        let with = |count: usize| Contents {
            ranges: [&base.ranges, &sampled[..count.min(sampled.len())]].concat(),
            ..base.clone()
        };
        return [0, 1, usize::MAX].map(with).into();
    }
    let searched = |contents| Contents { events: evidence.searched.clone(), ..contents };
    let core = Contents { events: evidence.core.clone(), ..base.clone() };
    vec![core, searched(base.clone()), searched(with_range(back_by(0))), searched(with_range(back_by(2)))]
}

/// The events of a step, with the few before that show what is usual, if they are not too many.
fn around(rank: &Rank, step: u64) -> Result<Range<EventId>, Error> {
    let Some(own) = rank.steps.events_in(step).filter(|events| !rank.is_rotated(events.clone())) else {
        return unanswerable(format!("the trace has no ops of step {step}"));
    };
    let starts = (step.saturating_sub(STEPS_BEFORE_A_SPIKE)..step).filter_map(|step| rank.steps.events_in(step));
    let start =
        starts.map(|events| events.start).find(|start| own.end.0.saturating_sub(start.0) <= MOST_EVENTS_OF_A_SPIKE);
    Ok(start.unwrap_or(own.start)..own.end)
}

/// How much of a diagnosis another one repeats, from 0 to 3.
fn likeness(original: &Diagnosis, other: &Diagnosis, is_rounded: bool) -> u32 {
    let digits = |text: &str| match is_rounded && original.verdict != Verdict::Oom {
        true => {
            text.split(' ').filter(|word| word.contains(|letter: char| letter.is_ascii_digit())).count().to_string()
        }
        false => text.matches(|letter: char| letter.is_ascii_digit()).collect::<String>(),
    };
    let (Some(ours), Some(theirs)) = (&original.failure, &other.failure) else {
        return if original.verdict == other.verdict { 3 } else { 0 };
    };
    let place = |it: &crate::diagnose::Failure| (it.place.step, it.place.op.clone(), it.place.line, it.mechanism);
    // Paths have been shortened, so the words may differ where the figures do not.
    let figures = |it: &crate::diagnose::Failure| (digits(&it.harm), digits(&it.explanation), it.path.len());
    let steps = [original.verdict == other.verdict, place(ours) == place(theirs), figures(ours) == figures(theirs)];
    steps.into_iter().take_while(|&agrees| agrees).count() as u32
}

struct Draft {
    file: NamedTempFile,
    written: Written,
    run: Run,
    likeness: u32,
}

fn best_draft(run: &Run, diagnosis: &Diagnosis, choices: &[Contents], output: &Output) -> Result<Draft, Error> {
    let rank = run.rank(diagnosis.failure.as_ref().map(|failure| failure.rank))?;
    let (step, scrubber) =
        (diagnosis.failure.as_ref().map_or(0, |failure| failure.place.step), Scrubber::new(run, rank));
    let mut best: Option<Draft> = None;
    for contents in choices {
        let mut file = output.draft()?;
        let written =
            contents.write(rank, &scrubber, step, BufWriter::new(&mut file)).map_err(|it| output.failed(it))?;
        let run = Run::open(file.path(), None)?;
        let likeness =
            diagnose(&run, &Question::default()).map_or(0, |own| likeness(diagnosis, &own, !contents.has_values));
        // What has already grown too large may as well grow on.
        let outgrows = |best: &Draft| best.run.trace.bytes <= LARGEST_BYTES && run.trace.bytes > LARGEST_BYTES;
        if best.as_ref().is_some_and(|best| outgrows(best) && best.likeness > 0) {
            break;
        }
        if best.as_ref().is_none_or(|best| likeness > best.likeness) {
            best = Some(Draft { file, written, run, likeness });
        }
        if likeness == 3 {
            break;
        }
    }
    best.ok_or_else(|| Error::Unanswerable("the failing step is too long for a report".to_owned()))
}

/// Writes a report and proves it by a replay. `backends` are tried in order.
pub fn report(
    run: &Run,
    options: &Options,
    backends: &mut [&mut dyn Backend],
    output: &Output,
) -> Result<Report, Error> {
    if run.is_report() {
        return unanswerable(format!("{} is a report already", run.trace.path.display()));
    }
    run.spare(output.path())?;
    let (made, draft) = draft(run, options, backends, output)?;
    run.trace.check_connection()?;
    output.finish(draft)?;
    Ok(made)
}

/// A report that has yet to take its place. The run may be one itself.
pub(crate) fn draft(
    run: &Run,
    options: &Options,
    backends: &mut [&mut dyn Backend],
    output: &Output,
) -> Result<(Report, NamedTempFile), Error> {
    let diagnosis = diagnose(run, &options.question)?;
    let failure = diagnosis.failure.as_ref();
    if options.step.is_some() && failure.is_some() {
        return unanswerable("--step is for a run with no failure; choose one of those with --failure");
    }
    let rank = run.rank(failure.map(|failure| failure.rank))?;
    let evidence = Evidence::of(run, &options.question, &diagnosis).unwrap_or_default();
    let (is_oom, has_values) = (diagnosis.verdict == Verdict::Oom, options.values || options.full);
    let witness = failure.and_then(|failure| failure.witness).filter(|_| !is_oom);
    let reduction = witness.filter(|_| !options.full).map(|witness| {
        let op = rank.reproducer().map_or(witness.op, |reproducer| reproducer.witness);
        reduce::reduce(rank, Witness { op, ..witness }, backends, has_values)
    });
    let spike = highest_spike(rank, options.step).filter(|_| failure.is_none());
    let step = options.step.or(spike.map(|last| rank.steps.step_of(last)));
    let keyframes = match options.full && !is_oom {
        true => Request { step, ..replay_request(run, &options.question)? }.aim(run)?.plan.keyframes,
        false => Vec::new(),
    };
    let (reduced, note) = match &reduction {
        Some(Reduction::Fails(reduced)) => (Some(reduced), (reduced.is_synthetic && has_values).then_some(TOO_LARGE)),
        Some(Reduction::NeedsValues) => (None, Some(NEEDS_VALUES)),
        Some(Reduction::Impossible) => (None, Some(NOT_ALONE)),
        None => (None, None),
    };
    let mut notes = Vec::from_iter(note.map(str::to_owned));
    let base = Contents {
        symptoms: &evidence.symptoms,
        ranges: keyframes.iter().map(|keyframe| keyframe.events.clone()).collect(),
        keyframes: &keyframes,
        reduced,
        guilty: witness.map(|witness| witness.op),
        has_values,
        ..Contents::default()
    };
    let mut choices = match step {
        Some(step) => {
            vec![Contents { ranges: [base.ranges.clone(), vec![around(rank, step)?]].concat(), spike, ..base }]
        }
        None => choices(rank, &diagnosis, &evidence, base),
    };
    if options.full && is_oom {
        choices.drain(..choices.len().saturating_sub(1));
    }
    let Draft { file, written, run: packed, likeness } = best_draft(run, &diagnosis, &choices, output)?;
    if likeness < 2 {
        notes.push("The file is too small to give the same diagnosis as the whole trace.".to_owned());
    }

    if packed.trace.bytes > LARGEST_BYTES && !options.full {
        notes.push("No smaller part of the step fails, which is why the file is this large.".to_owned());
    }

    let prover = reduced.map(|reduced| reduced.prover);
    let can_replay = is_oom || reduced.is_some() || !keyframes.is_empty();
    let (mut reproduced, mut backend) = (witness.map(|_| false), None);
    for candidate in backends.iter_mut().filter(|it| can_replay && prover.is_none_or(|prover| it.framework() == prover))
    {
        let request = replay_request(&packed, &Question::default());
        let Ok(replayed) = request.and_then(|it| replay(&packed, &it, *candidate, |_, _| {})) else { continue };
        (reproduced, backend) = (replayed.reproduced, Some(replayed.backend));
        if reproduced != Some(false) {
            break;
        }
    }
    let describe = |op: &gradtape_recorder::format::Op| {
        let inputs: Vec<_> = op.inputs.iter().map(|input| input.tensor.layout.to_string()).collect();
        format!("{}({})", rank.names.site_op(op.site).map_or("unknown", |def| &def.name), inputs.join(", "))
    };
    let made = Report {
        bytes: packed.trace.bytes,
        verdict: diagnosis.verdict,
        reproduced,
        repeats_only_the_write: witness.is_some_and(|witness| witness.saved_by.is_some()),
        backend,
        values: match &reduced {
            _ if written.value_bytes == 0 => Values::None,
            Some(reduced) if reduced.is_synthetic => Values::Synthetic,
            _ => Values::Recorded,
        },
        value_bytes: written.value_bytes,
        needs_values: matches!(reduction, Some(Reduction::NeedsValues)),
        rounded: !has_values,
        reproducer: reduced.iter().flat_map(|reduced| reduced.reproducer.ops()).map(describe).collect(),
        ops: written.ops,
        source_lines: written.source_lines,
        marks: written.marks,
        notes,
    };
    Ok((made, file))
}
