//! Shapes or dtypes that do not fit: where each operand came from, and what differs from the pass that went well.

use super::{LONGEST_TRAIL, Mistake, brings_data, hop, made_by, op_at};
use crate::Node;
use crate::describe::label_text;
use crate::listed;
use gradtape_kernels::Layout;
use gradtape_recorder::format::{EventId, NameId, Phase, Raised, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

const DTYPE_WORDS: [&str; 7] =
    ["dtype", "scalar type", "type (", "result type", "input type", "weight type", "not implemented for '"];
const SHAPE_WORDS: [&str; 7] = ["shape", "size", "dimension", "broadcast", "channels", "multipl", "elements"];
const MOST_EVENTS_IN_PASS: u64 = 200_000;
const MOST_PASSES_BACK: usize = 4;
const MOST_OPERANDS_TOLD: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Aspect {
    Shape,
    Dtype,
}

impl Aspect {
    fn differs(self, a: &Layout, b: &Layout) -> bool {
        if self == Aspect::Shape { a.shape != b.shape } else { a.dtype != b.dtype }
    }
}

/// A pass's ops, each with how often its site had run in the pass before it.
fn numbered(rank: &Rank, events: Range<EventId>) -> Vec<((NameId, u32), Node<'_>)> {
    let start = events.start.max(EventId(events.end.0.saturating_sub(MOST_EVENTS_IN_PASS)));
    let mut counts = FxHashMap::default();
    let nodes = Node::all_in(rank, start..events.end);
    nodes
        .map(|node| ((node.site, *counts.entry(node.site).and_modify(|count| *count += 1).or_insert(0)), node))
        .collect()
}

/// The ops of the pass that failed, each with its like in an earlier one.
struct History<'r>(Vec<(Node<'r>, Option<Node<'r>>)>);

impl<'r> History<'r> {
    fn before(rank: &'r Rank, end: EventId) -> History<'r> {
        let passes = rank.steps.passes();
        let earlier = &passes[..passes.partition_point(|numbered| numbered.pass.end_event < end)];
        let own = numbered(rank, earlier.last().map_or(EventId(0), |last| last.pass.end_event)..end);
        let last = own.last().map(|(key, _)| *key);
        let mut candidates = earlier.iter().rev().take(MOST_PASSES_BACK).map(|numbered_pass| {
            FxHashMap::from_iter(numbered(rank, numbered_pass.pass.first_event..numbered_pass.pass.end_event))
        });
        let mut likes = candidates.find(|ops| last.is_some_and(|key| ops.contains_key(&key))).unwrap_or_default();
        History(own.into_iter().map(|(key, node)| (node, likes.remove(&key))).collect())
    }

    fn like(&self, node: &Node) -> Option<&Node<'r>> {
        self.0[self.0.binary_search_by_key(&node.id, |(node, _)| node.id).ok()?].1.as_ref()
    }

    /// The op that gave an input just this form, which may be a view.
    fn maker(&self, node: &Node<'r>, tensor: &Tensor) -> Option<Node<'r>> {
        let earlier = &self.0[..self.0.partition_point(|(other, _)| other.id < node.id)];
        let gives = |other: &&Node| {
            let mut outputs = other.outputs.iter().map(|output| &output.tensor);
            outputs.any(|output| output.storage == tensor.storage && output.layout == tensor.layout)
        };
        let in_pass = earlier.iter().map(|(other, _)| other).rfind(gives).cloned();
        in_pass.or_else(|| Some(node.writers_of(tensor).next()?.0))
    }

    /// The first input that the op's like had otherwise, and how it had it.
    fn changed_input(&self, node: &Node, aspect: Aspect) -> Option<(usize, Layout)> {
        let mut pairs = node.inputs.iter().zip(&self.like(node)?.inputs).enumerate();
        let (input, (_, old)) = pairs.find(|(_, (new, old))| aspect.differs(&new.tensor.layout, &old.tensor.layout))?;
        Some((input, old.tensor.layout.clone()))
    }

    /// The makers of the inputs that `pick` chooses, from the earliest on, each with what it handed on.
    fn trail(
        &self,
        node: &Node<'r>,
        input: usize,
        pick: impl Fn(&Node<'r>) -> Option<usize>,
    ) -> Vec<(Node<'r>, Layout)> {
        let step = |node: &Node<'r>, input: usize| {
            let tensor = &node.inputs[input].tensor;
            Some((self.maker(node, tensor)?, tensor.layout.clone()))
        };
        let earlier = |(node, _): &(Node<'r>, Layout)| step(node, pick(node)?);
        let mut trail: Vec<_> = std::iter::successors(step(node, input), earlier).take(LONGEST_TRAIL).collect();
        trail.reverse();
        trail
    }

    fn operand_text(&self, node: &Node<'r>, input: usize) -> String {
        let tensor = &node.inputs[input].tensor;
        let origin = node.label(tensor).map(label_text).or_else(|| Some(made_by(&self.maker(node, tensor)?)));
        let name = node.parameter_of(input).unwrap_or_default();
        format!("Its {name} is {}{}.", tensor.layout, origin.map(|origin| format!(", {origin}")).unwrap_or_default())
    }
}

fn beginning(first: &Node, layout: &Layout) -> String {
    match brings_data(first) {
        true => format!("the {layout} that came in at {}", first.place().short_line()),
        false => format!("{}, which gave {layout}", op_at(first)),
    }
}

/// Of the operands, the one whose dtype is the least likely to be meant: not the model's own, nor the usual f32.
fn odd_dtype(node: &Node) -> Option<usize> {
    let dtype = |input: usize| node.inputs[input].tensor.layout.dtype;
    let of_model = node.inputs.iter().filter(|input| input.tensor.label.is_some());
    let model_dtypes: FxHashSet<_> = of_model.map(|input| input.tensor.layout.dtype.name()).collect();
    let is_model_dtype = |input: usize| model_dtypes.contains(dtype(input).name());
    let names = node.input_names();
    let is_position = |input: usize| matches!(names[input], Some("target" | "index" | "indices"));
    let oddness = |&input: &usize| {
        let is_bad_position = is_position(input) && dtype(input).name() != "i64";
        (is_bad_position, !is_position(input), !is_model_dtype(input), dtype(input).name() != "f32")
    };
    (0..node.inputs.len()).rev().max_by_key(oddness)
}

pub(super) fn explain<'r>(rank: &'r Rank, raised: &Raised) -> Option<Mistake<'r>> {
    let message = raised.message.to_lowercase();
    let says = |words: [&str; 7]| words.iter().any(|word| message.contains(word));
    let aspect = match (says(DTYPE_WORDS), says(SHAPE_WORDS)) {
        // Python's own errors may name a size or a dtype that some object lacks.
        _ if listed("AttributeError KeyError NameError TypeError", &raised.class) => return None,
        _ if message.contains("memory") || message.contains("alloc") => return None,
        (true, _) => Aspect::Dtype,
        (_, true) => Aspect::Shape,
        _ => return None,
    };
    let op = raised.op.and_then(|op| Node::get(rank, op));
    let history = History::before(rank, op.as_ref().map_or(raised.before, |op| EventId(op.id.0.saturating_add(1))));
    let (mut said, mut trail) = (Vec::new(), Vec::new());
    if let Some(op) = &op {
        said.extend((0..op.inputs.len().min(MOST_OPERANDS_TOLD)).map(|input| history.operand_text(op, input)));
        if let Some((input, old)) = history.changed_input(op, aspect) {
            let (name, step) = (op.parameter_of(input).unwrap_or_default(), history.like(op)?.place().step);
            said.push(format!("At step {step} this op passed, and its {name} was {old}."));
            trail = history.trail(op, input, |node| Some(history.changed_input(node, aspect)?.0));
            said.extend(trail.first().map(|(first, new)| format!("The change begins with {}.", beginning(first, new))));
        } else if let Some(input) = odd_dtype(op).filter(|_| aspect == Aspect::Dtype) {
            let dtype = op.inputs[input].tensor.layout.dtype;
            trail = history.trail(op, input, |node| node.inputs.iter().position(|it| it.tensor.layout.dtype == dtype));
            let begins =
                |(first, new): &(Node, Layout)| format!("The {} begins with {}.", dtype.name(), beginning(first, new));
            said.extend(trail.first().map(begins));
        }
    } else {
        // The check ran before any op, so its operands are unknown.
        let (node, new, old, step) = history.0.iter().find_map(|(node, like)| {
            let like = like.as_ref().filter(|_| node.phase() == Phase::Forward)?;
            let mut pairs = node.outputs.iter().zip(&like.outputs).map(|(a, b)| (&a.tensor.layout, &b.tensor.layout));
            pairs.find(|(new, old)| aspect.differs(new, old)).map(|(new, old)| (node, new, old, like.place().step))
        })?;
        said.push(format!("This pass first differs in {}, where step {step} had {old}.", beginning(node, new)));
    }
    let hops = trail.iter().map(|(node, layout)| hop(node, layout.to_string()));
    let path = hops.chain(op.iter().map(|op| hop(op, "refuses it".to_owned()))).collect();
    let (mechanism, advice) = match aspect {
        Aspect::Shape => ("shape_mismatch", None),
        Aspect::Dtype => {
            ("dtype_mismatch", trail.first().map(|(first, _)| format!("convert it at {}", first.place().short_line())))
        }
    };
    Some(Mistake { op, mechanism, explanation: said.join(" "), advice, path, saved_by: None })
}
