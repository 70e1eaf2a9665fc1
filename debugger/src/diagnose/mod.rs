//! From the harm that a run came to, back to its cause.
//!
//! `search` finds a run's incidents, with `origin` to follow a non-finite value back. The first rule in `findings` that
//! fits an incident gives its typed facts, and `remarks` and `spikes` give those of the rest. With no incident, `learning`
//! looks for why the run does not learn. Only then does `wording` make sentences.

mod answer;
mod evidence;
mod failure;
mod findings;
mod learning;
mod origin;
mod remarks;
mod search;
mod spikes;
mod wording;

pub use answer::{Coverage, Diagnosis, FailedAttempt, Listed, Memory, Remark, Remedy, Spike};
pub(crate) use evidence::Evidence;
pub use failure::{Failure, Hop};
pub(crate) use learning::{counts as parameter_counts, sampled_events};
pub use origin::rows::Rows;
pub use origin::trend::TrendPoint;
pub use search::incident::{Verdict, Waiting};
pub use spikes::BatchTensor;
pub(crate) use spikes::highest as highest_spike;

use crate::recheck::Corruption;
use crate::replay::{Request, Target};
use crate::{Error, Run, memory, unanswerable};
use findings::{Fault, Finding};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::Summary;
use search::incident::{Incident, Severity, Symptom};

#[derive(Clone, Debug, Default)]
pub struct Question {
    /// Counting from 1, in the order of [`Diagnosis::failures`].
    pub failure: Option<usize>,
    /// Added to those declared when the run was recorded.
    pub harmless: Vec<Harmless>,
    /// For a healthy run, a size to hold its memory against.
    pub memory_limit: Option<u64>,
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
    let harm = wording::headline(incident);
    Some(FailedAttempt { attempt: run.attempt, verdict: incident.verdict(), harm, is_first_hand })
}

pub fn diagnose(run: &Run, question: &Question) -> Result<Diagnosis, Error> {
    if run.op_count() == 0 {
        return unanswerable(run.why_empty());
    }
    let incidents = search::incidents(run, &question.harmless);
    let (suspicion, doubts) =
        if incidents.is_empty() { learning::find(run, &question.harmless) } else { Default::default() };
    let suspect = suspicion.as_ref().map(wording::learning::failure);
    let count = incidents.len() + usize::from(suspect.is_some());
    if let Some(why) = run.why_unjudged().filter(|_| count == 0) {
        return unanswerable(why);
    }
    let chosen = match question.failure {
        Some(number) if (1..=count).contains(&number) => Some(number - 1).filter(|_| suspect.is_none()),
        Some(number) => return unanswerable(format!("there is no failure {number}: the run has {count}")),
        None => worst(&incidents),
    };
    let without_incident = if suspect.is_some() { Verdict::Suspect } else { Verdict::Healthy };
    let verdict = chosen.map_or(without_incident, |index| incidents[index].verdict());
    let finding = chosen.and_then(|index| Finding::of(run, &incidents[index]));
    let account = match &finding {
        Some(Finding::Error(_, Fault::OutOfMemory(shortage))) => Some(shortage.account.clone()),
        _ if chosen.is_none() => memory::review(&run.ranks, question.memory_limit),
        _ => None,
    };
    let (spikes, spike_count) = spikes::spikes(run);
    let is_unharmed = matches!(verdict, Verdict::Healthy | Verdict::Corrupt);
    let harmless = if is_unharmed { remarks::harmless(run) } else { Vec::new() };
    let unused = remarks::unused_declarations(run, &question.harmless);

    let listed = incidents.iter().enumerate().map(|(index, incident)| Listed {
        number: index + 1,
        shown: chosen == Some(index),
        verdict: incident.verdict(),
        rank: incident.guilty_rank(),
        place: findings::place(incident),
        harm: wording::headline(incident),
    });
    let as_listed = |it: &Failure| Listed {
        number: 1,
        shown: true,
        verdict,
        rank: it.rank,
        place: it.place.clone(),
        harm: it.harm.clone(),
    };
    let failures = listed.chain(suspect.as_ref().map(as_listed)).collect();
    let passes = run.ranks.iter().take(1).flat_map(|rank| rank.steps.passes());
    let losses = || passes.clone().filter_map(|numbered| numbered.pass.loss);
    let mut notes = Vec::from_iter(Corruption::of(run).filter(|_| !is_unharmed).map(|it| it.note()));
    notes.extend(run.notes().into_iter().chain(unused.iter().map(wording::remarks::unused_declaration)));
    notes.extend(question.memory_limit.and(chosen).map(|_| wording::remarks::UNUSED_MEMORY_LIMIT.to_owned()));
    notes.extend(doubts.iter().map(wording::learning::doubt));
    let may_go_on = incidents.iter().all(|it| it.severity < Severity::Fatal);
    Ok(Diagnosis {
        verdict,
        failure: chosen.map(|index| wording::failure(&incidents[index], finding.as_ref())).or(suspect),
        memory: account.map(|account| wording::memory::account(account, run.framework())),
        failures,
        spikes: spikes.into_iter().map(wording::remarks::spike).collect(),
        spike_count,
        near_misses: remarks::near_misses(run).into_iter().map(wording::remarks::remark).collect(),
        harmless: harmless.into_iter().map(wording::remarks::remark).collect(),
        coverage: Coverage {
            attempt: run.attempt,
            ranks: run.ranks.len(),
            steps: run.step_count(),
            ops: run.op_count(),
            first_loss: losses().next(),
            last_loss: losses().next_back(),
            skipped_updates: passes.clone().filter(|numbered| numbered.pass.skipped).count() as u64,
            complete: run.is_complete(),
            unfinished: wording::remarks::unfinished(run).filter(|_| may_go_on),
        },
        failed_attempts: Vec::new(),
        notes,
        missing: run.missing(),
    })
}

/// What is already certain to keep a run from learning, while it still goes on.
pub fn early_finding(run: &Run) -> Option<Failure> {
    let is_harmed = run.ranks.iter().any(|rank| records!(rank, Summary::Harm).any(|harm| harm.kind.is_certain()));
    let (suspicion, _) = (!is_harmed).then(|| learning::find(run, &[]))?;
    suspicion.filter(learning::Suspicion::is_certain).as_ref().map(wording::learning::failure)
}

/// A request to replay the failure that a question is about. A run with none, or with no verdict, can still be replayed.
pub fn replay_request(run: &Run, question: &Question) -> Result<Request, Error> {
    let is_named = question.failure.is_some();
    let failure = match diagnose(run, question) {
        Err(error) if is_named || run.op_count() == 0 => return Err(error),
        diagnosis => diagnosis.ok().filter(|it| it.verdict != Verdict::Suspect).and_then(|it| it.failure),
    };
    let target = |Failure { rank, place, witness, shortage, .. }| Target { rank, place, witness, shortage, is_named };
    Ok(Request { target: failure.map(target), ..Request::default() })
}
