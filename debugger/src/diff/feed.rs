//! Data on its way into a run. A worker or a thread delivers it whenever it is ready, so it has no place in the order of
//! the ops, and is compared where one of them reads it.

use crate::Node;
use gradtape_recorder::format::{EventId, OpDef, Phase};
use rustc_hash::FxHashSet;

/// Whether a node brings data in, or prepares it beside the thread that trains.
pub(super) fn is_feeding(node: &Node, training_thread: Option<u32>) -> bool {
    let is_beside = training_thread.is_some_and(|thread| thread != node.thread);
    let is_of_model = node.node || node.phase() != Phase::Forward || node.site_facts().module.is_some();
    node.def().name == OpDef::ARRIVAL || (is_beside && !is_of_model && node.error.is_none())
}

/// For each run, the feeding nodes whose results have not been compared yet.
#[derive(Default)]
pub(super) struct Feed([FxHashSet<EventId>; 2]);

impl Feed {
    pub fn add(&mut self, side: usize, node: &Node) {
        self.0[side].insert(node.id);
    }

    /// The inputs in which both ops read such a result.
    pub fn read_by(&mut self, [a, b]: &[Node; 2]) -> Vec<usize> {
        let [of_a, of_b] = &mut self.0;
        let writers = a.inputs.iter().zip(&b.inputs).map(|(a, b)| a.tensor.writer.zip(b.tensor.writer));
        let mut is_new = |(a, b)| of_a.contains(&a) && of_b.remove(&b) && of_a.remove(&a);
        writers.enumerate().filter(|(_, writers)| writers.is_some_and(&mut is_new)).map(|(input, _)| input).collect()
    }
}
