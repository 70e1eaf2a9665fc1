//! Which attempt of a trace a question is about.
//!
//! One command can make several: a parent and the children that train for it, or programs that run in turn. They are one
//! *job*, and its failure in any of them is what the user is asking about.

use crate::diagnose::{Diagnosis, Question, diagnose, failure_in_brief};
use crate::{Error, Run};
use gradtape_recorder::format::Start;
use gradtape_recorder::read::Trace;
use std::path::Path;

/// A study may have thousands of attempts, and each costs a search for its failure.
const MOST_OTHERS_EXAMINED: usize = 32;

/// The attempts with a rank whose start `is_wanted`.
fn select(trace: &Trace, is_wanted: impl Fn(&Start) -> bool) -> Vec<u32> {
    trace.attempts().filter(|&attempt| trace.starts(attempt).any(|start| is_wanted(&start))).collect()
}

/// The latest that failed, or else one that could not be recorded to its end, or else the one with the most steps.
fn most_telling(trace: &Trace, attempts: &[u32]) -> Option<Run> {
    let mut runs = attempts.iter().map(|&attempt| Run::of(trace.clone(), attempt));
    let weight = |run: &Run| match failure_in_brief(run) {
        Some(failure) => (Some(failure.is_first_hand), false, 0),
        None => (None, run.why_unjudged().is_some(), run.step_count()),
    };
    if attempts.len() == 1 { runs.next() } else { runs.max_by_key(weight) }
}

/// The named attempt, or else the one that tells most of the last job. A restart counts as a new job.
pub fn open(path: impl AsRef<Path>, attempt: Option<u32>) -> Result<Run, Error> {
    let last = Run::open(path, attempt)?;
    let Some(own) = last.ranks.first().map(|rank| &rank.start).filter(|own| attempt.is_none() && !own.job.is_empty())
    else {
        return Ok(last);
    };
    match &select(&last.trace, |start| (&start.job, start.restarts) == (&own.job, own.restarts))[..] {
        [_] => Ok(last),
        several => Ok(most_telling(&last.trace, several).unwrap_or(last)),
    }
}

/// The one that tells most of those that `is_own`, whatever else is recording to the trace.
pub fn open_own(path: &Path, is_own: impl Fn(&Start) -> bool) -> Result<Run, Error> {
    let trace = Trace::open(path)?;
    most_telling(&trace, &select(&trace, is_own)).ok_or_else(|| {
        let next = trace.attempts().next_back().unwrap_or(0).saturating_add(1);
        Error::Unanswerable(Run::of(trace, next).why_empty())
    })
}

/// A diagnosis that also names the other attempts that failed.
pub fn diagnose_among_others(run: &Run, question: &Question) -> Result<Diagnosis, Error> {
    let mut diagnosis = diagnose(run, question)?;
    let others = run.trace.attempts().rev().filter(|&other| other != run.attempt).take(MOST_OTHERS_EXAMINED);
    diagnosis.failed_attempts =
        others.filter_map(|other| failure_in_brief(&Run::of(run.trace.clone(), other))).collect();
    Ok(diagnosis)
}
