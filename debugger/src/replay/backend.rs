//! What a replay asks of the framework that runs its ops.

use crate::describe::StatsFacts;
use crate::{Error, Framework, Node};
use gradtape_kernels::Stats;
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::Rank;
use serde::Deserialize;

/// The standard deviation to add to an input's elements: `absolute`, and `relative` times each.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    pub absolute: f64,
    pub relative: f64,
}

/// What a backend found when it prepared for a keyframe.
#[derive(Debug, Deserialize)]
pub struct Ready {
    pub device: String,
    /// Whatever differs from the recording's environment and can change bits, in words.
    pub differences: Vec<String>,
    /// Another framework computed the recording. That goes without saying, so it is none of the differences.
    #[serde(skip)]
    pub is_other_framework: bool,
}

impl Ready {
    pub(super) fn may_give_other_bits(&self) -> bool {
        self.is_other_framework || !self.differences.is_empty()
    }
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
    /// For the framework that recorded the op, `randomness` is the generator's state. For another, it is the dropout
    /// mask that never left the op's kernel.
    fn run(&mut self, node: &Node, randomness: &[u8]) -> Result<Outcome, Error>;
    /// The statistics that the op which has just run gives with noise on each input, if this backend can tell. It changes
    /// no storage. Each `trial` has other noise.
    fn probe(&mut self, _node: &Node, _noise: &[Noise], _trial: u64) -> Option<Vec<Option<Stats>>> {
        None
    }
    fn free(&mut self, storage: EventId);
    /// The elements in row-major order.
    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error>;
}
