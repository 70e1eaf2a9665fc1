//! The values that a diagnosis can have at little cost, though nobody has asked for a replay.

use super::cursor::{Cursor, Operand, values_in};
use super::{EngineBackend, keyframe_holding};
use crate::Node;
use crate::node::dense_bytes;
use gradtape_kernels::{Layout, View};
use rustc_hash::FxHashSet;

const MOST_EVENTS: u64 = 20_000;
const MOST_VALUES: u64 = 1 << 22;
/// Read from the keyframe, or computed on the way.
const MOST_BYTES: u64 = 32 << 20;

fn values(node: &Node, input: usize, only_copies: bool) -> Option<Vec<f64>> {
    let layout =
        node.inputs.get(input).map(|it| Layout::contiguous(it.tensor.layout.dtype, &it.tensor.layout.shape))?;
    let keyframe =
        keyframe_holding(node.rank, node.id).filter(|it| node.id.0.saturating_sub(it.events.start.0) <= MOST_EVENTS)?;
    let (mut weights, mut bytes) = (FxHashSet::default(), 0u64);
    for op in Node::all_in(node.rank, keyframe.events.start..node.id) {
        weights
            .extend(op.inputs.iter().filter(|it| only_copies && it.tensor.label.is_some()).map(|it| it.tensor.storage));
        let computed = op.writes().filter(|_| !only_copies).map(|output| dense_bytes(&output.tensor.layout));
        bytes = computed.fold(bytes, u64::saturating_add);
    }
    let loaded = values_in(node.rank, &keyframe).filter(|it| it.before <= node.id && !weights.contains(&it.storage));
    (loaded.map(|value| value.bytes).fold(bytes, u64::saturating_add) <= MOST_BYTES && layout.numel() <= MOST_VALUES)
        .then_some(())?;
    let mut engine = EngineBackend::within_free_memory().ok()?;
    let cursor = Cursor::begin(node.rank, &keyframe, &mut engine).ok()?.0.without(&weights, only_copies);
    let bytes = Cursor::values(&mut Some(cursor), node, Operand::Input(input), &mut engine).ok()?;
    let view = View::new(&bytes, &layout).ok()?;
    (0..layout.numel()).map(|at| view.get(at)).collect()
}

/// Of an input that is stored, or only copied from what is, as a batch is. In row-major order.
pub(crate) fn copied_values(node: &Node, input: usize) -> Option<Vec<f64>> {
    values(node, input, true)
}

/// Of any input of a small model.
pub(crate) fn computed_values(node: &Node, input: usize) -> Option<Vec<f64>> {
    values(node, input, false)
}
