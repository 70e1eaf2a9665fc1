//! Running a step again from its keyframe, and checking every op against the recording.

mod cursor;
mod torch;

pub(crate) use cursor::stored_element;
pub use cursor::{Cursor, Operand};
pub use torch::TorchBackend;

use crate::describe::StatsFacts;
use crate::diagnose::{Failure, Question, Witness, diagnose};
use crate::words::{counted, series};
use crate::{Error, Node, Place, Run, unanswerable};
use cursor::Fate;
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::{Keyframe, Rank};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::Xxh3Default;

const MOST_STEPS_LISTED: usize = 12;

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
pub trait Backend {
    fn name(&self) -> &'static str;
    /// Forgets all storages. `device` is the one that the keyframe mostly ran on.
    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error>;
    fn write(&mut self, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error>;
    fn run(&mut self, node: &Node, generator: &[u8]) -> Result<Outcome, Error>;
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
    pub ops: u64,
    pub substituted: u64,
    /// Ops that could not run for want of a value.
    pub skipped: u64,
    pub digest: String,
    /// Where the failure began, if in this step.
    pub failure: Option<Place>,
    /// The op at which it began was among those that ran.
    #[serde(skip)]
    pub failure_ran: bool,
    pub first_difference: Option<Difference>,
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
    pub fn is_faithful(&self) -> bool {
        self.result != Fidelity::Diverged && self.reproduced != Some(false)
    }
}

#[derive(Debug, Default)]
pub struct Request {
    pub step: Option<u64>,
    pub rank: Option<u32>,
    pub question: Question,
}

/// A keyframe may begin or end a few events into a neighbouring step.
fn step_of(rank: &Rank, keyframe: &Keyframe) -> u64 {
    rank.steps.step_of(EventId(keyframe.events.start.0.midpoint(keyframe.events.end.0)))
}

pub fn replayable_steps(rank: &Rank) -> Vec<u64> {
    let usable = rank.keyframes.iter().filter(|keyframe| !keyframe.events.is_empty());
    let mut steps: Vec<_> = usable.map(|keyframe| step_of(rank, keyframe)).collect();
    steps.dedup();
    steps
}

fn no_keyframe<T>(rank: &Rank, step: u64) -> Result<T, Error> {
    let steps = replayable_steps(rank);
    let more = if steps.len() > MOST_STEPS_LISTED { ", among others" } else { "" };
    unanswerable(match steps.len() {
        0 => "the trace holds no keyframe, so no step of it can be replayed".to_owned(),
        1 => format!("step {step} has no keyframe; step {} can be replayed", steps[0]),
        _ => format!(
            "step {step} has no keyframe; steps {} can be replayed{more}",
            series(steps.iter().take(MOST_STEPS_LISTED))
        ),
    })
}

fn is_close(recorded: &Stats, replayed: &Stats, dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::F64 | DType::C128 => 1e-8,
        DType::F32 | DType::C64 => 1e-3,
        _ => 5e-2,
    };
    let figures = |stats: &Stats| [stats.min, stats.max, stats.mean, stats.rms];
    let allowed = tolerance * recorded.peak().max(replayed.peak()) + dtype.smallest_normal().min(1e-4);
    (recorded.nan, recorded.pos_inf, recorded.neg_inf) == (replayed.nan, replayed.pos_inf, replayed.neg_inf)
        && figures(recorded).into_iter().zip(figures(replayed)).all(|(a, b)| (a - b).abs() <= allowed)
}

/// The comparison so far.
struct Tally {
    replay: Replay,
    digest: Xxh3Default,
    witness: Option<Witness>,
    /// Other bits are to be expected.
    lenient: bool,
    refusals: BTreeMap<String, u64>,
}

impl Tally {
    /// The first op with other bits is kept, unless it was close and a later one is not.
    fn differs(&mut self, fidelity: Fidelity, difference: Difference) {
        if fidelity > self.replay.result {
            (self.replay.result, self.replay.first_difference) = (fidelity, Some(difference));
        }
    }

    fn count(&mut self, node: &Node, fate: Fate) {
        let outcome = match fate {
            Fate::Substituted(reason) => {
                self.replay.substituted += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Fate::Skipped(reason) => {
                self.replay.skipped += 1;
                *self.refusals.entry(reason).or_default() += 1;
                return;
            }
            Fate::Ran(outcome) => outcome,
        };
        self.replay.ops += 1;
        if let Some(witness) =
            self.witness.filter(|witness| witness.site == node.site && (witness.recurs || witness.op == node.id))
        {
            let again = match (&outcome, witness.kind) {
                (Ok(all), Some(kind)) => all.iter().flatten().any(|stats| kind.count(Some(&stats.to_stats())) > 0),
                (outcome, kind) => outcome.is_err() && kind.is_none(),
            };
            self.replay.failure_ran = true;
            self.replay.reproduced = self.replay.reproduced.max(Some(again));
        }
        let by_error = |error| Difference { place: node.place(), recorded: None, replayed: None, error: Some(error) };
        match (outcome, &node.error) {
            (Err(_), Some(_)) => {}
            (Err(error), None) => self.differs(Fidelity::Diverged, by_error(format!("The replay raised: {error}"))),
            (Ok(_), Some(error)) => {
                self.differs(Fidelity::Diverged, by_error(format!("Only the recording raised: {error}")))
            }
            (Ok(all), None) => self.compare(node, &all),
        }
    }

    fn compare(&mut self, node: &Node, all: &[Option<StatsFacts>]) {
        for (index, output) in node.outputs.iter().enumerate() {
            let Some(recorded) = output.stats else { continue };
            let facts = all.get(index).cloned().flatten();
            let replayed = facts.as_ref().map(StatsFacts::to_stats);
            self.digest.update(&replayed.unwrap_or_default().digest.to_le_bytes());
            if replayed.is_none_or(|replayed| replayed.digest != recorded.digest) {
                let close = self.lenient
                    && replayed.is_some_and(|replayed| is_close(&recorded, &replayed, output.tensor.layout.dtype));
                let difference = Difference {
                    place: node.place(),
                    recorded: Some(StatsFacts::new(&recorded, true)),
                    replayed: facts,
                    error: None,
                };
                self.differs(if close { Fidelity::Close } else { Fidelity::Diverged }, difference);
            }
        }
    }
}

/// Replays the step in which the failure began, or else the latest that has a keyframe.
///
/// `progress` is given the events done and their total.
pub fn replay(
    run: &Run,
    request: &Request,
    backend: &mut dyn Backend,
    mut progress: impl FnMut(u64, u64),
) -> Result<Replay, Error> {
    let failure = match diagnose(run, &request.question) {
        Err(error) if request.question.failure.is_some() || run.op_count() == 0 => return Err(error),
        diagnosis => diagnosis.ok().and_then(|diagnosis| diagnosis.failure),
    };
    let rank = run.rank(request.rank.or(failure.as_ref().map(|failure| failure.rank)))?;
    let failure = failure.filter(|failure| failure.rank == rank.number);
    let failing_step = failure.as_ref().map(|failure| failure.place.step);
    let step = request.step.or(failing_step).or(replayable_steps(rank).pop()).unwrap_or(0);
    let failure: Option<Failure> = failure.filter(|_| failing_step == Some(step));
    let witness = failure.as_ref().and_then(|failure| failure.witness);
    let holds_witness = |keyframe: &Keyframe| witness.is_some_and(|witness| keyframe.events.contains(&witness.op));
    let keyframes: Vec<_> = (rank.keyframes.iter())
        .filter(|keyframe| !keyframe.events.is_empty() && (step_of(rank, keyframe) == step || holds_witness(keyframe)))
        .collect();
    if keyframes.is_empty() {
        return no_keyframe(rank, step);
    }

    let replay = Replay {
        result: Fidelity::Identical,
        reproduced: witness.map(|_| false),
        backend: backend.name(),
        device: String::new(),
        step,
        rank: rank.number,
        ops: 0,
        substituted: 0,
        skipped: 0,
        digest: String::new(),
        failure: failure.map(|failure| failure.place),
        failure_ran: false,
        first_difference: None,
        notes: Vec::new(),
    };
    let mut tally = Tally { replay, digest: Xxh3Default::new(), witness, lenient: false, refusals: BTreeMap::new() };
    let length = |keyframe: &&Keyframe| keyframe.events.end.0 - keyframe.events.start.0;
    let (mut done, total) = (0, keyframes.iter().map(length).fold(0, u64::saturating_add));
    let mut notes = Vec::new();
    for keyframe in &keyframes {
        let (mut cursor, ready) = Cursor::begin(rank, keyframe, backend)?;
        (tally.lenient, tally.replay.device) = (!ready.differences.is_empty(), ready.device);
        notes.extend(ready.differences);
        while let Some((node, fate)) = cursor.advance(rank, keyframe.events.end, backend)? {
            progress(done + (node.id.0 - keyframe.events.start.0), total);
            tally.count(&node, fate);
        }
        if rank.lacks_part_of(keyframe) {
            notes.push("Part of this step is missing from the trace.".to_owned());
        }
        done = done.saturating_add(length(keyframe));
    }
    let in_step = rank.steps.events_in(step).map_or(0, |events| events.end.0.saturating_sub(events.start.0));
    if step > 0 && total < in_step - in_step / 10 {
        notes.push(format!(
            "The trace has the values for only {}% of this step.",
            (total as f64 / in_step as f64 * 100.0).ceil()
        ));
    }
    notes.extend(
        tally.refusals.iter().map(|(reason, &count)| format!("{} did not run: {reason}.", counted(count, "op"))),
    );
    notes.dedup();
    if tally.replay.ops == 0 {
        return unanswerable(format!("no op of step {step} could be replayed. {}", notes.join(" ")).trim_end());
    }
    Ok(Replay { digest: format!("{:016x}", tally.digest.digest()), notes, ..tally.replay })
}
