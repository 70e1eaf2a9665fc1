//! A script that shows a failure with its framework alone.

mod dialect;
mod source;

use crate::describe::device_name;
use crate::diagnose::{Failure, Question, Verdict, diagnose};
use crate::memory::{Inventory, Refusal, total, totals};
use crate::replay::{Backend, keyframe_holding, values_in};
use crate::report::{Array, NEEDS_VALUES, Options, draft};
use crate::{Error, Node, Output, Run, unanswerable};
use dialect::filled;
use gradtape_recorder::format::{EventId, Report, Reproducer, Summary, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::Kind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use source::{Source, comment, quoted};
use std::cmp::Reverse;

const MOST_OPS: usize = 64;
const MOST_LINES_OF_MEMORY: usize = 12;
const MOST_OVERWRITTEN: usize = 16;

fn reproducer_ops(source: &mut Source, rank: &Rank, reproducer: &Reproducer, kind: Option<Kind>) -> Result<(), Error> {
    let keyframe = keyframe_holding(rank, reproducer.witness);
    let values = keyframe.iter().flat_map(|keyframe| values_in(rank, keyframe));
    let stored: FxHashMap<_, _> = values.map(|value| (value.storage, value.blocks)).collect();
    // A forged report could make much of little, by repeating a block or by a view that overlaps itself.
    let values_of = |tensor: &Tensor| {
        let bytes = stored.get(&tensor.storage)?.iter().unique().filter_map(|&block| rank.block(block)).concat();
        let is_stored_whole = tensor.layout.numel() <= bytes.len() as u64;
        Array::in_storage(&tensor.layout, bytes).filter(|values| is_stored_whole || values.is_filled())
    };
    let dialect = source.dialect;
    let leaf = |tensor: &Tensor| match values_of(tensor) {
        Some(values) => Source::literal(dialect, &values),
        None => Source::shaped(dialect, dialect.empty, &tensor.layout),
    };
    for node in
        Node::all_in(rank, reproducer.first_event..EventId(reproducer.witness.0.saturating_add(1))).take(MOST_OPS)
    {
        let outputs = source.call(&node, leaf)?;
        let Some(kind) = kind.filter(|_| node.id == reproducer.witness) else { continue };
        let bad = node.outputs.iter().position(|output| kind.count(output.stats.as_ref()) > 0).unwrap_or(0);
        let (result, message) =
            (outputs.get(bad).cloned().unwrap_or_default(), format!("{} gave {}", node.def().name, kind.name()));
        let test = filled(if kind == Kind::Nan { dialect.has_nan } else { dialect.has_inf }, &[("x", &result)]);
        source.line(&format!("\nprint({result})\nassert not {test}, {}", quoted(&message)));
    }
    Ok(())
}

/// Autograd needs no values to see that a tensor which it saved has been written to.
fn overwriting_ops(source: &mut Source, saver: &Node, writer: &Node) -> Result<(), Error> {
    let dialect = source.dialect;
    let shaped =
        |value, tensor: &Tensor| Source::shaped(dialect, &filled(dialect.full, &[("value", value)]), &tensor.layout);
    let leaf = |tensor: &Tensor| match tensor.layout.dtype.is_float() {
        true => format!("{}.requires_grad_().clone()", shaped("1", tensor)),
        false => shaped("0", tensor),
    };
    let saved = source.call(saver, leaf)?;
    let mut written = writer.outputs.iter().map(|output| &output.tensor);
    let shared = written.find_map(|it| saver.tensors().find(|own| own.storage == it.storage).map(|own| (it, own)));
    match shared {
        Some((it, own)) if it.layout == own.layout && writer.grad && writer.inputs.len() <= MOST_OVERWRITTEN => {
            source.call(writer, leaf)?;
        }
        Some((_, own)) => source.overwrite(writer, own),
        None => return unanswerable("the trace does not show which tensor was overwritten"),
    }
    source.line(&format!("\n{}.sum().backward()", saved.first().cloned().unwrap_or_default()));
    Ok(())
}

/// What was alive, by line, and then the request that found no room.
fn allocations(source: &mut Source, refusal: &Refusal, rank: &Rank) {
    let (inventory, fault) = (Inventory::at(rank, refusal.at), &refusal.fault);
    let live = inventory.live().filter(|live| live.device == fault.device).map(|live| {
        let place = live.place(rank);
        (format!("{}: {}", place.short_line(), place.source.as_deref().unwrap_or_default().trim()), live.bytes)
    });
    let mut lines = totals(live).into_iter().sorted_by_key(|(_, bytes)| Reverse(*bytes)).collect_vec();
    let rest = total(lines.drain(lines.len().min(MOST_LINES_OF_MEMORY)..).map(|(_, bytes)| bytes));
    let capacity = refusal.step.as_ref().and_then(|step| step.capacity_bytes).or(fault.capacity_bytes);
    source.line(&format!("capacity = {}", capacity.map_or("inf".to_owned(), |bytes| bytes.to_string())));
    source.line(&filled(
        "held = []


def hold(size):
    # Stands in for the recorded device, where this one is larger.
    if sum(map(len, held)) + size > capacity:
        raise {no_room}(f\"no room for {size} bytes within {capacity}\")
    held.append({bytes})

",
        &[("no_room", source.dialect.no_room), ("bytes", source.dialect.bytes)],
    ));
    let idle = inventory.reserved_bytes(fault.device).unwrap_or(0).saturating_sub(inventory.live_bytes(fault.device));
    let others = [
        ("all other lines", rest),
        ("rounding, and holes in the allocator's segments", idle),
        ("other processes", fault.outside_bytes.unwrap_or(0)),
        ("the request that failed", refusal.step.as_ref().map_or(0, |step| step.bytes).max(fault.requested_bytes)),
    ];
    lines.extend(others.map(|(what, bytes)| (what.to_owned(), bytes)));
    for (what, bytes) in lines.into_iter().filter(|&(_, bytes)| bytes > 0) {
        source.line(&format!("hold({bytes})  {}", comment(&what)));
    }
}

pub struct Script {
    pub text: String,
    /// Some of the run's own values are in it.
    pub has_values: bool,
}

/// `run` is a report.
fn script(run: &Run) -> Result<Script, Error> {
    let diagnosis = diagnose(run, &Question::default())?;
    let Some(failure @ Failure { witness, .. }) = &diagnosis.failure else {
        return unanswerable("the run is healthy, so there is no failure for a script to show");
    };
    let (rank, mut source) = (run.rank(Some(failure.rank))?, Source::new(run.framework()));
    let guilty = witness.and_then(|witness| Node::get(rank, witness.op));
    let saver = witness.and_then(|witness| Node::get(rank, witness.saved_by?));
    let refusal = records!(rank, Summary::Error).find_map(|raised| Refusal::of(rank, raised));
    let mut heading = vec![format!("{} {}", failure.harm, failure.explanation.lines().join(" "))];
    match (saver.zip(guilty.as_ref()), rank.reproducer(), refusal) {
        (_, _, Some(refusal)) if diagnosis.verdict == Verdict::Oom => {
            heading.push("This makes the same allocations, added up by line.".to_owned());
            allocations(&mut source, &refusal, rank);
        }
        (Some((saver, writer)), ..) => overwriting_ops(&mut source, &saver, writer)?,
        (_, Some(reproducer), _) => {
            let values = if reproducer.synthetic { "made-up values" } else { "the elements that matter" };
            heading.push(format!("These are the ops around the cause, cut down to {values}."));
            reproducer_ops(&mut source, rank, reproducer, witness.and_then(|witness| witness.kind))?;
        }
        _ => return unanswerable("no op of this run fails when it is run alone, so a script cannot show the failure"),
    }
    let tensors = guilty.iter().flat_map(|node| &node.inputs).map(|input| device_name(rank, input.tensor.device));
    let has_values = run.ranks.iter().filter_map(Rank::reproducer).any(|reproducer| !reproducer.synthetic);
    Ok(Script { text: source.finish(&heading, tensors.max().unwrap_or("cpu")), has_values })
}

/// The run is first cut down as for a report, on these backends, unless it is such a report already.
pub fn python(
    run: &Run,
    options: &Options,
    backends: &mut [&mut dyn Backend],
    output: &Output,
) -> Result<Script, Error> {
    let is_fit = |report: &Report| report.digits.is_some() || (options.values && report.reproducer.is_some());
    if run.ranks.iter().flat_map(|rank| &rank.report).any(is_fit) {
        return script(run);
    }
    match draft(run, options, backends, output)? {
        (made, _) if made.needs_values => unanswerable(NEEDS_VALUES),
        (_, file) => script(&Run::open(file.path(), None)?),
    }
}
