//! An index or a label out of range: its value, its bound, and where it came from.

use super::{LONGEST_TRAIL, Mistake, brings_data, hop, numbers_in, op_at, origin};
use crate::Node;
use crate::diagnose::Hop;
use crate::listed;
use crate::words::number;
use gradtape_kernels::Stats;
use gradtape_recorder::format::{Arg, Argument, EventId, Raised, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;

const MECHANISM: &str = "index_out_of_range";
const MOST_EVENTS_SINCE_CHECK: u64 = 16;

/// Which dimension of the table an op's positions point into.
#[derive(Clone, Copy)]
enum Along {
    Rows,
    Classes,
    /// The one that the op's `dim` names.
    Dim,
    /// The positions are a list, with an entry for each dimension.
    Each,
    Flat,
}

/// Ops that take positions: the argument with them, the argument that they point into, along what, and whether a
/// negative one counts from the end.
const INDEXING: [(&str, &str, &str, Along, bool); 7] = [
    ("embedding embedding_bag embedding_bag_forward_only", "indices", "weight", Along::Rows, false),
    ("embedding_renorm", "indices", "self", Along::Rows, true),
    ("nll_loss_forward nll_loss2d_forward multi_margin_loss", "target", "self", Along::Classes, false),
    (
        "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce",
        "index",
        "self",
        Along::Dim,
        false,
    ),
    ("index_fill", "index", "self", Along::Dim, true),
    ("index unsafe_index index_put index_put_impl unsafe_index_put", "indices", "self", Along::Each, true),
    ("take put", "index", "self", Along::Flat, true),
];

struct OutOfRange {
    argument: &'static str,
    along: Along,
    /// Among the op's inputs, as is `table`.
    positions: usize,
    table: usize,
    dim: usize,
    value: f64,
    least: f64,
    size: f64,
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
        (Along::Dim, _) => (node.argument("dim")?.as_number()? as i64).checked_rem_euclid(rank as i64)? as usize,
        (Along::Classes, _) => usize::from(rank > 1),
        _ => 0,
    };
    Some(vec![(positions.as_input()?, dim)])
}

fn out_of_range(node: &Node) -> Option<OutOfRange> {
    let &(_, argument, table, along, wraps) = INDEXING.iter().find(|(names, ..)| listed(names, node.base_name()))?;
    let table = node.argument(table)?.as_input()?;
    let layout = &node.inputs[table].tensor.layout;
    let ignored = node.argument("ignore_index").and_then(|ignored| ignored.as_number());
    position_inputs(node, node.argument(argument)?, along, layout.shape.len())?.into_iter().find_map(
        |(positions, dim)| {
            let own = &node.inputs[positions].tensor.layout;
            let stats = node.input_stats(positions).filter(|_| own.numel() > 0 && !own.dtype.is_float())?;
            let size = if matches!(along, Along::Flat) { layout.numel() } else { *layout.shape.get(dim)? } as f64;
            let least = if wraps { -size } else { 0.0 };
            // An ignored label may be the extreme, and then only the error names the bad one.
            let message = node.error.as_deref().filter(|text| text.contains("out of bounds")).unwrap_or_default();
            let named = numbers_in(message).next().map(|value| value as f64).filter(|&value| spans(&stats, value));
            let mut values = [stats.max, stats.min].into_iter().chain(named);
            let value = values.find(|value| !(least..size).contains(value) && Some(*value) != ignored)?;
            Some(OutOfRange { argument, along, positions, table, dim, value, least, size })
        },
    )
}

fn spans(stats: &Stats, value: f64) -> bool {
    (stats.min..=stats.max).contains(&value)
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

/// The ops that handed the value on, from the one that first had it.
fn trail<'r>(node: &Node<'r>, positions: &Tensor, value: f64) -> Vec<(Node<'r>, usize)> {
    let first = writer_of(node, positions, value);
    let earlier = |(node, output): &(Node<'r>, usize)| {
        let names = node.input_names();
        let is_position = |input: usize| names[input].is_some_and(|name| listed("index indices mask", name));
        let inputs = inputs_of(node, &node.outputs[*output]).filter(|(input, _)| !is_position(*input));
        inputs.filter(|_| node.flow().moves).find_map(|(_, input)| writer_of(node, &input.tensor, value))
    };
    let mut trail: Vec<_> = std::iter::successors(first, earlier).take(LONGEST_TRAIL).collect();
    trail.reverse();
    trail
}

fn range_text(stats: Option<Stats>) -> String {
    match stats {
        Some(Stats { min, max, .. }) if min == max => number(min),
        Some(Stats { min, max, .. }) => format!("{} to {}", number(min), number(max)),
        None => "unwritten memory".to_owned(),
    }
}

fn source_text(source: &Node, output: usize) -> String {
    let (place, written) = (source.place(), &source.outputs[output]);
    let (layout, range) = (&written.tensor.layout, range_text(written.stats));
    if brings_data(source) {
        let line = place.short_line();
        return format!(
            "It was in the data: the {layout} that came in at {line} in step {} holds {range}.",
            place.step
        );
    }
    let given = inputs_of(source, written).next().and_then(|(input, _)| source.input_stats(input));
    let given = given.map(|stats| format!(", from {}", range_text(Some(stats)))).unwrap_or_default();
    format!("It comes from {}, which gave {range}{given}.", op_at(source))
}

fn account(node: &Node, bad: &OutOfRange) -> (String, Vec<Hop>) {
    let [value, least, size] = [bad.value, bad.least, bad.size].map(whole);
    let table = &node.inputs[bad.table].tensor;
    let bound = match bad.along {
        Along::Rows => "the number of rows".to_owned(),
        Along::Classes => "the number of classes".to_owned(),
        Along::Flat => "the number of elements".to_owned(),
        Along::Dim | Along::Each => format!("the size of dimension {}", bad.dim),
    };
    let text = format!(
        "The argument {} holds {value}, and must be at least {least} and below {size}, {bound} of the {}{}.",
        bad.argument,
        table.layout,
        origin(node, table).map(|origin| format!(" ({origin})")).unwrap_or_default()
    );
    with_source(text, node, &node.inputs[bad.positions].tensor, bad.value)
}

fn with_source(mut text: String, node: &Node, positions: &Tensor, value: f64) -> (String, Vec<Hop>) {
    let trail = trail(node, positions, value);
    text.extend(trail.first().map(|(source, output)| format!(" {}", source_text(source, *output))));
    let hops = trail.iter().map(|(node, output)| hop(node, range_text(node.outputs[*output].stats)));
    (text, hops.chain([hop(node, format!("refuses {}", whole(value)))]).collect())
}

/// What is wrong with an op's positions, by the recorded statistics. The op need not have raised.
pub(in crate::diagnose) fn bad_index(node: &Node) -> Option<String> {
    Some(account(node, &out_of_range(node)?).0)
}

pub(super) fn explain<'r>(node: &Node<'r>) -> Option<Mistake<'r>> {
    let bad = out_of_range(node)?;
    let (explanation, path) = account(node, &bad);
    let (value, needed) = (whole(bad.value), whole(bad.value + 1.0));
    let advice = match (bad.along, bad.value < 0.0) {
        (Along::Classes, true) => format!("if {value} marks padding, make it the loss's ignore_index"),
        (Along::Classes, false) => format!(
            "number the classes from 0, give the model at least {needed} outputs, or make {value} the ignore_index"
        ),
        (Along::Rows, false) => format!("give the table at least {needed} rows, or keep the ids below its size"),
        _ => "correct the index where it is made".to_owned(),
    };
    let (op, advice) = (Some(node.clone()), Some(advice));
    Some(Mistake { op, mechanism: MECHANISM, explanation, advice, path, saved_by: None })
}

/// On the CPU `one_hot` is no op. It reads out the least and the greatest class, and refuses one of them.
pub(super) fn explain_one_hot<'r>(rank: &'r Rank, raised: &Raised) -> Option<Mistake<'r>> {
    let recent = EventId(raised.before.0.saturating_sub(MOST_EVENTS_SINCE_CHECK))..raised.before;
    let check =
        Node::all_in(rank, recent).rfind(Node::reads_out).filter(|_| raised.message.contains("Class values"))?;
    let Some(Arg::Int(value)) = check.result else { return None };
    let (extreme, _) = check.writers_of(&check.inputs.first()?.tensor).next()?;
    let text = format!("The classes hold {value}.");
    let (explanation, path) = with_source(text, &extreme, &extreme.inputs.first()?.tensor, value as f64);
    let advice = Some("number the classes from 0, and keep them below num_classes".to_owned());
    Some(Mistake { op: None, mechanism: MECHANISM, explanation, advice, path, saved_by: None })
}
