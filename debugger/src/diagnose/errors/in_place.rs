//! "Modified by an inplace operation": the write that did it.
//!
//! The check raises with no op in progress, and gives only the tensor's shape, a node's name and two versions.
//! Backward visits ops from the latest to the earliest, so the one that failed is the latest which it had not reached,
//! and which saved such a tensor that was written to afterwards.

use super::{Mistake, hop, numbers_in, op_at};
use crate::describe::label_text;
use crate::listed;
use crate::words::counted;
use crate::{Framework, Node};
use gradtape_recorder::format::{Effect, EventId, Phase, Raised, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::{FxHashMap, FxHashSet};

const WORDS: &str = "modified by an inplace operation";
const MOST_EVENTS_SINCE_SAVED: u64 = 2_000_000;

/// Ops whose derivative needs their result, and not their input.
const SAVING_ONLY_RESULT: &str = "relu sigmoid tanh tan exp exp2 expm1 sqrt rsqrt reciprocal softmax log_softmax \
    safe_softmax linalg_inv_ex linalg_cholesky_ex";
/// Ops whose derivative needs their result too.
const SAVING_RESULT: &str = "pow linalg_vector_norm norm logsumexp logcumsumexp prod cumprod std amax amin max min \
    median elu leaky_relu celu hypot erfinv cdist_forward euclidean_dist mkldnn_rnn_layer cudnn_rnn scatter_reduce \
    scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention scaled_dot_product_cudnn_attention \
    scaled_dot_product_efficient_attention linalg_solve_ex";
/// Ops whose derivative needs no floating-point tensor.
const SAVING_NO_VALUES: &str = "add sub rsub neg sum mean cumsum cat stack clone copy to_copy fill zero masked_fill \
    where index index_put index_select embedding scatter scatter_add repeat flip roll tril triu constant_pad_nd \
    native_dropout local_scalar_dense eq ne lt le gt ge argmax argmin isnan";

/// What the error says of the tensor.
struct Complaint {
    shape: Vec<u64>,
    /// An autograd node, in lower-case letters only: `relu` for `ReluBackward0`.
    node: Option<String>,
    /// The node is the one that saved the tensor. PyTorch names it only for a result, and else names the last writer.
    names_saver: bool,
    writes: usize,
}

fn letters(name: &str) -> String {
    let name = name.split("Backward").next().unwrap_or(name);
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

impl Complaint {
    fn parse(message: &str, framework: Framework) -> Option<Complaint> {
        let (about, versions) = message.split_once("is at version").filter(|_| message.contains(WORDS))?;
        let mut versions = numbers_in(versions);
        let writes = usize::try_from(versions.next()?.checked_sub(versions.next()?)?).ok()?;
        let shape = numbers_in(about.rsplit_once('[')?.1.split_once(']')?.0).map(|size| size as u64).collect();
        let node = match framework {
            Framework::Engine => about.rsplit(": ").nth(1),
            Framework::Torch => about.split_once("which is output").and_then(|(_, rest)| rest.split(" of ").nth(1)),
        };
        Some(Complaint { shape, node: node.map(letters), names_saver: framework == Framework::Engine, writes })
    }

    fn names(&self, node: &Node) -> bool {
        self.node.as_ref().is_some_and(|name| *name == letters(node.base_name()))
    }
}

/// An op that may have saved the tensor, and the writes to it since, latest first.
struct Suspect<'r> {
    saver: Node<'r>,
    tensor: Tensor,
    is_result: bool,
    writes: Vec<Node<'r>>,
    /// Which of these hold, the weightiest first: the op led to the loss, it has a derivative of its own, its name
    /// fits, and the versions fit.
    fit: [bool; 4],
}

/// The tensors that an op's derivative may need, and whether each is a result. In a custom function, any.
fn saved<'n>(node: &'n Node) -> impl Iterator<Item = (&'n Tensor, bool)> {
    let is = |names| listed(names, node.base_name());
    let computes = node.outputs.iter().any(|output| output.effect != Effect::Alias) && !node.def().is_observation();
    let saves_result = !node.grad || is(SAVING_ONLY_RESULT) || is(SAVING_RESULT);
    let saves_values = !node.grad || !(is(SAVING_ONLY_RESULT) || is(SAVING_NO_VALUES));
    let results = node.outputs.iter().enumerate().filter(move |(index, _)| saves_result || *index > 0);
    let inputs = node.inputs.iter().filter(move |input| {
        input.access.reads() && !input.access.writes() && (saves_values || !input.tensor.layout.dtype.is_float())
    });
    let all = results.map(|(_, output)| (&output.tensor, true)).chain(inputs.map(|input| (&input.tensor, false)));
    all.filter(move |_| computes)
}

fn find<'r>(rank: &'r Rank, complaint: &Complaint, before: EventId) -> Option<Suspect<'r>> {
    let recent = || Node::all_in(rank, EventId(before.0.saturating_sub(MOST_EVENTS_SINCE_SAVED))..before).rev();
    let mut this_backward = recent().take_while(|node| node.phase() == Phase::Backward);
    let reached = this_backward.find_map(|node| node.forward).unwrap_or(before);
    // Backward begins by making a 1 like the loss, unless it was given a gradient.
    let seed = recent().find(|node| node.phase() != Phase::Backward);
    let loss = seed.filter(|seed| seed.base_name() == "ones_like").and_then(|seed| seed.inputs.first().cloned());
    let mut behind_loss: FxHashSet<EventId> = loss.iter().map(|loss| loss.tensor.storage).collect();
    let mut writes: FxHashMap<EventId, Vec<EventId>> = FxHashMap::default();
    let mut best: Option<Suspect> = None;
    for node in recent() {
        let led_to_loss =
            loss.is_none() || node.outputs.iter().any(|output| behind_loss.contains(&output.tensor.storage));
        if led_to_loss && node.phase() != Phase::Optimizer {
            behind_loss.extend(node.inputs.iter().map(|input| input.tensor.storage));
        }
        // A custom function's backward may run ops before it looks at what it saved.
        let may_be_next = node.id < reached || (!node.grad && node.phase() == Phase::Forward);
        for (tensor, is_result) in saved(&node).filter(|_| may_be_next) {
            let Some(since) = writes.get(&tensor.storage).filter(|_| *tensor.layout.shape == *complaint.shape) else {
                continue;
            };
            let is_named = if is_result || complaint.names_saver {
                complaint.names(&node)
            } else {
                let is_of_result = complaint
                    .node
                    .as_ref()
                    .is_some_and(|name| SAVING_ONLY_RESULT.split_ascii_whitespace().any(|op| letters(op) == *name));
                !is_of_result || Node::get(rank, since[0]).is_some_and(|last| complaint.names(&last))
            };
            let fit = [led_to_loss, node.grad && is_named, is_named, since.len() == complaint.writes];
            if best.as_ref().is_none_or(|best| fit > best.fit) {
                let writes = since.iter().filter_map(|&write| Node::get(rank, write)).collect();
                best = Some(Suspect { saver: node.clone(), tensor: tensor.clone(), is_result, writes, fit });
            }
        }
        if best.as_ref().is_some_and(|best| best.fit == [true; 4]) {
            break;
        }
        for output in node.outputs.iter().filter(|output| output.effect == Effect::Written) {
            writes.entry(output.tensor.storage).or_default().push(node.id);
        }
    }
    best
}

fn advice(write: &Node) -> &'static str {
    match write.base_name() {
        _ if write.phase() == Phase::Optimizer => {
            "run every backward pass before the optimizer's step, or detach what is carried over from before it"
        }
        "add" | "sub" | "mul" | "div" => "compute a new tensor, as x = x + y does and x += y does not",
        "copy" | "index_put" | "fill" | "zero" => "write into a clone, or collect the pieces and stack them",
        _ => "use the form of this op that returns a new tensor, or give it a clone",
    }
}

pub(super) fn explain<'r>(rank: &'r Rank, raised: &Raised) -> Option<Mistake<'r>> {
    let complaint = Complaint::parse(&raised.message, Framework::of(rank))?;
    let Suspect { saver, tensor, is_result, mut writes, fit } = find(rank, &complaint, raised.before)?;
    let write = writes.pop()?;
    let name = saver.label(&tensor).map(|label| format!(" ({})", label_text(label))).unwrap_or_default();
    let mut explanation = format!(
        "This op overwrote the {}{name} that {} had saved for backward, as its {}.",
        tensor.layout,
        op_at(&saver),
        if is_result { "result" } else { "input" }
    );
    if let Some(last) = writes.first() {
        let more = counted(writes.len() as u64, "more write");
        explanation += &format!(" {more} followed, the last by {}.", op_at(last));
    }
    if !fit[3] {
        explanation += " The recorded writes do not add up to those versions, so this is the likeliest one only.";
    }
    Some(Mistake {
        mechanism: "modified_in_place",
        explanation,
        advice: Some(advice(&write).to_owned()),
        path: vec![hop(&saver, format!("saves {}", tensor.layout)), hop(&write, "overwrites it".to_owned())],
        saved_by: Some(saver.id),
        op: Some(write),
    })
}
