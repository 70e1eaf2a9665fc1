//! An op's tensors, or a batch, as a safetensors file.

use crate::describe::label_text;
use crate::diagnose::{Question, diagnose, highest_spike};
use crate::inspect::{Values, counterpart};
use crate::replay::{Backend, Cursor, Operand};
use crate::{Error, Node, Run, STAMP, unanswerable};
use gradtape_kernels::{DType, Layout};
use gradtape_recorder::format::{Effect, EventId, Phase, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;
use safetensors::tensor::TensorView;

/// Which tensors to write.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    /// The inputs and outputs of the op where the failure began.
    Failure,
    /// Those of the op with this id.
    Op(u64),
    /// What the model and the loss were given: in this step, or else where the failure began or the highest spike is.
    Batch(Option<u64>),
}

pub struct Tensors {
    pub file: Vec<u8>,
    /// Each name, with what it is.
    pub contents: Vec<(String, String)>,
    /// Those that the trace cannot give.
    pub missing: Vec<String>,
}

struct Wanted<'r> {
    name: String,
    node: Node<'r>,
    operand: Operand,
    tensor: Tensor,
}

fn of_op<'r>(node: &Node<'r>) -> Vec<Wanted<'r>> {
    let wanted = |name, operand, tensor: &Tensor| Wanted { name, node: node.clone(), operand, tensor: tensor.clone() };
    let parameters = node.input_names();
    let inputs = node.inputs.iter().enumerate().filter(|(_, input)| input.access.reads()).map(|(index, input)| {
        let name = format!("input.{index}.{}", parameters[index].unwrap_or_default());
        wanted(name, Operand::Input(index), &input.tensor)
    });
    let outputs =
        node.outputs.iter().enumerate().filter(|(_, output)| output.effect != Effect::Unset && node.error.is_none());
    inputs
        .chain(outputs.map(|(index, output)| wanted(format!("output.{index}"), Operand::Output(index), &output.tensor)))
        .collect()
}

/// A layer may flatten a batch before any op reads it.
fn as_it_was_made(reader: &Node, tensor: &Tensor) -> Tensor {
    let is_row_major = |layout: &Layout| layout.strides == Layout::contiguous(layout.dtype, &layout.shape).strides;
    let is_same_run = |made: &Layout| {
        let read = &tensor.layout;
        (made.dtype, made.span()) == (read.dtype, read.span()) && is_row_major(made) && is_row_major(read)
    };
    let made = reader.writers_of(tensor).next().map(|(writer, output)| writer.outputs[output].tensor.layout.clone());
    let made = made.filter(|made| is_same_run(made) && made.shape.len() > tensor.layout.shape.len());
    Tensor { layout: made.unwrap_or(tensor.layout.clone()), ..tensor.clone() }
}

/// Tensors that owe nothing to the model, where they first meet it.
fn batch<'r>(rank: &'r Rank, event: EventId) -> Vec<Wanted<'r>> {
    let Some(pass) = rank.steps.pass_of(event).map(|numbered| &numbered.pass) else { return Vec::new() };
    let (mut derived, mut found) = (FxHashSet::default(), Vec::<Wanted>::new());
    for node in Node::all_in(rank, pass.first_event..pass.end_event) {
        let (site, is_model) =
            (node.site_facts(), |tensor: &Tensor| tensor.label.is_some() || derived.contains(&tensor.storage));
        if site.phase != Phase::Forward || site.scaler {
            continue;
        }
        if site.module.is_some() || node.inputs.iter().any(|input| is_model(&input.tensor)) {
            for (index, input) in
                node.inputs.iter().enumerate().filter(|(_, it)| it.access.reads() && !is_model(&it.tensor))
            {
                let tensor = as_it_was_made(&node, &input.tensor);
                if found.iter().all(|known| known.tensor != tensor) {
                    let name = format!("batch.{}", found.len());
                    found.push(Wanted { name, node: node.clone(), operand: Operand::Input(index), tensor });
                }
            }
            let made = node.writes().filter(|_| !node.def().is_observation());
            derived.extend(made.map(|output| output.tensor.storage));
        }
    }
    found
}

fn view_of<'b>(layout: &Layout, bytes: &'b [u8]) -> Result<TensorView<'b>, String> {
    let name = match layout.dtype {
        DType::F8E4M3Fn => "F8_E4M3".to_owned(),
        DType::F8E5M2 => "F8_E5M2".to_owned(),
        other => other.name().to_uppercase(),
    };
    let shape = layout.shape.iter().map(|&size| size as usize).collect();
    let view = serde_json::from_value(name.into()).ok().and_then(|dtype| TensorView::new(dtype, shape, bytes).ok());
    view.ok_or_else(|| format!("safetensors has no {}", layout.dtype))
}

fn file(views: Vec<(&str, TensorView)>, op: &str, step: u64, more: &[(String, String)]) -> Result<Vec<u8>, Error> {
    let about = [("op", op.to_owned()), ("step", step.to_string()), ("gradtape", STAMP.to_owned())];
    let metadata = about.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(more.iter().cloned());
    safetensors::serialize(views, Some(metadata.collect())).map_err(|error| Error::Unanswerable(error.to_string()))
}

/// A file whose one tensor is named `tensor`.
pub fn one_tensor(Values { layout, bytes, place, .. }: &Values) -> Result<Vec<u8>, Error> {
    let (op, line) = (place.op.as_deref().unwrap_or_default(), ("line".to_owned(), place.short_line()));
    file(vec![("tensor", view_of(layout, bytes).map_err(Error::Unanswerable)?)], op, place.step, &[line])
}

/// The values come by replay, from the first backend that has the most of them.
pub fn safetensors(
    run: &Run,
    (question, rank): (&Question, Option<u32>),
    selection: Selection,
    backends: &mut [&mut dyn Backend],
) -> Result<Tensors, Error> {
    let failure = diagnose(run, question).ok().and_then(|diagnosis| diagnosis.failure);
    let rank = run.rank(rank.or(failure.as_ref().map(|failure| failure.rank)))?;
    let guilty = failure.and_then(|failure| match failure.witness?.op {
        op if failure.rank == rank.number => Some(op),
        // Each rank numbers its own events.
        op => {
            let node = Node::get(run.rank(Some(failure.rank)).ok()?, op)?;
            counterpart(&node, rank, node.step()).map(|own| own.id)
        }
    });
    let id = match selection {
        Selection::Op(id) => Some(EventId(id)),
        Selection::Failure => rank.reproducer().map(|reproducer| reproducer.witness).or(guilty),
        Selection::Batch(step) => {
            let in_step =
                |step| rank.steps.passes_in(step).iter().find(|it| it.pass.backward).map(|it| it.pass.first_event);
            let own = guilty.filter(|&op| step.is_none_or(|step| step == rank.steps.step_of(op)));
            let pass = own
                .or_else(|| highest_spike(rank, step))
                .or_else(|| in_step(step?))
                .and_then(|it| rank.steps.pass_of(it));
            pass.and_then(|it| Node::all_in(rank, it.pass.first_event..it.pass.end_event).next_back())
                .map(|node| node.id)
        }
    };
    let Some(node) = id.and_then(|id| Node::get(rank, id)) else {
        return unanswerable(match selection {
            Selection::Op(id) => format!("the trace has no op with the id {id}"),
            Selection::Batch(Some(step)) => format!("the trace has no training pass in step {step}"),
            Selection::Batch(None) => {
                "no op of this run failed, and it has no spike; name a step with --step".to_owned()
            }
            Selection::Failure => "no op of this run failed; name one with --op".to_owned(),
        });
    };
    let wanted = if matches!(selection, Selection::Batch(_)) { batch(rank, node.id) } else { of_op(&node) };
    let mut best: Vec<Result<Vec<u8>, Error>> = Vec::new();
    let count = |all: &[Result<_, _>]| all.iter().flatten().count();
    for backend in backends {
        let mut cursor = None;
        let all: Vec<_> = wanted.iter().map(|it| Cursor::values(&mut cursor, &it.node, it.operand, *backend)).collect();
        best = if best.is_empty() || count(&all) > count(&best) { all } else { best };
        if count(&best) == wanted.len() {
            break;
        }
    }
    let (mut views, mut contents, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    for (Wanted { name, node, tensor, .. }, bytes) in wanted.iter().zip(&best) {
        match bytes.as_ref().map_err(Error::to_string).and_then(|bytes| view_of(&tensor.layout, bytes)) {
            Ok(view) => {
                let label = node.label(tensor).map(|label| format!(", {}", label_text(label))).unwrap_or_default();
                contents.push((name.clone(), format!("{}{label}, at {}", tensor.layout, node.place().short_line())));
                views.push((name.as_str(), view));
            }
            Err(error) => missing.push(format!("{name}: {error}")),
        }
    }
    if views.is_empty() {
        let none = match selection {
            Selection::Batch(_) => "no batch had reached the model in the pass that failed",
            _ => "that op has no tensor with values",
        };
        return unanswerable(missing.into_iter().next().unwrap_or(none.to_owned()));
    }
    Ok(Tensors { file: file(views, &node.def().name, node.step(), &contents)?, contents, missing })
}
