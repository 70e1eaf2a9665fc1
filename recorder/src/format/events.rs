//! The event stream: every op, and what happens to memory between them.

use super::{Arg, EventId, NameId, Record, Stream, Tensor, is_default, tensor::wire_stats};
use gradtape_kernels::Stats;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Op(Op),
    /// A storage is first seen. This event's id is the storage's.
    Storage {
        bytes: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        device: Option<NameId>,
    },
    Resize {
        storage: EventId,
        bytes: u64,
    },
    Free {
        storage: EventId,
    },
    Allocator(AllocatorEvent),
    Samples(Samples),
}

/// A data loader has given a batch. Each of its storages has a row for each of these places in the data set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub storages: Vec<EventId>,
    pub indices: Vec<u64>,
}

impl Record for Event {
    const STREAM: Stream = Stream::Events;

    fn may_hold_text(&self) -> bool {
        matches!(self, Event::Op(Op { error: Some(_), .. }))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Op {
    pub site: NameId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub thread: u32,
    /// Gradient mode was on, which some kernels look at.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grad: bool,
    /// It added a node to an autograd graph, which may keep its tensors alive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: bool,
    /// It ran in inference mode, so autograd refuses its results.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inference: bool,
    /// In a loop of compiled code, the turn of the innermost, from 0. A derivative has its forward op's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub iteration: Option<u64>,
    /// The op that this one differentiates.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forward: Option<EventId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Arg>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Input>,
    /// The tensors that it returned, in order, then the arguments that it wrote and did not return.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Output>,
    /// A number that it returned, as `.item()` does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Arg>,
    /// The message of the error that it raised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Set in a collective, and in each `gradtape.received` that shows one of its results.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective: Option<Collective>,
}

/// Ranks begin a group's collectives in the same order, so this finds one op on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    pub group: NameId,
    pub number: u64,
}

/// What an op does with the values of a tensor that it is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    #[default]
    Read,
    Update,
    Overwrite,
    /// Only its shape or its storage's identity matters.
    Ignore,
}

impl Access {
    pub fn reads(self) -> bool {
        matches!(self, Access::Read | Access::Update)
    }

    pub fn writes(self) -> bool {
        matches!(self, Access::Update | Access::Overwrite)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub tensor: Tensor,
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Access,
    /// In an op over lists of tensors, its place in its list. It affects only outputs at the same place.
    #[serde(rename = "lane", default, skip_serializing_if = "is_default")]
    pub list_index: Option<u32>,
    /// Of exactly this view before the op, without a digest. Present when the op raised or met a non-finite value.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "wire_stats")]
    pub stats: Option<Stats>,
    /// Its value where the op's output first went bad, if it broadcasts to that output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<f64>,
}

impl Input {
    /// Whether its statistics show a NaN or an infinity.
    pub fn is_non_finite(&self) -> bool {
        self.stats.is_some_and(|stats| !stats.is_finite())
    }
}

/// What an op did to a tensor that came out of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// It made and filled a new storage.
    #[default]
    New,
    /// It made a new storage whose contents mean nothing, or nothing that statistics could describe.
    Unset,
    /// It wrote to this view of an existing storage.
    Written,
    /// It only made another view.
    Alias,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub tensor: Tensor,
    #[serde(default, skip_serializing_if = "is_default")]
    pub effect: Effect,
    #[serde(rename = "lane", default, skip_serializing_if = "is_default")]
    pub list_index: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "wire_stats")]
    pub stats: Option<Stats>,
    /// The program asked for the non-finite values that begin here, as with a mask.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deliberate: bool,
    /// The first few row-major positions of the non-finite values that begin here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bad: Vec<u64>,
}

impl Output {
    /// Whether its statistics show a NaN or an infinity.
    pub fn is_non_finite(&self) -> bool {
        self.stats.is_some_and(|stats| !stats.is_finite())
    }

    /// Whether it has values, and no statistics of them.
    pub fn is_unmeasured(&self) -> bool {
        matches!(self.effect, Effect::New | Effect::Written) && self.stats.is_none()
    }
}

/// A step of a caching allocator: blocks are what tensors get, segments are what the driver gives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocatorEvent {
    pub action: AllocatorAction,
    #[serde(default, skip_serializing_if = "is_default")]
    pub device: Option<NameId>,
    pub address: u64,
    pub bytes: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub requested_bytes: Option<u64>,
    /// With a refusal, the most that could be reserved at the time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacity_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stream: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub op: Option<EventId>,
    /// `None` for a workspace inside an op.
    #[serde(default, skip_serializing_if = "is_default")]
    pub storage: Option<EventId>,
}

impl AllocatorEvent {
    pub fn new(action: AllocatorAction, device: Option<NameId>, address: u64, bytes: u64) -> AllocatorEvent {
        let (requested_bytes, capacity_bytes, op, storage) = Default::default();
        AllocatorEvent { action, device, address, bytes, requested_bytes, capacity_bytes, stream: 0, op, storage }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AllocatorAction {
    BlockAlloc,
    BlockFreeRequested,
    BlockFree,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Refused,
    #[serde(other)]
    Other,
}

impl Event {
    fn for_each_id(&mut self, mut visit: impl FnMut(&mut EventId)) {
        match self {
            Event::Op(op) => {
                let inputs = op.inputs.iter_mut().map(|input| &mut input.tensor);
                for tensor in inputs.chain(op.outputs.iter_mut().map(|output| &mut output.tensor)) {
                    visit(&mut tensor.storage);
                    tensor.writer.iter_mut().for_each(&mut visit);
                }
                op.forward.iter_mut().for_each(visit);
            }
            Event::Resize { storage, .. } | Event::Free { storage } => visit(storage),
            Event::Allocator(event) => event.op.iter_mut().chain(&mut event.storage).for_each(visit),
            Event::Samples(samples) => samples.storages.iter_mut().for_each(visit),
            Event::Storage { .. } => {}
        }
    }

    /// Turns ids from `horizon` on into distances. Those repeat from step to step, as older ids do, so both compress.
    pub(crate) fn make_relative(&mut self, own: EventId, horizon: EventId) {
        self.for_each_id(|id| {
            if (horizon..own).contains(id) {
                id.0 = id.0.wrapping_sub(own.0);
            }
        });
    }

    pub(crate) fn make_absolute(&mut self, own: EventId) {
        self.for_each_id(|id| {
            if (id.0 as i64) < 0 {
                id.0 = id.0.wrapping_add(own.0);
            }
        });
    }
}
