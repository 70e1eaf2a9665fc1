//! Unwritten memory often holds huge finite numbers, and then the first non-finite value is an innocent overflow.

use super::cause::Value;
use crate::Node;
use crate::node::covers;
use gradtape_ops::Results;
use gradtape_recorder::format::{Effect, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;

/// Far above what a model computes, and what most random bit patterns of 32 bits or more exceed somewhere.
const HUGE: f64 = 1e12;
const MOST_OPS: usize = 10_000;

enum Lead<'r> {
    Huge(Node<'r>, usize),
    Unwritten(Node<'r>, usize),
}

fn lead<'r>(reader: &Node<'r>, tensor: &Tensor) -> Option<Lead<'r>> {
    for (writer, index) in reader.writers_of(tensor).take(MOST_OPS) {
        let output = &writer.outputs[index];
        match output.stats {
            Some(stats) if stats.peak() >= HUGE => return Some(Lead::Huge(writer, index)),
            Some(_) if covers(&output.tensor.layout, &tensor.layout) => return None,
            None if output.effect == Effect::Unset && writer.traits().results == Results::Unwritten => {
                return Some(Lead::Unwritten(writer, index));
            }
            _ => {}
        }
    }
    None
}

/// The allocation behind an overflow, if its huge inputs lead back to one and nothing wrote them.
pub(super) fn behind(rank: &Rank, overflow: Value) -> Option<Value> {
    let (mut node, mut output) = (Node::get(rank, overflow.op)?, overflow.output);
    let mut saw_huge = node.inputs.iter().any(|input| input.stats.is_some_and(|stats| stats.peak() >= HUGE));
    for _ in 0..MOST_OPS {
        let floats =
            inputs_of(&node, node.outputs.get(output)?).filter(|(_, input)| input.tensor.layout.dtype.is_float());
        let sources = floats.filter_map(|(_, input)| lead(&node, &input.tensor));
        match sources.min_by_key(|source| matches!(source, Lead::Unwritten(..)))? {
            Lead::Huge(writer, index) => (node, output, saw_huge) = (writer, index, true),
            Lead::Unwritten(allocation, index) => {
                return saw_huge.then_some(Value { op: allocation.id, output: index, ..overflow });
            }
        }
    }
    None
}
