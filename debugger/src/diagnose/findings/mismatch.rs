//! Shapes or dtypes that do not fit: where each operand came from, and what differs from the pass that went well.

use super::error::{self, LONGEST_TRAIL};
use crate::Node;
use gradtape_kernels::{DType, Layout};
use gradtape_ops::Special;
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

pub struct Mismatch<'r> {
    pub aspect: Aspect,
    pub op: Option<Node<'r>>,
    /// Of its first few inputs.
    pub makers: Vec<Option<Node<'r>>>,
    pub change: Option<Change<'r>>,
    /// From where the change began, each op with what it handed on.
    pub trail: Vec<(Node<'r>, Layout)>,
}

/// A squeeze that took a dimension which it had left alone in an earlier step.
pub struct Squeezed<'r> {
    pub op: Node<'r>,
    pub earlier: Node<'r>,
}

pub enum Change<'r> {
    /// The op passed in an earlier step, with this input as `old`.
    Input {
        input: usize,
        old: Layout,
        step: u64,
    },
    OddDtype(DType),
    /// The check ran before any op, so its operands are unknown. This is the first result that an earlier step had as `old`.
    Result {
        node: Node<'r>,
        new: Layout,
        old: Layout,
        step: u64,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Aspect {
    Shape,
    Dtype,
}

impl Aspect {
    fn of(raised: &Raised) -> Option<Aspect> {
        let message = raised.message.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
        match raised.class.as_str() {
            // Python's own errors may name a size or a dtype that some object lacks.
            "AttributeError" | "KeyError" | "NameError" | "TypeError" => None,
            _ if says(&["memory", "alloc"]) => None,
            _ if says(&DTYPE_WORDS) => Some(Aspect::Dtype),
            _ => says(&SHAPE_WORDS).then_some(Aspect::Shape),
        }
    }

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
    /// The earlier pass is the latest that also had the last op that `is_wanted`.
    fn before(rank: &'r Rank, end: EventId, is_wanted: impl Fn(&Node) -> bool) -> History<'r> {
        let passes = rank.steps.passes();
        let earlier = &passes[..passes.partition_point(|numbered| numbered.pass.end_event < end)];
        let own = numbered(rank, earlier.last().map_or(EventId(0), |last| last.pass.end_event)..end);
        let last = own.iter().rfind(|(_, node)| is_wanted(node)).map(|(key, _)| *key);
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

    fn changed_result(&self, aspect: Aspect) -> Option<Change<'r>> {
        self.0.iter().find_map(|(node, like)| {
            let like = like.as_ref().filter(|_| node.phase() == Phase::Forward)?;
            let mut pairs = node.outputs.iter().zip(&like.outputs).map(|(a, b)| (&a.tensor.layout, &b.tensor.layout));
            let (new, old) = pairs.find(|(new, old)| aspect.differs(new, old))?;
            Some(Change::Result { node: node.clone(), new: new.clone(), old: old.clone(), step: like.step() })
        })
    }
}

/// Of the operands, the one whose dtype is the least likely to be meant: not the model's own, nor the usual f32.
fn odd_dtype(node: &Node) -> Option<usize> {
    let dtype = |input: usize| node.inputs[input].tensor.layout.dtype;
    let of_model = node.inputs.iter().filter(|input| input.tensor.label.is_some());
    let model_dtypes: FxHashSet<_> = of_model.map(|input| input.tensor.layout.dtype).collect();
    let is_model_dtype = |input: usize| model_dtypes.contains(&dtype(input));
    let names = node.input_names();
    let is_position = |input: usize| matches!(names[input], Some("target" | "index" | "indices"));
    let oddness = |&input: &usize| {
        let is_bad_position = is_position(input) && dtype(input) != DType::I64;
        (is_bad_position, !is_position(input), !is_model_dtype(input), dtype(input) != DType::F32)
    };
    (0..node.inputs.len()).rev().max_by_key(oddness)
}

pub fn squeezed<'r>(rank: &'r Rank, raised: &Raised) -> Option<Squeezed<'r>> {
    let is_of_shapes =
        Aspect::of(raised) == Some(Aspect::Shape) || matches!(raised.class.as_str(), "IndexError" | "ValueError");
    let rank_of = |node: &Node| Some(node.outputs.first()?.tensor.layout.shape.len());
    let is_squeeze = |op: &Node| op.traits().is(Special::Squeeze) && op.error.is_none();
    let History(ops) = is_of_shapes.then(|| History::before(rank, raised.before, is_squeeze))?;
    let mut squeezes = ops.into_iter().rev().filter(|(op, _)| is_squeeze(op));
    squeezes
        .find_map(|(op, like)| like.filter(|like| rank_of(&op) < rank_of(like)).map(|earlier| Squeezed { op, earlier }))
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<Mismatch<'r>> {
    let aspect = Aspect::of(raised)?;
    let Some(op) = error::raising_op(rank, raised) else {
        let change = Some(History::before(rank, raised.before, |_| true).changed_result(aspect)?);
        return Some(Mismatch { aspect, op: None, makers: Vec::new(), change, trail: Vec::new() });
    };
    let history = History::before(rank, EventId(op.id.0.saturating_add(1)), |_| true);
    let makers = op.inputs.iter().take(MOST_OPERANDS_TOLD).map(|input| history.maker(&op, &input.tensor)).collect();
    let (change, trail) = if let Some((input, old)) = history.changed_input(&op, aspect) {
        let trail = history.trail(&op, input, |node| Some(history.changed_input(node, aspect)?.0));
        (Some(Change::Input { input, old, step: history.like(&op)?.step() }), trail)
    } else if let Some(input) = odd_dtype(&op).filter(|_| aspect == Aspect::Dtype) {
        let dtype = op.inputs[input].tensor.layout.dtype;
        let trail = history.trail(&op, input, |node| node.inputs.iter().position(|it| it.tensor.layout.dtype == dtype));
        (Some(Change::OddDtype(dtype)), trail)
    } else {
        (None, Vec::new())
    };
    Some(Mismatch { aspect, op: Some(op), makers, change, trail })
}
