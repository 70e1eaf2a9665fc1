//! An index or a label out of range: its value, its bound, and where it came from.

use super::error::{self, LONGEST_TRAIL, numbers_in};
use crate::Node;
use crate::diagnose::origin::rows::{self, Rows};
use crate::replay::copied_values;
use gradtape_kernels::Stats;
use gradtape_ops::{Along, Indexing};
use gradtape_recorder::format::{Arg, Argument, Raised, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;
use std::ops::Range;

const MOST_EVENTS_SINCE_CHECK: u64 = 16;

pub enum Refused<'r> {
    ByOp(OutOfRange<'r>),
    /// On the CPU `one_hot` is no op. It reads out the least and the greatest class with this one, and refuses it.
    ByOneHot(Node<'r>, Trail<'r>),
}

/// What is wrong with an op's positions, by the recorded statistics. The op need not have raised.
pub struct OutOfRange<'r> {
    pub node: Node<'r>,
    pub indexing: Indexing,
    /// Among the op's inputs.
    pub table: usize,
    pub dim: usize,
    pub valid: Range<f64>,
    pub trail: Trail<'r>,
    /// The input that has the value.
    pub positions: usize,
}

/// A value, and the outputs that handed it on, from the one that first had it.
pub struct Trail<'r> {
    pub value: f64,
    pub writes: Vec<(Node<'r>, usize)>,
}

/// Each input that holds positions, with the dimension that it points into.
fn position_inputs(node: &Node, positions: Argument, along: Along, rank: usize) -> Option<Vec<(usize, usize)>> {
    let dim = match (along, &positions) {
        (Along::Each, Argument::List(items)) => {
            let (mut found, mut dim) = (Vec::new(), 0);
            for item in items {
                let layout = item.as_input().map(|input| (input, &node.inputs[input].tensor.layout));
                // A mask holds no positions, and takes as many dimensions as it has.
                let mask = layout.filter(|(_, layout)| layout.dtype.size_bytes() == 1);
                found.extend(layout.filter(|_| mask.is_none()).map(|(input, _)| (input, dim)));
                dim += mask.map_or(1, |(_, layout)| layout.shape.len());
            }
            return Some(found);
        }
        (Along::Dim, _) => (node.number("dim")? as i64).checked_rem_euclid(rank as i64)? as usize,
        (Along::Classes, _) => usize::from(rank > 1),
        _ => 0,
    };
    Some(vec![(positions.as_input()?, dim)])
}

/// The last op that can have put the value in a tensor.
fn writer_of<'r>(node: &Node<'r>, tensor: &Tensor, value: f64) -> Option<(Node<'r>, usize)> {
    node.writers_of(tensor).take(LONGEST_TRAIL).find(|(writer, output)| {
        let output = &writer.outputs[*output];
        let (written, read) = (output.tensor.layout.span(), tensor.layout.span());
        // A cast to integers drops the fraction.
        let holds = |Stats { min, max, .. }| (min.min(min.trunc())..=max.max(max.trunc())).contains(&value);
        written.start < read.end && read.start < written.end && output.stats.is_none_or(holds)
    })
}

impl<'r> Trail<'r> {
    pub fn to(node: &Node<'r>, positions: &Tensor, value: f64) -> Trail<'r> {
        let earlier = |(node, output): &(Node<'r>, usize)| {
            let names = node.input_names();
            let is_position = |input: usize| matches!(names[input], Some("index" | "indices" | "mask"));
            let inputs = inputs_of(node, &node.outputs[*output]).filter(|(input, _)| !is_position(*input));
            inputs.filter(|_| node.traits().moves).find_map(|(_, input)| writer_of(node, &input.tensor, value))
        };
        let mut writes: Vec<_> =
            std::iter::successors(writer_of(node, positions, value), earlier).take(LONGEST_TRAIL).collect();
        writes.reverse();
        Trail { value, writes }
    }

    /// What the op that first had the value was given.
    pub fn given(&self) -> Option<Stats> {
        let (source, output) = self.writes.first()?;
        source.input_stats(inputs_of(source, &source.outputs[*output]).next()?.0)
    }
}

impl<'r> OutOfRange<'r> {
    pub fn of(node: &Node<'r>) -> Option<OutOfRange<'r>> {
        let indexing = node.traits().indexing?;
        let table = node.argument(indexing.table)?.as_input()?;
        let layout = &node.inputs[table].tensor.layout;
        // An ignored label may be the extreme, and then only the error names the bad one.
        let message = node.error.as_deref().filter(|text| text.contains("out of bounds"));
        let named = message.and_then(|text| numbers_in(text).next()).map(|value| value as f64);
        let inputs = position_inputs(node, node.argument(indexing.positions)?, indexing.along, layout.shape.len())?;
        inputs.into_iter().find_map(|(input, dim)| {
            let positions = &node.inputs[input].tensor;
            let has_positions = positions.layout.numel() > 0 && !positions.layout.dtype.is_float();
            let stats = node.input_stats(input).filter(|_| has_positions)?;
            let size = if indexing.along == Along::Flat { layout.numel() } else { *layout.shape.get(dim)? } as f64;
            let valid = if indexing.wraps { -size..size } else { 0.0..size };
            let mut values =
                [stats.max, stats.min].into_iter().chain(named.filter(|it| (stats.min..=stats.max).contains(it)));
            let value = values.find(|value| !valid.contains(value) && Some(*value) != node.number("ignore_index"))?;
            let trail = Trail::to(node, positions, value);
            Some(OutOfRange { node: node.clone(), indexing, table, dim, valid, trail, positions: input })
        })
    }

    /// The sample that has the value, if a keyframe gives the positions.
    pub fn rows(&self) -> Option<Rows> {
        let position = copied_values(&self.node, self.positions)?.iter().position(|&it| it == self.trail.value)?;
        rows::behind_input(&self.node, self.positions, position as u64)
    }

    pub fn table_maker(&self) -> Option<Node<'r>> {
        self.node.writers_of(&self.node.inputs[self.table].tensor).next().map(|(maker, _)| maker)
    }
}

fn of_one_hot<'r>(rank: &'r Rank, raised: &Raised) -> Option<Refused<'r>> {
    let check = Node::before(rank, raised.before, MOST_EVENTS_SINCE_CHECK).rfind(Node::reads_out);
    let check = check.filter(|_| raised.message.contains("Class values"))?;
    let Some(Arg::Int(value)) = check.result else { return None };
    let (extreme, _) = check.writers_of(&check.inputs.first()?.tensor).next()?;
    let trail = Trail::to(&extreme, &extreme.inputs.first()?.tensor, value as f64);
    Some(Refused::ByOneHot(extreme, trail))
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<Refused<'r>> {
    let by_op = error::raising_op(rank, raised).and_then(|node| OutOfRange::of(&node));
    by_op.map(Refused::ByOp).or_else(|| of_one_hot(rank, raised))
}
