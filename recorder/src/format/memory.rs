//! What the summary says of memory.

use super::{AllocatorEvent, EventId, NameId, Record, Stream, Tensor, is_default};
use serde::{Deserialize, Serialize};

/// A request for memory that was refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryFault {
    pub device: Option<NameId>,
    pub requested_bytes: u64,
    pub capacity_bytes: Option<u64>,
    /// What the driver still had to give.
    pub free_bytes: Option<u64>,
    /// What other processes held of the capacity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outside_bytes: Option<u64>,
    /// The largest tensor that was asked for. Its storage means nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<Tensor>,
}

/// The bytes in one device's storages during a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    #[serde(skip_serializing_if = "is_default")]
    pub device: Option<NameId>,
    pub peak_bytes: u64,
    pub end_bytes: u64,
}

/// All that was alive before an event, which stands in for the earlier events where a trace lacks them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "WireCensus", into = "WireCensus")]
pub struct Census {
    pub before: EventId,
    pub alive: Vec<Alive>,
    /// Steps that make the allocators' segments and blocks. A block's `storage` is an id in `alive`.
    pub allocator: Vec<AllocatorEvent>,
}

/// Ids and addresses climb in small and regular steps. As differences they compress to a fifth.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct WireCensus {
    before: EventId,
    alive: Vec<Alive>,
    allocator: Vec<AllocatorEvent>,
}

impl WireCensus {
    /// `recode` is given each number, and a place to keep the one before it in the same field.
    fn recoded(mut self, recode: impl Fn(u64, &mut u64) -> u64) -> WireCensus {
        let event = |id: &mut EventId, before: &mut u64| id.0 = recode(id.0, before);
        let name = |id: &mut NameId, before: &mut u64| id.0 = recode(id.0.into(), before) as u32;
        let [id, op, site, label, address, storage] = &mut [0; 6];
        for alive in &mut self.alive {
            event(&mut alive.id, id);
            alive.op.iter_mut().for_each(|it| event(it, op));
            alive.site.iter_mut().for_each(|it| name(it, site));
            alive.tensor.iter_mut().flat_map(|tensor| &mut tensor.label).for_each(|it| name(it, label));
        }
        for step in &mut self.allocator {
            step.address = recode(step.address, address);
            step.storage.iter_mut().for_each(|it| event(it, storage));
        }
        self
    }
}

impl From<Census> for WireCensus {
    fn from(Census { before, alive, allocator }: Census) -> WireCensus {
        let difference = |number: u64, before: &mut u64| number.wrapping_sub(std::mem::replace(before, number));
        WireCensus { before, alive, allocator }.recoded(difference)
    }
}

impl From<WireCensus> for Census {
    fn from(wire: WireCensus) -> Census {
        let WireCensus { before, alive, allocator } = wire.recoded(|difference, sum| {
            *sum = sum.wrapping_add(difference);
            *sum
        });
        Census { before, alive, allocator }
    }
}

impl Record for Census {
    const STREAM: Stream = Stream::Censuses;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Alive {
    pub id: EventId,
    pub bytes: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub device: Option<NameId>,
    pub op: Option<EventId>,
    pub site: Option<NameId>,
    /// As its op gave it, with its latest label.
    pub tensor: Option<Tensor>,
    #[serde(skip_serializing_if = "is_default")]
    pub workspace: bool,
    /// An op that made an autograd node took it or gave it.
    #[serde(skip_serializing_if = "is_default")]
    pub in_graph: bool,
}

/// A variable of the program through which tensors could be reached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub before: EventId,
    /// As in `metric.scores`.
    pub name: String,
    /// How many tensors it held, and a few of them.
    pub tensors: u64,
    pub sample: Vec<Tensor>,
}
