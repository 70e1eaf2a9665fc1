//! Running a step again from its keyframe, and checking every op against the recording.

mod allocations;
mod arguments;
mod choice;
mod cursor;
mod engine;
mod limit;
mod plan;
mod precision;
mod repeat;
mod storages;
mod tally;
mod tolerance;
mod torch;

pub use allocations::Room;
pub use choice::needs_torch;
pub(crate) use cursor::stored_element;
pub use cursor::{Cursor, Operand};
pub use engine::EngineBackend;
pub(crate) use limit::check_tensors;
pub use plan::replayable_steps;
pub(crate) use plan::{stretch_holding, why_running_on_ends};
pub use precision::{Growth, Precision, replay_wider};
pub use repeat::{Judgement, Repeated, Repetition, Verdict, repeat};
pub use tolerance::Noise;
pub use torch::TorchBackend;

use crate::describe::StatsFacts;
use crate::diagnose::{Failure, Question, diagnose};
use crate::words::{counted, series};
use crate::{Error, Framework, Node, Place, Run, unanswerable};
use gradtape_kernels::Stats;
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::{Keyframe, Rank};
use plan::{Plan, has_step, total_length};
use serde::{Deserialize, Serialize};
use tally::Tally;

/// What a backend found when it prepared for a keyframe.
#[derive(Debug, Deserialize)]
pub struct Ready {
    pub device: String,
    /// Whatever differs from the recording's environment and can change bits, in words.
    pub differences: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The statistics of each output that the recording has them for.
    Ran(Vec<Option<StatsFacts>>),
    Raised(String),
    /// The backend will not, or cannot, run this op.
    Refused(String),
}

/// Something that can run recorded ops on storages named by their ids.
pub trait Backend: Send {
    fn framework(&self) -> Framework;
    /// Forgets all storages. `device` is the one that the keyframe mostly ran on.
    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error>;
    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error>;
    /// `generator` is the state to draw from, which only the framework that recorded it is given.
    fn run(&mut self, node: &Node, generator: &[u8]) -> Result<Outcome, Error>;
    /// The statistics that the op which has just run gives with noise on each input, if this backend can tell. It changes
    /// no storage. Each `trial` has other noise.
    fn probe(&mut self, _node: &Node, _noise: &[Noise], _trial: u64) -> Option<Vec<Option<Stats>>> {
        None
    }
    fn free(&mut self, storage: EventId);
    /// The elements in row-major order.
    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fidelity {
    Identical,
    /// Other bits and nearly the same statistics, in an environment that differs from the recording's.
    Close,
    /// No op was seen to differ, but some did not run or could not be judged.
    Partial,
    Diverged,
}

#[derive(Debug, Serialize)]
pub struct Replay {
    pub result: Fidelity,
    /// `None` if no failure began in this step, or if it was not an op's.
    pub reproduced: Option<bool>,
    pub backend: &'static str,
    pub device: String,
    pub step: u64,
    pub rank: u32,
    /// Of the step itself, as is `digest`, so that neither depends on where the replay began.
    pub ops: u64,
    /// The step whose keyframe the replay began from, and the ops that it ran from there to reach `step`.
    pub from_step: u64,
    pub earlier_ops: u64,
    pub substituted: u64,
    /// Ops that could not run for want of a value.
    pub skipped: u64,
    /// Ops that ran, and whose results say nothing either way.
    pub unjudged: u64,
    /// The trace has lost some of the step's ops or values, so `skipped` may not count all that did not run.
    #[serde(skip)]
    pub is_cut: bool,
    pub digest: String,
    /// Where the failure began, if in this step.
    pub failure: Option<Place>,
    /// The op at which it began was among those that ran.
    #[serde(skip)]
    pub failure_ran: bool,
    /// The failure is autograd's complaint about a write. A replay has no autograd, so `reproduced` says only that the
    /// write ran again.
    pub repeats_only_the_write: bool,
    pub first_difference: Option<Difference>,
    /// Given if the allocations were replayed, and not the ops.
    pub memory: Option<Room>,
    /// Only of a replay in a wider dtype.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    #[serde(flatten)]
    pub place: Place,
    pub recorded: Option<StatsFacts>,
    pub replayed: Option<StatsFacts>,
    /// The error that one of the two raised.
    pub error: Option<String>,
}

impl Replay {
    /// Whether every op ran, or had its results from the trace.
    pub fn is_whole(&self) -> bool {
        self.skipped == 0 && !self.is_cut
    }

    /// What a partial replay left open, as in `17 ops could not run`.
    pub fn shortfall(&self) -> String {
        let counts = [(self.skipped, "could not run"), (self.unjudged, "could not be judged")];
        let told = counts
            .into_iter()
            .filter(|&(count, _)| count > 0)
            .map(|(count, what)| format!("{} {what}", counted(count, "op")));
        series(told.chain(self.is_cut.then(|| "part of it is missing from the trace".to_owned())))
    }

    /// Whether it showed what it was run to show: that a size fits, what a wider dtype does, or else the recording again.
    pub fn succeeded(&self) -> bool {
        match (self.memory.as_ref().filter(|room| room.is_hypothetical), &self.precision) {
            (Some(room), _) => room.fits(),
            (_, Some(precision)) if self.failure.is_some() => precision.helps.is_some(),
            (_, Some(_)) => self.is_whole(),
            _ => self.result <= Fidelity::Close && self.reproduced != Some(false),
        }
    }
}

#[derive(Debug, Default)]
pub struct Request {
    pub step: Option<u64>,
    pub rank: Option<u32>,
    pub question: Question,
    /// Replay the allocations alone, within this capacity.
    pub memory_limit: Option<u64>,
}

/// What a request comes to.
struct Aim {
    step: u64,
    /// If it began in that step.
    failure: Option<Failure>,
    plan: Plan,
}

/// The rank to replay, and its failure.
fn subject<'r>(run: &'r Run, request: &Request) -> Result<(&'r Rank, Option<Failure>), Error> {
    let failure = match diagnose(run, &request.question) {
        Err(error) if request.question.failure.is_some() || run.op_count() == 0 => return Err(error),
        diagnosis => diagnosis.ok().and_then(|diagnosis| diagnosis.failure),
    };
    let rank = run.rank(request.rank.or(failure.as_ref().map(|failure| failure.rank)))?;
    Ok((rank, failure.filter(|failure| failure.rank == rank.number)))
}

/// Where a failure began, if its witness only shows the value going on from there.
///
/// Data, a constant and unwritten memory have no op that could fail again, so there the first op to use them counts.
/// Code that went unseen, another rank and an op that is lost are guilty themselves, and nothing stands in for them.
pub(crate) fn cause_before_witness(failure: &Failure) -> Option<EventId> {
    let is_no_data = matches!(failure.mechanism, "opaque" | "other_rank" | "lost" | "impossible_output");
    let is_witness = failure.place.op.is_some() && failure.witness?.op == failure.place.event;
    // With no op, the place is that of the first one that is known to have had the value.
    (is_no_data && !is_witness)
        .then(|| if failure.place.op.is_some() { failure.place.event } else { EventId(u64::MAX) })
}

/// What a replay runs by default.
pub(crate) fn stretches(run: &Run, question: &Question) -> Result<Vec<Keyframe>, Error> {
    let request = Request { question: question.clone(), ..Request::default() };
    let (rank, failure) = subject(run, &request)?;
    Ok(aim(rank, failure, &request)?.plan.stretches)
}

fn aim(rank: &Rank, mut failure: Option<Failure>, request: &Request) -> Result<Aim, Error> {
    if let Some(specimen) = rank.specimen().filter(|specimen| request.step.is_none_or(|step| step == specimen.step)) {
        if let Some(Failure { witness: Some(witness), place, .. }) = &mut failure {
            place.event = if place.event == witness.op { specimen.witness } else { place.event };
            (witness.op, witness.recurs) = (specimen.witness, false);
        }
        return Ok(Aim { step: specimen.step, failure, plan: Plan::of_specimen(rank, specimen) });
    }
    // A program may fail between two steps.
    let failing_step = failure.as_ref().map(|failure| failure.place.step).filter(|&step| has_step(rank, step));
    let step = request.step.or(failing_step).or(replayable_steps(rank).pop()).unwrap_or(0);
    let failure: Option<Failure> = failure.filter(|_| failing_step == Some(step));
    let witness = failure.as_ref().and_then(|failure| failure.witness);
    let plan = Plan::new(rank, step, witness.map(|witness| witness.op), request.step.is_some())?;
    Ok(Aim { step, failure, plan })
}

/// Replays the step in which the failure began, or else the latest that can be replayed.
///
/// `progress` is given the events done and their total.
pub fn replay(
    run: &Run,
    request: &Request,
    backend: &mut dyn Backend,
    mut progress: impl FnMut(u64, u64),
) -> Result<Replay, Error> {
    let (rank, failure) = subject(run, request)?;
    if let Some(replayed) = allocations::replay_if_wanted(run, rank, failure.as_ref(), request) {
        return replayed.map(|replay| Replay { backend: backend.framework().name(), ..replay });
    }
    let Aim { step, failure, plan } = aim(rank, failure, request)?;
    let witness = failure.as_ref().and_then(|failure| failure.witness);
    let cause = failure.as_ref().and_then(cause_before_witness);
    let lead_in = plan.stretches.first().map(|first| first.events.start).filter(|&start| start < plan.first_event);

    let replay = Replay {
        result: Fidelity::Identical,
        reproduced: witness.map(|_| false),
        backend: backend.framework().name(),
        device: String::new(),
        step,
        rank: rank.number,
        ops: 0,
        from_step: lead_in.map_or(step, |start| rank.steps.step_of(start)),
        earlier_ops: 0,
        substituted: 0,
        skipped: 0,
        unjudged: 0,
        is_cut: false,
        digest: String::new(),
        failure: failure.map(|failure| failure.place),
        failure_ran: false,
        repeats_only_the_write: witness.is_some_and(|witness| witness.saved_by.is_some()),
        first_difference: None,
        memory: None,
        precision: None,
        notes: Vec::new(),
    };
    let mut tally = Tally::new(replay, plan.first_event, witness, cause);
    let (total, mut done) = (total_length(&plan.stretches), 0u64);
    for stretch in &plan.stretches {
        let (mut cursor, ready) = Cursor::begin(rank, stretch, backend)?;
        (tally.lenient, tally.replay.device) = (!ready.differences.is_empty(), ready.device);
        tally.replay.notes.extend(ready.differences);
        while let Some((node, fate)) = cursor.advance(rank, stretch.events.end, backend)? {
            progress(done.saturating_add(node.id.0 - stretch.events.start.0), total);
            tally.count(&node, fate, backend);
        }
        done = done.saturating_add(stretch.events.end.0 - stretch.events.start.0);
        if cursor.has_stopped_early() || rank.lacks_part_of(stretch) {
            tally.replay.is_cut = true;
            let steps = if lead_in.is_some() { "this step, or of those that lead up to it," } else { "this step" };
            tally.replay.notes.push(format!("Part of {steps} is missing from the trace."));
        }
    }
    tally.replay.notes.extend(plan.note);
    let replay = tally.finish();
    // An op that differs on the way may leave the step with nothing to run on, and is the answer.
    if replay.ops == 0 && replay.result != Fidelity::Diverged {
        return unanswerable(format!("no op of step {step} could be replayed. {}", replay.notes.join(" ")).trim_end());
    }
    Ok(replay)
}
