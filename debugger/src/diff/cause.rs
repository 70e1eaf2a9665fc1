//! From two results that differ, back through both runs at once to where the difference began.

use super::agreement::Judge;
use super::align::{formula, has_lists, has_result, is_copy, share_formula};
use crate::describe::{TensorFacts, label_text};
use crate::words::{counted, series};
use crate::{Node, Place};
use gradtape_recorder::format::{Argument, EventId, OpDef, Phase};
use gradtape_recorder::semantics::inputs_of;
use itertools::Itertools;
use serde::Serialize;

const LONGEST_DESCENT: usize = 10_000;
const MOST_COPIES_IN_A_ROW: usize = 16;
const MOST_EVENTS_IN_FORMULA: u64 = 2000;
const MOST_NAMES_LISTED: usize = 6;
const RUNS: [&str; 2] = ["A", "B"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The same op had the same inputs and arguments.
    Output,
    Input,
    Random,
    Argument,
    Op,
    /// One gradient was computed by different ops.
    Formula,
    /// One run goes on after the other has ended.
    End,
}

#[derive(Debug, Serialize)]
pub struct Parting {
    /// In the first run, unless only the second has the op.
    #[serde(flatten)]
    pub place: Place,
    pub rank: u32,
    pub kind: Kind,
    pub explanation: String,
    pub a: Option<Side>,
    pub b: Option<Side>,
}

/// One run's op, and its tensor that differs.
#[derive(Debug, Serialize)]
pub struct Side {
    #[serde(flatten)]
    pub place: Place,
    pub tensor: Option<TensorFacts>,
}

/// An op, and one of its outputs.
type Written<'r> = (Node<'r>, usize);

/// A [`Side`], if that run has the op.
type Found<'n> = Option<(&'n Node<'n>, Option<TensorFacts>)>;

impl Parting {
    fn new(kind: Kind, sides: [Found; 2], explanation: impl Into<String>) -> Parting {
        let first = sides.iter().flatten().next();
        let (place, rank) = first.map(|(node, _)| (node.place(), node.rank.number)).unwrap_or_default();
        let [a, b] = sides.map(|side| side.map(|(node, tensor)| Side { place: node.place(), tensor }));
        Parting { place, rank, kind, explanation: explanation.into(), a, b }
    }
}

fn at_output<'n>((node, output): &'n Written) -> Found<'n> {
    Some((node, (*output < node.outputs.len()).then(|| node.output_facts(*output))))
}

/// An op that only one run has, since the other has ended or for any other reason.
pub(super) fn lone(kind: Kind, side: usize, node: &Node) -> Parting {
    let explanation = match kind {
        Kind::End => format!("{} ends before this op, and {} goes on.", RUNS[1 - side], RUNS[side]),
        _ => format!("Only {} runs this op.", RUNS[side]),
    };
    Parting::new(kind, [0, 1].map(|at| (at == side).then_some((node, None))), explanation)
}

fn argument_text(argument: Option<&Argument>) -> String {
    match argument {
        None => "left at its default".to_owned(),
        Some(Argument::None) => "None".to_owned(),
        Some(Argument::Bool(value)) => value.to_string(),
        Some(Argument::Int(value)) => value.to_string(),
        Some(Argument::Float(value)) => format!("{value:?}"),
        Some(Argument::Complex(real, imaginary)) => format!("{real}{imaginary:+}j"),
        Some(Argument::Text(text) | Argument::Constant(text) | Argument::Device(text)) => (*text).to_owned(),
        Some(Argument::Opaque(kind)) => format!("a {kind}"),
        Some(Argument::Generator) => "a generator".to_owned(),
        Some(Argument::Tensor(_) | Argument::Sparse(..)) => "a tensor".to_owned(),
        Some(Argument::List(items)) => {
            format!("[{}]", items.iter().map(|item| argument_text(Some(item))).collect::<Vec<_>>().join(", "))
        }
    }
}

/// Where a tensor lies is for the environment to say, and its dtype is what a tolerance allows for.
fn same_argument(judge: &Judge, a: Option<&Argument>, b: Option<&Argument>) -> bool {
    match (a, b) {
        (Some(Argument::Device(_)), _) | (_, Some(Argument::Device(_))) => true,
        (Some(Argument::Constant(_)), _) | (_, Some(Argument::Constant(_))) if !judge.is_exact() => true,
        (Some(Argument::Tensor(_)), Some(Argument::Tensor(_))) => true,
        (Some(Argument::Sparse(..)), Some(Argument::Sparse(..))) => true,
        (Some(Argument::List(a)), Some(Argument::List(b))) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_argument(judge, Some(a), Some(b)))
        }
        (Some(Argument::Float(a)), Some(Argument::Float(b))) => judge.same_number(*a, *b),
        (Some(Argument::Complex(a, c)), Some(Argument::Complex(b, d))) => {
            judge.same_number(*a, *b) && judge.same_number(*c, *d)
        }
        _ => a == b,
    }
}

pub(super) fn argument<'r>(judge: &Judge, pair: &[Node<'r>; 2], outputs: Option<[usize; 2]>) -> Option<Parting> {
    let arguments = pair.each_ref().map(|node| node.named_arguments());
    let explanation = arguments.iter().flatten().find_map(|(name, _)| {
        let [a, b] = arguments.each_ref().map(|all| all.iter().find(|(known, _)| known == name).map(|(_, it)| it));
        let text = || format!("Its argument {name} is {} in A, and {} in B.", argument_text(a), argument_text(b));
        (!same_argument(judge, a, b)).then(text)
    })?;
    let written = [0, 1].map(|side| (pair[side].clone(), outputs.map_or(usize::MAX, |outputs| outputs[side])));
    Some(Parting::new(Kind::Argument, written.each_ref().map(at_output), explanation))
}

fn agree(judge: &Judge, [(a, left), (b, right)]: [&Written; 2]) -> bool {
    // An op that raised has no outputs.
    a.outputs.get(*left).zip(b.outputs.get(*right)).is_none_or(|(left, right)| judge.same_result([a, b], [left, right]))
}

/// The latest writes to two inputs that differ.
fn differing_writes<'r>(judge: &Judge, inputs: [(&Node<'r>, usize); 2]) -> Option<[Written<'r>; 2]> {
    let [a, b] = inputs.map(|(node, input)| node.writes_behind(input).0);
    a.into_iter().zip(b).map(|(a, b)| [a, b]).find(|pair| !agree(judge, pair.each_ref()))
}

/// A result, and then what it is a copy of, back to the op that computed it.
fn copied_from<'r>(written: &Written<'r>) -> Vec<Written<'r>> {
    let source = |(node, output): &Written<'r>| {
        let (input, _) = inputs_of(node, node.outputs.get(*output)?).last().filter(|_| is_copy(node))?;
        node.writes_behind(input).0.into_iter().next()
    };
    std::iter::successors(Some(written.clone()), source).take(MOST_COPIES_IN_A_ROW).collect()
}

/// All ops of the derivative that an op belongs to.
fn derivative<'r>(node: &Node<'r>) -> Vec<Node<'r>> {
    let (first, end) =
        (node.id.0.saturating_sub(MOST_EVENTS_IN_FORMULA), node.id.0.saturating_add(MOST_EVENTS_IN_FORMULA));
    let belongs = |other: &Node| share_formula(node, other);
    let before = Node::all_in(node.rank, EventId(first)..node.id).rev().filter(has_result);
    let mut ops: Vec<_> = before.take_while(belongs).collect();
    ops.reverse();
    ops.extend(Node::all_in(node.rank, node.id..EventId(end)).filter(has_result).take_while(belongs));
    ops
}

/// The inputs by which gradients enter a derivative, each once.
fn incoming<'o, 'r>(ops: &'o [Node<'r>]) -> Vec<(&'o Node<'r>, usize)> {
    let mut found: Vec<(&Node, usize)> = Vec::new();
    for (node, input) in ops.iter().flat_map(|node| (0..node.inputs.len()).map(move |input| (node, input))) {
        let tensor = &node.inputs[input].tensor;
        let writer = node.writers_of(tensor).next().filter(|(writer, _)| writer.id < ops[0].id);
        if writer.is_some_and(|(writer, _)| writer.phase() == Phase::Backward)
            && found.iter().all(|(known, at)| known.inputs[*at].tensor.storage != tensor.storage)
        {
            found.push((node, input));
        }
    }
    found
}

fn formula_text(ops: &[Node]) -> String {
    let formula = formula(ops);
    let names: Vec<&str> = formula.iter().copied().unique().collect();
    let more = (names.len() > MOST_NAMES_LISTED).then_some("others");
    let names = series(names.into_iter().take(MOST_NAMES_LISTED).chain(more));
    let has_graph = if ops.iter().any(|node| node.grad) { ", under create_graph" } else { "" };
    format!("{} ({names}{has_graph})", counted(formula.len() as u64, "op"))
}

/// What a step of the descent finds.
enum Lead<'r> {
    Earlier([Written<'r>; 2]),
    Here(Box<Parting>),
}

fn here<'r>(kind: Kind, pair: &[Written<'r>; 2], explanation: impl Into<String>) -> Lead<'r> {
    Lead::Here(Parting::new(kind, pair.each_ref().map(at_output), explanation).into())
}

fn by_formula<'r>(judge: &Judge, pair: &[Written<'r>; 2]) -> Option<Lead<'r>> {
    let forward = |node: &Node<'r>| node.rank.names.site_op(node.site_facts().forward?).map(|def| &def.name);
    let of = forward(&pair[0].0).filter(|&name| Some(name) == forward(&pair[1].0))?;
    let [a, b] = pair.each_ref().map(|(node, _)| derivative(node));
    if formula(&a) == formula(&b) {
        return None;
    }
    let earlier = incoming(&a).into_iter().zip(incoming(&b)).find_map(|(a, b)| differing_writes(judge, [a, b]));
    let (a, b) = (formula_text(&a), formula_text(&b));
    let text = format!("The two runs computed the gradient of {of} by different formulas: A by {a}, and B by {b}.");
    Some(earlier.map_or_else(|| here(Kind::Formula, pair, text), Lead::Earlier))
}

/// Where only one run copies or casts a result, or they do so differently.
fn by_copies<'r>(judge: &Judge, pair: &[Written<'r>; 2]) -> Option<Lead<'r>> {
    let chains = pair.each_ref().map(copied_from);
    if chains[0].len() == chains[1].len() {
        return None;
    }
    let sources = [chains[0].last()?, chains[1].last()?];
    if !agree(judge, sources) {
        return Some(Lead::Earlier(sources.map(Written::clone)));
    }
    let (side, copy) = (0..2).find_map(|side| {
        Some((side, chains[side].iter().rfind(|copy| !agree(judge, [copy, sources[side]]))?.clone()))
    })?;
    let layout = &copy.0.outputs[copy.1].tensor.layout;
    let text = format!("Only {} makes this {layout} of a tensor on which the runs agree.", RUNS[side]);
    let sides = [0, 1].map(|at| at_output(&copy).filter(|_| at == side));
    Some(Lead::Here(Parting::new(Kind::Op, sides, text).into()))
}

fn by_inputs<'r>(judge: &Judge, pair: &[Written<'r>; 2]) -> Option<Lead<'r>> {
    let [a, b] = pair.each_ref().map(|(node, output)| node.inputs_behind(*output));
    let inputs = || a.iter().zip(&b).map(|(&a, &b)| [(&pair[0].0, a), (&pair[1].0, b)]);
    if let Some(earlier) = inputs().find_map(|inputs| differing_writes(judge, inputs)) {
        return Some(Lead::Earlier(earlier));
    }
    let layouts = |inputs: [(&Node, usize); 2]| inputs.map(|(node, input)| node.inputs[input].tensor.layout.clone());
    let (inputs, how) = inputs().find_map(|inputs| {
        let [a, b] = layouts(inputs);
        let how = match () {
            _ if a.shape != b.shape || (a.dtype != b.dtype && judge.is_exact()) => format!("is {a} in A, and {b} in B"),
            _ if a.offset != b.offset => format!("begins at element {} in A, and at {} in B", a.offset, b.offset),
            _ if a.strides != b.strides => format!("has the strides {:?} in A, and {:?} in B", a.strides, b.strides),
            _ => return None,
        };
        Some((inputs, how))
    })?;
    let name = inputs[0].0.parameter_of(inputs[0].1).unwrap_or_default();
    let text = format!("The runs give it different views of the same data: its {name} {how}.");
    let sides = inputs.map(|(node, input)| Some((node, Some(node.input_facts(input)))));
    Some(Lead::Here(Parting::new(Kind::Input, sides, text).into()))
}

fn by_the_op(judge: &Judge, pair: &[Written; 2]) -> Parting {
    let (a, b) = (&pair[0].0, &pair[1].0);
    if let Some(parting) = argument(judge, &[a.clone(), b.clone()], Some([pair[0].1, pair[1].1])) {
        return parting;
    }
    let label = a.outputs.get(pair[0].1).and_then(|output| a.label(&output.tensor));
    let what = label.map(|label| format!(", as {}", label_text(label))).unwrap_or_default();
    let alike = if judge.is_exact() { "the same inputs" } else { "inputs that agree within the tolerance" };
    let raised = [a, b].into_iter().zip(RUNS).find_map(|(node, run)| Some((node.error.as_ref()?, run)));
    let (kind, text): (_, &str) = match (raised, a.def().name.as_str()) {
        (Some((error, run)), _) => (Kind::Output, &format!("Given {alike}, it raised only in {run}: {error}")),
        (_, OpDef::OPAQUE) => (Kind::Input, "Code that gradtape cannot see wrote different values here."),
        (_, OpDef::RECEIVED) => {
            (Kind::Input, "A collective brought different values here, so compare the other ranks.")
        }
        _ if a.def().is_observation() => (Kind::Input, &format!("Different data came in here{what}.")),
        _ if a.draws() => (
            Kind::Random,
            "It drew different random numbers: the seeds or the kinds of device differ, or one run drew more before.",
        ),
        _ if judge.is_exact() => (
            Kind::Output,
            "Given the same inputs and arguments, it gave different results. So the runs had different kernels, or \
             its kernel is not deterministic, or the hardware made an error.",
        ),
        _ => (Kind::Output, &format!("Given {alike}, it gave results that do not.")),
    };
    Parting::new(kind, pair.each_ref().map(at_output), text)
}

fn lead<'r>(judge: &Judge, pair: &[Written<'r>; 2]) -> Lead<'r> {
    let (a, b) = (&pair[0].0, &pair[1].0);
    let by_names = |differ: bool| {
        let name = |node: &Node| node.place().op.unwrap_or("data from outside".to_owned());
        differ.then(|| here(Kind::Op, pair, format!("A gets this tensor from {}, and B from {}.", name(a), name(b))))
    };
    (by_copies(judge, pair).or_else(|| by_formula(judge, pair)))
        .or_else(|| by_names(a.base_name() != b.base_name()))
        .or_else(|| by_inputs(judge, pair))
        .or_else(|| by_names(has_lists(a) != has_lists(b)))
        .unwrap_or_else(|| Lead::Here(by_the_op(judge, pair).into()))
}

pub(super) fn behind<'r>(judge: &Judge, pair: [Node<'r>; 2], output: usize) -> Parting {
    descend(judge, pair.map(|node| (node, output)))
}

/// `None` if the two ops agree in their results and in these inputs.
pub(super) fn of_pair<'r>(judge: &Judge, pair: &[Node<'r>; 2], inputs: &[usize]) -> Option<Parting> {
    let in_result = judge.differing_output(pair).map(|output| pair.clone().map(|node| (node, output)));
    let in_input = || inputs.iter().find_map(|&input| differing_writes(judge, [(&pair[0], input), (&pair[1], input)]));
    Some(descend(judge, in_result.or_else(in_input)?))
}

fn descend<'r>(judge: &Judge, mut pair: [Written<'r>; 2]) -> Parting {
    for _ in 0..LONGEST_DESCENT {
        match lead(judge, &pair) {
            Lead::Earlier(earlier) => pair = earlier,
            Lead::Here(parting) => return *parting,
        }
    }
    Parting::new(Kind::Input, pair.each_ref().map(at_output), "Its inputs differ already.")
}
