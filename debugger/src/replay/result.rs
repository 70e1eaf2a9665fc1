//! What a replay found.

use crate::Place;
use crate::describe::StatsFacts;
use crate::words::{counted, series};
use gradtape_recorder::format::EventId;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fidelity {
    #[default]
    Identical,
    /// Other bits and nearly the same statistics, in an environment that differs from the recording's.
    Close,
    /// No op was seen to differ, but some did not run or could not be judged.
    Partial,
    Diverged,
}

#[derive(Debug, Default, Serialize)]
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

impl Difference {
    pub(super) fn by_error(place: Place, error: String) -> Difference {
        Difference { place, recorded: None, replayed: None, error: Some(error) }
    }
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

/// How the allocations fared.
#[derive(Debug, Serialize)]
pub struct Room {
    pub capacity_bytes: u64,
    pub allocations: u64,
    /// The most that was reserved, or alive where the trace has no allocator.
    pub peak_bytes: u64,
    /// Where the first request that found no room was made. `None` if all fitted.
    pub refused: Option<Place>,
    pub refused_bytes: Option<u64>,
    /// If all fitted up to the recorded failure: an estimate for all of its pass, and of the steps that a leak leaves.
    pub estimated_peak_bytes: Option<u64>,
    pub steps_left: Option<u64>,
    /// The capacity was asked for, and is not the recording's.
    #[serde(skip)]
    pub is_hypothetical: bool,
}

impl Room {
    pub fn fits(&self) -> bool {
        self.refused.is_none() && self.estimated_peak_bytes <= Some(self.capacity_bytes)
    }
}

/// What a wider dtype did to a step.
#[derive(Debug, Serialize)]
pub struct Precision {
    pub dtype: &'static str,
    /// Whether the failure went away. `None` if there was none, or too little of the step ran to tell.
    pub helps: Option<bool>,
    /// The op that gives NaN all the same, though the guilty one no longer fails.
    pub moved_to: Option<Place>,
    /// The ops that add most to the error, worst first, each line and op once.
    pub growth: Vec<Growth>,
}

/// The error of the recorded dtype against the wider one, as a share of the values' RMS, on both sides of an op.
#[derive(Clone, Debug, Serialize)]
pub struct Growth {
    #[serde(flatten)]
    pub place: Place,
    /// The output's, as recorded.
    pub dtype: &'static str,
    /// Of its worst input.
    pub before: f64,
    pub after: f64,
    /// Only the narrow output has non-finite values, which `after` leaves out.
    pub overflows: bool,
    /// The greatest magnitude in the wide output.
    pub peak: f64,
    #[serde(skip)]
    pub(super) op: EventId,
    /// The factor by which the error grew, times where it ended up. So an op that only passes on a large error ranks
    /// below the one that made it, and so does one that multiplies an error too small to matter.
    #[serde(skip)]
    pub(super) gain: f64,
}
