//! From the harm that a run came to, back to its cause.

mod absence;
mod bounds;
mod corruption;
mod device_errors;
mod dialect;
mod errors;
mod evidence;
mod exceptions;
mod exits;
mod explain;
mod failures;
mod garbage;
mod hazards;
mod lineage;
mod remarks;
mod report;
mod rows;
mod skips;
mod spikes;
mod spread;
mod trend;
mod walk;

pub use absence::Waiting;
pub(crate) use corruption::refuted;
pub(crate) use evidence::Evidence;
pub use remarks::Remark;
pub use spikes::{BatchTensor, Spike};
pub use trend::TrendPoint;

use crate::describe::TensorFacts;
use crate::memory::{self, Account, Cause, Holder};
use crate::{Error, Place, Run, unanswerable};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{EventId, NameId, Raised};
use gradtape_recorder::semantics::Kind;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    Nonfinite,
    Oom,
    Error,
    /// An op gave another result when the recording ran it again.
    Corrupt,
}

#[derive(Clone, Debug, Default)]
pub struct Question {
    /// Counting from 1, in the order of [`Diagnosis::failures`].
    pub failure: Option<usize>,
    /// Added to those declared when the run was recorded.
    pub harmless: Vec<Harmless>,
    /// For a healthy run, a size to hold its memory against.
    pub memory_limit: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub verdict: Verdict,
    #[serde(flatten)]
    pub failure: Option<Failure>,
    /// All of them, in the order in which they happened.
    pub failures: Vec<Listed>,
    /// The highest few of `spike_count`, in order.
    pub spikes: Vec<Spike>,
    pub spike_count: usize,
    pub near_misses: Vec<Remark>,
    /// Non-finite values that did no harm. Given for a run that is healthy or corrupt.
    pub harmless: Vec<Remark>,
    /// For a run that is healthy or out of memory.
    pub memory: Option<Account>,
    pub coverage: Coverage,
    /// Other attempts of the trace that failed, the latest first.
    pub failed_attempts: Vec<FailedAttempt>,
    pub notes: Vec<String>,
    pub missing: Vec<String>,
}

impl Diagnosis {
    /// The word for a run with no failure. Only one that was seen whole is called healthy outright.
    pub fn clean_bill(&self) -> &'static str {
        match (&self.coverage.unfinished, self.missing.is_empty()) {
            (Some(_), _) => "Nothing was wrong up to there.",
            (None, false) => "Nothing is wrong in what is left of the trace.",
            (None, true) => "Healthy.",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Coverage {
    pub attempt: u32,
    pub ranks: usize,
    pub steps: u64,
    pub ops: u64,
    pub skipped_updates: u64,
    pub complete: bool,
    /// Why this is not the whole run, in a sentence. `None` if it is, or if a failure ended it.
    pub unfinished: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct FailedAttempt {
    pub attempt: u32,
    pub verdict: Verdict,
    pub harm: String,
    /// It has an op or a line to blame, as a parent that only passes on its child's failure has not.
    #[serde(skip)]
    pub(crate) is_first_hand: bool,
}

/// The run's gravest failure in brief, for much less than a diagnosis costs.
pub(crate) fn failure_in_brief(run: &Run) -> Option<FailedAttempt> {
    let found = failures::find(run, &[]);
    let Some(gravest) = found.iter().min_by_key(|found| std::cmp::Reverse(found.gravity)) else {
        let harm = "An op gave two results for the same inputs.".to_owned();
        let corrupt = FailedAttempt { attempt: run.attempt, verdict: Verdict::Corrupt, harm, is_first_hand: true };
        return run.ranks.iter().flat_map(refuted).next().map(|_| corrupt);
    };
    let is_first_hand = match gravest.symptom {
        failures::Symptom::Error(raised) => raised.op.is_some() || gravest.cause.is_some(),
        failures::Symptom::Exit(exit) => exit.signal.is_some(),
        _ => true,
    };
    Some(FailedAttempt {
        attempt: run.attempt,
        verdict: gravest.verdict(),
        harm: report::summary(gravest).1,
        is_first_hand,
    })
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub number: usize,
    /// It is the one that this diagnosis explains.
    pub shown: bool,
    pub verdict: Verdict,
    pub rank: u32,
    #[serde(flatten)]
    pub place: Place,
    pub harm: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Failure {
    /// Where it began.
    #[serde(flatten)]
    pub place: Place,
    pub rank: u32,
    /// What went wrong in the end, in a sentence.
    pub harm: String,
    pub mechanism: &'static str,
    pub explanation: String,
    pub advice: Option<String>,
    /// The path includes a link that is inferred, and was not seen.
    pub guess: bool,
    /// Counting from 0, in a step with several backward passes.
    pub micro_batch: Option<u32>,
    /// The optimizer's own count, where a resume makes it differ.
    pub trainer_step: Option<u64>,
    /// The innermost frame in a library other than PyTorch, if one lies inside the user's line.
    pub library: Option<Place>,
    /// The forward op that the guilty one differentiates.
    pub derivative_of: Option<String>,
    pub output: Option<TensorFacts>,
    pub inputs: Vec<TensorFacts>,
    /// Coordinates in the output of the first few bad elements.
    pub elements: Vec<Vec<u64>>,
    /// The input data behind the first of them.
    pub rows: Option<rows::Rows>,
    /// From the cause to the harm, one entry for each line and module.
    pub path: Vec<Hop>,
    /// Every op on that path.
    #[serde(skip)]
    pub trail: Vec<EventId>,
    /// The largest magnitude that this op gave in earlier steps.
    pub trend: Vec<TrendPoint>,
    /// The other ranks that the value harmed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spread_to: Vec<u32>,
    /// The collective in which other ranks waited for this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// Why memory ran out, and the lines that held it, the one to change first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holders: Option<Vec<Holder>>,
    /// The error, if it was for want of memory.
    #[serde(skip)]
    pub(crate) shortage: Option<Raised>,
    #[serde(skip)]
    pub(crate) witness: Option<Witness>,
}

impl Failure {
    /// Whether a rank failed only by not being there, so that no op is at fault.
    pub fn is_absence(&self) -> bool {
        absence::MECHANISMS.contains(&self.mechanism)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Hop {
    #[serde(flatten)]
    pub place: Place,
    /// What it left, as in `2 NaN`.
    pub holds: String,
    /// The link from the previous hop is inferred.
    pub guess: bool,
}

/// The op that a replay must see go wrong again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Witness {
    pub op: EventId,
    /// It goes wrong in every pass of its step, so any op of its site will do.
    pub recurs: bool,
    pub site: NameId,
    /// `None` if it raised.
    pub kind: Option<Kind>,
    /// It raised nothing itself, but overwrote what this op had saved for backward.
    pub saved_by: Option<EventId>,
}

pub fn diagnose(run: &Run, question: &Question) -> Result<Diagnosis, Error> {
    let ops = run.op_count();
    let found = failures::find(run, &question.harmless);
    if ops == 0 {
        return unanswerable(run.why_empty());
    }
    // A failed recheck is the one failure of a run that has no other.
    let is_corrupt = found.is_empty() && run.ranks.iter().flat_map(refuted).next().is_some();
    let count = found.len() + usize::from(is_corrupt);
    if let Some(why) = run.why_unjudged().filter(|_| count == 0) {
        return unanswerable(why);
    }
    let chosen = match question.failure {
        Some(number) if (1..=count).contains(&number) => (!is_corrupt).then_some(number - 1),
        Some(number) => return unanswerable(format!("there is no failure {number}: the run has {count}")),
        None => (0..found.len()).min_by_key(|&index| std::cmp::Reverse(found[index].gravity)),
    };
    let listed = found.iter().enumerate().map(|(index, found)| {
        let (place, harm) = report::summary(found);
        Listed {
            number: index + 1,
            shown: chosen == Some(index),
            verdict: found.verdict(),
            rank: found.guilty_rank(),
            place,
            harm,
        }
    });
    let passes = run.ranks.iter().take(1).flat_map(|rank| rank.steps.passes());
    let mut failure = chosen.map(|index| report::failure(run, &found[index]));
    let memory = match chosen.zip(failure.as_mut()) {
        Some((index, failure)) => report::describe_shortage(failure, &found[index]),
        None => memory::review(&run.ranks, question.memory_limit),
    };
    chosen.iter().zip(&mut failure).for_each(|(&index, failure)| absence::describe(failure, &found[index]));
    let (spikes, spike_count) = spikes::spikes(run);
    let mut diagnosis = Diagnosis {
        verdict: chosen.map_or(Verdict::Healthy, |index| found[index].verdict()),
        failure,
        memory,
        failures: listed.collect(),
        spikes,
        spike_count,
        near_misses: remarks::near_misses(run),
        harmless: if found.is_empty() { remarks::harmless(run) } else { Vec::new() },
        coverage: Coverage {
            attempt: run.attempt,
            ranks: run.ranks.len(),
            steps: run.step_count(),
            ops,
            skipped_updates: passes.filter(|numbered| numbered.pass.skipped).count() as u64,
            complete: run.is_complete(),
            unfinished: exits::unfinished(run).filter(|_| found.iter().all(|it| it.gravity < failures::Gravity::Fatal)),
        },
        failed_attempts: Vec::new(),
        notes: run.notes().into_iter().chain(remarks::unused_declarations(run, &question.harmless)).collect(),
        missing: run.missing(),
    };
    corruption::add_rechecks(&mut diagnosis, run);
    Ok(diagnosis)
}
