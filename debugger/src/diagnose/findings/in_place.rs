//! "Modified by an inplace operation": the write that did it.
//!
//! The check raises with no op in progress, and gives only the tensor's shape, a node's name and two versions.
//! Backward visits ops from the latest to the earliest, so the one that failed is the latest which it had not reached,
//! and which saved such a tensor that was written to afterwards.

use super::error::numbers_in;
use crate::{Framework, Node};
use gradtape_ops::{Saves, Special, aten};
use gradtape_recorder::format::{Effect, EventId, Phase, Raised, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::{FxHashMap, FxHashSet};

const WORDS: &str = "modified by an inplace operation";
const MOST_EVENTS_SINCE_SAVED: u64 = 2_000_000;

pub struct ModifiedInPlace<'r> {
    /// The first write since the tensor was saved. The suspect has the later ones.
    pub write: Node<'r>,
    pub suspect: Suspect<'r>,
}

/// What the error says of the tensor.
struct Complaint<'m> {
    shape: Vec<u64>,
    /// An autograd node, as in `ReluBackward0`.
    node: Option<&'m str>,
    /// The node is the one that saved the tensor. PyTorch names it only for a result, and else names the last writer.
    names_saver: bool,
    writes: usize,
}

impl Complaint<'_> {
    fn parse(message: &str, framework: Framework) -> Option<Complaint<'_>> {
        let (about, versions) = message.split_once("is at version").filter(|_| message.contains(WORDS))?;
        let mut versions = numbers_in(versions);
        let writes = usize::try_from(versions.next()?.checked_sub(versions.next()?)?).ok()?;
        let shape = numbers_in(about.rsplit_once('[')?.1.split_once(']')?.0).map(|size| size as u64).collect();
        let node = match framework {
            Framework::Engine => about.rsplit(": ").nth(1),
            _ => about.split_once("which is output").and_then(|(_, rest)| rest.split(" of ").nth(1)),
        };
        Some(Complaint { shape, node, names_saver: framework == Framework::Engine, writes })
    }

    fn names(&self, node: &Node) -> bool {
        self.node.is_some_and(|name| aten::is_node_of(name, &node.def().name))
    }
}

/// An op that may have saved the tensor, and the writes to it since, latest first.
pub struct Suspect<'r> {
    pub saver: Node<'r>,
    pub tensor: Tensor,
    pub is_result: bool,
    pub writes: Vec<Node<'r>>,
    /// Which of these hold, the weightiest first: the op led to the loss, it has a derivative of its own, its name
    /// fits, and the versions fit.
    pub fit: [bool; 4],
}

/// The tensors that an op's derivative may need, and whether each is a result. In a custom function, any.
fn saved<'n>(node: &'n Node) -> impl Iterator<Item = (&'n Tensor, bool)> {
    let computes = node.writes().next().is_some() && !node.def().is_observation();
    let saves = if node.grad { node.traits().saves } else { Saves::Both };
    let saves_result = matches!(saves, Saves::Result | Saves::Both);
    let saves_values = matches!(saves, Saves::Inputs | Saves::Both);
    let results = node.outputs.iter().enumerate().filter(move |(index, _)| saves_result || *index > 0);
    let inputs = node.inputs.iter().filter(move |input| {
        input.access.reads() && !input.access.writes() && (saves_values || !input.tensor.layout.dtype.is_float())
    });
    let all = results.map(|(_, output)| (&output.tensor, true)).chain(inputs.map(|input| (&input.tensor, false)));
    all.filter(move |_| computes)
}

fn likeliest<'r>(rank: &'r Rank, complaint: &Complaint, before: EventId) -> Option<Suspect<'r>> {
    let recent = || Node::before(rank, before, MOST_EVENTS_SINCE_SAVED).rev();
    let mut this_backward = recent().take_while(|node| node.phase() == Phase::Backward);
    let reached = this_backward.find_map(|node| node.forward).unwrap_or(before);
    // Backward begins by making a 1 like the loss, unless it was given a gradient.
    let seed = recent().find(|node| node.phase() != Phase::Backward);
    let loss =
        seed.filter(|seed| seed.traits().is(Special::SeedGradient)).and_then(|seed| seed.inputs.first().cloned());
    let mut behind_loss: FxHashSet<EventId> = loss.iter().map(|loss| loss.tensor.storage).collect();
    let mut writes: FxHashMap<EventId, Vec<EventId>> = FxHashMap::default();
    let is_of_result = complaint.node.is_some_and(|name| aten::traits_of_node(name).saves == Saves::Result);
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

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<ModifiedInPlace<'r>> {
    let mut suspect = likeliest(rank, &Complaint::parse(&raised.message, Framework::of(rank))?, raised.before)?;
    Some(ModifiedInPlace { write: suspect.writes.pop()?, suspect })
}
