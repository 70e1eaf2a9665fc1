//! What a trace holds, at a glance.

use crate::Run;
use crate::replay::{replayable_steps, why_running_on_ends};
use gradtape_recorder::format::{Facts, Summary};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Info {
    pub format: u16,
    pub ranks: usize,
    pub steps: u64,
    pub ops: u64,
    pub bytes: u64,
    pub complete: bool,
    pub attempt: u32,
    pub attempts: usize,
    /// Every checksum has been checked.
    pub verified: bool,
    /// The release that recorded it.
    pub gradtape: Option<String>,
    /// Seconds since 1970.
    pub started: Option<f64>,
    pub seconds: f64,
    pub optimizers: Vec<String>,
    pub replayable_steps: Vec<u64>,
    pub marks: Vec<Mark>,
    pub environment: Facts,
    pub notes: Vec<String>,
    pub missing: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Mark {
    pub step: u64,
    pub text: String,
}

/// Where ranks may differ, this speaks for the first.
pub fn info(run: &Run) -> Info {
    let first = run.ranks.first();
    let start = first.map(|rank| &rank.start).filter(|start| !start.gradtape.is_empty());
    let optimizers = first.iter().flat_map(|rank| records!(rank, Summary::Optimizer));
    let marks = first.into_iter().flat_map(|rank| {
        records!(rank, Summary::Mark { before, text } => Mark { step: rank.steps.step_of(*before), text: text.clone() })
    });
    Info {
        format: run.trace.version,
        ranks: run.ranks.len(),
        steps: run.step_count(),
        ops: run.op_count(),
        bytes: run.trace.bytes,
        complete: run.is_complete(),
        attempt: run.attempt,
        attempts: run.trace.attempts().count(),
        verified: run.is_verified(),
        gradtape: start.map(|start| start.gradtape.clone()),
        started: start.map(|start| start.unix_seconds),
        seconds: first.and_then(|rank| rank.steps.passes().last()).map_or(0.0, |last| last.pass.seconds),
        optimizers: optimizers.map(|optimizer| optimizer.name.clone()).collect(),
        replayable_steps: first.map(replayable_steps).unwrap_or_default(),
        marks: marks.collect(),
        environment: first.map(|rank| rank.environment.clone()).unwrap_or_default(),
        notes: run.notes().into_iter().chain(first.and_then(why_running_on_ends)).collect(),
        missing: run.missing(),
    }
}
