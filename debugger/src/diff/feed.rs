//! Data on its way into a run. A worker or a thread delivers it whenever it is ready, so it has no place in the order of
//! the ops, and is compared where one of them reads it.

use crate::Node;
use gradtape_recorder::format::{EventId, OpDef, Phase};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;

/// The functions in which PyTorch receives a tensor from another process.
const RECEIVERS: [&str; 2] = ["rebuild_tensor", "rebuild_cuda_tensor"];

fn is_of_model(node: &Node) -> bool {
    node.node || node.phase() != Phase::Forward || node.site_facts().module.is_some()
}

fn is_from_a_worker(node: &Node) -> bool {
    node.def().name == OpDef::ARRIVAL
        && node.rank.names.site_frames(node.site).any(|frame| RECEIVERS.contains(&frame.function.as_str()))
}

pub(super) struct Feed {
    training_thread: u32,
    /// The storages whose values owe nothing to the model.
    data: FxHashSet<EventId>,
    /// The nodes that were taken, and whose results have not been compared yet.
    delivered: FxHashSet<EventId>,
}

impl Feed {
    pub fn of(rank: &Rank) -> Feed {
        let first = Node::all_in(rank, EventId(0)..rank.end_event()).find(is_of_model);
        let (data, delivered) = Default::default();
        Feed { training_thread: first.map_or(0, |node| node.thread), data, delivered }
    }

    /// Whether a node brings or prepares data beside the training. It must be asked of each node in turn.
    pub fn takes(&mut self, node: &Node) -> bool {
        let mut read = node.inputs.iter().filter(|input| input.access.reads()).map(|input| &input.tensor);
        let is_data = !is_of_model(node)
            && node.error.is_none()
            && node.tensors().all(|tensor| tensor.label.is_none())
            && read.all(|tensor| self.data.contains(&tensor.storage));
        for storage in node.writes().map(|output| output.tensor.storage) {
            _ = if is_data { self.data.insert(storage) } else { self.data.remove(&storage) };
        }
        let is_taken = is_data && (node.thread != self.training_thread || is_from_a_worker(node));
        self.delivered.extend(is_taken.then_some(node.id));
        is_taken
    }

    /// The inputs that were delivered to this op, and to none before it.
    pub fn first_read_by(&mut self, node: &Node) -> Vec<usize> {
        let is_new = |&input: &usize| node.inputs[input].tensor.writer.is_some_and(|it| self.delivered.remove(&it));
        (0..node.inputs.len()).filter(is_new).collect()
    }
}
