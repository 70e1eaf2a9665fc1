//! What the summary keeps of learning: each parameter's fate, and the layers' history.

use super::{EventId, NameId, is_default};
use serde::{Deserialize, Serialize};

/// Counts for the whole run so far. A later record takes the place of the earlier ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parameters {
    pub before: EventId,
    pub parameters: Vec<Parameter>,
    pub holders: Vec<Holder>,
}

/// An optimizer, whether or not it ever steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// The site that made it, unless that was before the recording.
    pub made: Option<NameId>,
    /// Just past there.
    pub since: EventId,
    /// The site of its latest step.
    pub step: Option<NameId>,
    pub steps: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parameter {
    pub storage: EventId,
    pub label: Option<NameId>,
    pub dtype: String,
    /// The site of the first forward op that read it, and the number of the outermost module that ran then.
    pub used: Option<NameId>,
    pub model: Option<u32>,
    /// It is known for a parameter only by having had a gradient.
    #[serde(skip_serializing_if = "is_default")]
    pub bare: bool,
    /// Among the holders, if it takes gradients and one has it. With the learning rate of its group.
    pub holder: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub learning_rate: Option<f64>,
    /// The gradients that backward gave it, those that were not all 0, and how many of the latest were.
    pub gradients: u64,
    pub useful_gradients: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub zero_streak: u64,
    /// Of the latest one.
    pub gradient_rms: f64,
    /// The ops that wrote to it since the first backward pass.
    pub writes: u64,
    /// The updates that applied a useful gradient, and how many of the latest left every bit as it was.
    pub applied: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub idle_streak: u64,
    /// Those whose gradient had been added to one that was applied before.
    #[serde(skip_serializing_if = "is_default")]
    pub stale: u64,
    /// The gradients that were thrown away unapplied, and the steps of its holder that came just after that.
    #[serde(skip_serializing_if = "is_default")]
    pub dropped: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub emptied: u64,
    /// The site that last threw one away, if that is known.
    #[serde(skip_serializing_if = "is_default")]
    pub cleared: Option<NameId>,
}

/// The modules and parameters at one update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Layers {
    /// Just past the update.
    pub before: EventId,
    /// Each is a parameter's, or else a module's.
    pub labels: Vec<NameId>,
    /// Three little-endian `f32` for each.
    #[serde(with = "serde_bytes")]
    pub values: Vec<u8>,
}

impl Layers {
    /// For a module, its output's RMS and share of zeros. For a parameter, its RMS, its gradient's norm, and the size of
    /// its update relative to itself. NaN is unknown, and Inf stands for a tensor that was not finite.
    pub fn push(&mut self, label: NameId, values: [f32; 3]) {
        self.labels.push(label);
        self.values.extend(values.map(f32::to_le_bytes).as_flattened());
    }

    pub fn iter(&self) -> impl Iterator<Item = (NameId, [f32; 3])> {
        let values = self.values.as_chunks::<4>().0.as_chunks::<3>().0;
        self.labels.iter().zip(values).map(|(&label, values)| (label, values.map(f32::from_le_bytes)))
    }
}
