//! A diagnosis as the faces get it, and as its JSON has it.

use super::failure::Failure;
use super::origin::rows::Rows;
use super::search::incident::Verdict;
use super::spikes::BatchTensor;
use crate::Place;
use crate::memory::Account;
use crate::words::{counted, number};
use gradtape_recorder::format::Leap;
use serde::Serialize;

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
    pub memory: Option<Memory>,
    pub coverage: Coverage,
    /// Other attempts of the trace that failed, the latest first.
    pub failed_attempts: Vec<FailedAttempt>,
    pub notes: Vec<String>,
    pub missing: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Coverage {
    pub attempt: u32,
    pub ranks: usize,
    pub steps: u64,
    pub ops: u64,
    pub skipped_updates: u64,
    /// Of the first backward pass, and of the last.
    pub first_loss: Option<f64>,
    pub last_loss: Option<f64>,
    pub complete: bool,
    /// Why this is not the whole run, in a sentence. `None` if it is, or if a failure ended it.
    pub unfinished: Option<String>,
}

impl Coverage {
    /// What a run with no failure has shown, in sentences.
    pub fn harmless_extent(&self) -> String {
        let ranks = if self.ranks > 1 { format!(" on {} ranks", self.ranks) } else { String::new() };
        let mut text = format!(
            "No NaN or Inf did harm in {} and {}{ranks}.",
            counted(self.steps, "step"),
            counted(self.ops, "op")
        );
        let skipped = Some(self.skipped_updates).filter(|&count| count > 0);
        text.extend(skipped.map(|count| format!(" The gradient scaler skipped {}.", counted(count, "update"))));
        text
    }

    /// The first and the last, in a sentence.
    pub fn losses(&self) -> Option<String> {
        let [first, last] = [self.first_loss?, self.last_loss?].map(number);
        (self.steps > 1).then(|| format!("The loss went from {first} to {last}."))
    }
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

#[derive(Clone, Debug, Serialize)]
pub struct Remark {
    /// `overflow`, `underflow` or `nonfinite`.
    pub kind: &'static str,
    pub rank: u32,
    #[serde(flatten)]
    pub place: Place,
    pub text: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Spike {
    pub step: u64,
    /// Within the step, from 0.
    pub pass: u32,
    pub rank: u32,
    pub loss: Option<Leap>,
    pub gradient_norm: Option<Leap>,
    /// Both of those in words.
    pub text: String,
    /// The first op of the graph that gave much more than in the passes before.
    pub began: Option<Place>,
    /// That op's RMS over its usual one.
    pub growth: Option<f64>,
    pub batch: Vec<BatchTensor>,
    /// The one sample that accounts for most of it.
    pub rows: Option<Rows>,
    /// The program's latest mark.
    pub mark: Option<String>,
    pub replayable: bool,
}

#[derive(Debug, Serialize)]
pub struct Memory {
    #[serde(flatten)]
    pub account: Account,
    pub remedies: Vec<Remedy>,
    /// For a run that did not fail and leaks.
    pub warning: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Remedy {
    /// `drop_reference`, `checkpoint` or `smaller_batch`.
    pub kind: &'static str,
    pub change: String,
    pub estimated_peak_bytes: u64,
}
