//! An index or a label out of range: its value, its bound, and where it came from.

use super::error::{self, LONGEST_TRAIL, brings_data, numbers_in, provenance};
use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure, Hop};
use crate::diagnose::search::incident::Incident;
use crate::words::number;
use crate::{Node, Run};
use gradtape_kernels::Stats;
use gradtape_ops::{Along, Indexing};
use gradtape_recorder::format::{Arg, Argument, Raised, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;

const MOST_EVENTS_SINCE_CHECK: u64 = 16;

pub struct IndexOutOfRange<'r> {
    raised: &'r Raised,
    refused: Refused<'r>,
}

enum Refused<'r> {
    ByOp(OutOfRange<'r>),
    /// On the CPU `one_hot` is no op. It reads out the least and the greatest class with this one, and refuses it.
    ByOneHot(Node<'r>, Trail<'r>),
}

/// What is wrong with an op's positions, by the recorded statistics. The op need not have raised.
pub struct OutOfRange<'r> {
    pub node: Node<'r>,
    indexing: Indexing,
    /// Among the op's inputs.
    table: usize,
    dim: usize,
    size: f64,
    trail: Trail<'r>,
}

/// A value, and the outputs that handed it on, from the one that first had it.
struct Trail<'r> {
    value: f64,
    writes: Vec<(Node<'r>, usize)>,
}

fn whole(value: f64) -> String {
    if value.abs() < 1e15 { (value as i64).to_string() } else { number(value) }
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
        let holds = |stats: Stats| (stats.min.trunc()..=stats.max.trunc()).contains(&value);
        written.start < read.end && read.start < written.end && output.stats.is_none_or(holds)
    })
}

fn range_text(stats: Option<Stats>) -> String {
    match stats {
        Some(Stats { min, max, .. }) if min == max => number(min),
        Some(Stats { min, max, .. }) => format!("{} to {}", number(min), number(max)),
        None => "unwritten memory".to_owned(),
    }
}

impl<'r> Trail<'r> {
    fn to(node: &Node<'r>, positions: &Tensor, value: f64) -> Trail<'r> {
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

    /// Where the value came from, with a space before it.
    fn text(&self) -> String {
        let Some((source, output)) = self.writes.first() else { return String::new() };
        let (place, written) = (source.place(), &source.outputs[*output]);
        let (layout, range) = (&written.tensor.layout, range_text(written.stats));
        if brings_data(source) {
            let (line, step) = (place.short_line(), place.step);
            return format!(" It was in the data: the {layout} that came in at {line} in step {step} holds {range}.");
        }
        let given = inputs_of(source, written).next().and_then(|(input, _)| source.input_stats(input));
        let given = given.map(|stats| format!(", from {}", range_text(Some(stats)))).unwrap_or_default();
        format!(" It comes from {}, which gave {range}{given}.", place.op_at())
    }

    fn hops(&self, reader: &Node) -> Vec<Hop> {
        let hops = self.writes.iter().map(|(node, output)| Hop::at(node, range_text(node.outputs[*output].stats)));
        hops.chain([Hop::at(reader, format!("refuses {}", whole(self.value)))]).collect()
    }
}

fn least_position(indexing: Indexing, size: f64) -> f64 {
    if indexing.wraps { -size } else { 0.0 }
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
            let valid = least_position(indexing, size)..size;
            let mut values =
                [stats.max, stats.min].into_iter().chain(named.filter(|it| (stats.min..=stats.max).contains(it)));
            let value = values.find(|value| !valid.contains(value) && Some(*value) != node.number("ignore_index"))?;
            Some(OutOfRange {
                node: node.clone(),
                indexing,
                table,
                dim,
                size,
                trail: Trail::to(node, positions, value),
            })
        })
    }

    pub fn text(&self) -> String {
        let [value, least, size] = [self.trail.value, least_position(self.indexing, self.size), self.size].map(whole);
        let table = &self.node.inputs[self.table].tensor;
        let bound = match self.indexing.along {
            Along::Rows => "the number of rows".to_owned(),
            Along::Classes => "the number of classes".to_owned(),
            Along::Flat => "the number of elements".to_owned(),
            Along::Dim | Along::Each => format!("the size of dimension {}", self.dim),
        };
        let maker = self.node.writers_of(table).next().map(|(maker, _)| maker);
        let origin = provenance(&self.node, table, maker.as_ref()).map(|it| format!(" ({it})")).unwrap_or_default();
        let (argument, layout, source) = (self.indexing.positions, &table.layout, self.trail.text());
        format!(
            "The argument {argument} holds {value}, and must be at least {least} and below {size}, {bound} of the \
             {layout}{origin}.{source}"
        )
    }

    fn advice(&self) -> String {
        let (value, needed) = (whole(self.trail.value), whole(self.trail.value + 1.0));
        match (self.indexing.along, self.trail.value < 0.0) {
            (Along::Classes, true) => format!("if {value} marks padding, make it the loss's ignore_index"),
            (Along::Classes, false) => format!(
                "number the classes from 0, give the model at least {needed} outputs, or make {value} the ignore_index"
            ),
            (Along::Rows, false) => format!("give the table at least {needed} rows, or keep the ids below its size"),
            _ => "correct the index where it is made".to_owned(),
        }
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

impl<'r> Rule<'r> for IndexOutOfRange<'r> {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        let (rank, raised) = (incident.rank, incident.error()?);
        let by_op = error::raising_op(rank, raised).and_then(|node| OutOfRange::of(&node));
        Some(IndexOutOfRange { raised, refused: by_op.map(Refused::ByOp).or_else(|| of_one_hot(rank, raised))? })
    }

    fn op(&self) -> Option<&Node<'r>> {
        if let Refused::ByOp(bad) = &self.refused { Some(&bad.node) } else { None }
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let (text, advice, path) = match &self.refused {
            Refused::ByOp(bad) => (bad.text(), bad.advice(), bad.trail.hops(&bad.node)),
            Refused::ByOneHot(extreme, trail) => {
                let text = format!("The classes hold {}.{}", whole(trail.value), trail.text());
                (text, "number the classes from 0, and keep them below num_classes".to_owned(), trail.hops(extreme))
            }
        };
        let explanation = Explanation::new("index_out_of_range", text).advising(advice);
        error::mistake(incident.rank, self.raised, self.op(), explanation, path)
    }
}
