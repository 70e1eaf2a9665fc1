//! From the harm that a run came to, back to its cause.
//!
//! `search` finds a run's incidents, with `origin` to follow a non-finite value back. The first rule in `findings` that
//! fits an incident gives its typed facts. Only then does [`summary`] have them put into words.

mod evidence;
mod failure;
mod findings;
mod origin;
mod remarks;
mod search;
mod spikes;
mod summary;
mod terms;

pub(crate) use evidence::Evidence;
pub use failure::{Failure, Hop};
pub use origin::trend::TrendPoint;
pub use remarks::Remark;
pub use search::incident::{Verdict, Waiting};
pub use spikes::{BatchTensor, Spike};

use crate::memory::{self, Account};
use crate::replay::{Request, Target};
use crate::words::grouped;
use crate::{Error, Place, Run, unanswerable};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{Exit, Summary};
use gradtape_recorder::read::Rank;
use search::incident::{Incident, Severity, Symptom};
use serde::Serialize;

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

/// The place of the first among the most severe.
fn worst(incidents: &[Incident]) -> Option<usize> {
    (0..incidents.len()).rev().max_by_key(|&index| incidents[index].severity)
}

/// The run's worst failure in brief, for much less than a diagnosis costs.
pub(crate) fn failure_in_brief(run: &Run) -> Option<FailedAttempt> {
    let incidents = search::incidents(run, &[]);
    let incident = &incidents[worst(&incidents)?];
    let is_first_hand = match incident.symptom {
        Symptom::Error(raised) => raised.op.is_some() || incident.cause.is_some(),
        Symptom::Exit(exit) => exit.signal.is_some(),
        _ => true,
    };
    let harm = summary::headline(run, incident);
    Some(FailedAttempt { attempt: run.attempt, verdict: incident.verdict(), harm, is_first_hand })
}

/// Why the trace does not show the whole run, in a sentence.
fn unfinished(run: &Run) -> Option<String> {
    let step = grouped(run.step_count());
    fn stop(rank: &Rank) -> Option<&str> {
        let is_terminated = || rank.summary.iter().any(|record| matches!(record, Summary::Terminated { .. }));
        rank.exit().filter(|exit| exit.is_stop()).and_then(Exit::signal).or(is_terminated().then_some("SIGTERM"))
    }
    let expected = run.ranks.iter().map(|rank| rank.start.world_size as usize).max().unwrap_or(0);
    match run.ranks.iter().find_map(stop) {
        _ if run.is_report() => None,
        Some("SIGINT") => Some(format!("The run was stopped by Ctrl-C at step {step}.")),
        Some(signal) => Some(format!("The run was stopped by {signal} at step {step}.")),
        None if run.ranks.iter().any(|rank| rank.end.is_none() && rank.exit().is_none()) => {
            Some(format!("The run is still going, or was killed: its trace reaches step {step}."))
        }
        None if expected > run.ranks.len() => {
            Some(format!("The trace has only {} of the run's {expected} ranks.", run.ranks.len()))
        }
        None => None,
    }
}

pub fn diagnose(run: &Run, question: &Question) -> Result<Diagnosis, Error> {
    if run.op_count() == 0 {
        return unanswerable(run.why_empty());
    }
    let incidents = search::incidents(run, &question.harmless);
    let count = incidents.len();
    if let Some(why) = run.why_unjudged().filter(|_| count == 0) {
        return unanswerable(why);
    }
    let chosen = match question.failure {
        Some(number) if (1..=count).contains(&number) => Some(number - 1),
        Some(number) => return unanswerable(format!("there is no failure {number}: the run has {count}")),
        None => worst(&incidents),
    };
    let verdict = chosen.map_or(Verdict::Healthy, |index| incidents[index].verdict());
    let mut failure = chosen.map(|index| summary::failure(run, &incidents[index]));
    let memory = match &mut failure {
        Some(failure) => failure.memory.take(),
        None => memory::review(&run.ranks, question.memory_limit),
    };
    let listed = incidents.iter().enumerate().map(|(index, incident)| Listed {
        number: index + 1,
        shown: chosen == Some(index),
        verdict: incident.verdict(),
        rank: incident.guilty_rank(),
        place: summary::place(run, incident),
        harm: summary::headline(run, incident),
    });
    let passes = run.ranks.iter().take(1).flat_map(|rank| rank.steps.passes());
    let (spikes, spike_count) = spikes::spikes(run);
    let is_unharmed = matches!(verdict, Verdict::Healthy | Verdict::Corrupt);
    let mut notes = Vec::from_iter(findings::recheck::note(run).filter(|_| !is_unharmed));
    notes.extend(run.notes().into_iter().chain(remarks::unused_declarations(run, &question.harmless)));
    Ok(Diagnosis {
        verdict,
        failure,
        memory,
        failures: listed.collect(),
        spikes,
        spike_count,
        near_misses: remarks::near_misses(run),
        harmless: if is_unharmed { remarks::harmless(run) } else { Vec::new() },
        coverage: Coverage {
            attempt: run.attempt,
            ranks: run.ranks.len(),
            steps: run.step_count(),
            ops: run.op_count(),
            skipped_updates: passes.filter(|numbered| numbered.pass.skipped).count() as u64,
            complete: run.is_complete(),
            unfinished: unfinished(run).filter(|_| incidents.iter().all(|it| it.severity < Severity::Fatal)),
        },
        failed_attempts: Vec::new(),
        notes,
        missing: run.missing(),
    })
}

/// A request to replay the failure that a question is about. A run with none, or with no verdict, can still be replayed.
pub fn replay_request(run: &Run, question: &Question) -> Result<Request, Error> {
    let is_named = question.failure.is_some();
    let failure = match diagnose(run, question) {
        Err(error) if is_named || run.op_count() == 0 => return Err(error),
        diagnosis => diagnosis.ok().and_then(|diagnosis| diagnosis.failure),
    };
    let target = |Failure { rank, place, witness, shortage, .. }| Target { rank, place, witness, shortage, is_named };
    Ok(Request { target: failure.map(target), ..Request::default() })
}
