//! Parameters that an optimizer holds feed the loss, and never get a gradient.

use super::evidence::{Evidence, LEAST_TIMES, Suspected};
use super::passes::Pass;
use crate::diagnose::origin::ancestry::{Edge, Vertex};
use crate::node::is_torch;
use crate::{Node, Place};
use gradtape_ops::Special;
use gradtape_recorder::format::{EventId, Parameter};
use rustc_hash::FxHashSet;

pub enum Cut {
    Detached,
    /// The value became a plain number, or an array.
    LeftAsNumber,
    LeftAsArray,
    /// An op gave integers or flags.
    Choice,
    NoGrad,
    ReentrantCheckpoint,
    /// No op shows it. Backward came as far as this later place.
    Before(Box<Place>),
    /// The graph of the loss has none of them, and no other parameter learns either.
    Wholly,
}

fn gives_floats(vertex: &Vertex) -> bool {
    vertex.node.outputs.iter().any(|it| it.tensor.layout.dtype.is_float() || it.tensor.layout.dtype.is_complex())
}

/// From a parameter to the loss, by the way that could most nearly carry a gradient. Each op has the edge into it.
fn path<'p, 'r>(
    pass: &'p Pass<'r>,
    reads_one: impl Fn(&Vertex) -> bool,
) -> Option<Vec<(&'p Vertex<'r>, Option<Edge>)>> {
    let mut best: Vec<Option<(u32, Option<Edge>)>> = Vec::new();
    for vertex in &pass.graph.0 {
        let through = vertex.sources.iter().filter_map(|&edge| Some((best[edge.from]?.0, Some(edge))));
        let least = through
            .chain(reads_one(vertex).then_some((0, None)))
            .min_by_key(|(breaks, edge)| (*breaks, edge.is_some()));
        best.push(least.map(|(breaks, edge)| (breaks + u32::from(!gives_floats(vertex)), edge)));
    }
    let at = |place: usize| Some((&pass.graph.0[place], best[place]?.1));
    let mut path =
        Vec::from_iter(std::iter::successors(at(best.len().checked_sub(1)?), |(_, edge)| at(edge.as_ref()?.from)));
    path.reverse();
    (!path.is_empty()).then_some(path)
}

/// Autograd itself detaches a result that it saves, at once and at the same place.
fn detach_before<'r>(
    reader: &Node<'r>,
    writer: Option<&Node>,
    storages: &[EventId],
    first: EventId,
) -> Option<Node<'r>> {
    let between = Node::all_in(reader.rank, writer.map_or(first, |writer| writer.id)..reader.id);
    let is_it = |node: &Node| {
        node.traits().is(Special::Detach) && node.inputs.iter().any(|it| storages.contains(&it.tensor.storage))
    };
    let saves =
        |writer: &Node| matches!(writer.traits().saves, gradtape_ops::Saves::Result | gradtape_ops::Saves::Both);
    let mut all = between.filter(is_it).peekable();
    all.next_if(|it| writer.is_some_and(|writer| saves(writer) && writer.site_facts().stack == it.site_facts().stack));
    all.next()
}

fn is_in_checkpoint(node: &Node) -> bool {
    node.rank.names.site_frames(node.site).any(|frame| is_torch(frame) && frame.file.ends_with("checkpoint.py"))
}

fn locate<'r>(pass: &Pass<'r>, path: &[(&Vertex<'r>, Option<Edge>)], storages: &[EventId]) -> Option<(Cut, Node<'r>)> {
    let is_reached =
        |vertex: &Vertex| vertex.is_tracked() && pass.differentiated.contains(&vertex.node.site_facts().stack);
    let mut before: Option<&Node> = None;
    let mut in_function = false;
    for &(vertex, edge) in path {
        let node = &vertex.node;
        // A custom function has its node at its first op, and runs the rest with gradients off.
        in_function = !node.grad && (node.node || in_function);
        let read = edge.and_then(|edge| edge.input).map(|input| [node.inputs[input].tensor.storage]);
        let storages = read.as_ref().map_or(storages, |read| read);
        if edge.is_some_and(|edge| edge.input.is_none()) {
            return Some((Cut::LeftAsArray, node.clone()));
        } else if node.reads_out() {
            return Some((Cut::LeftAsNumber, node.clone()));
        } else if let Some(detach) = detach_before(node, before, storages, pass.events.start) {
            return Some((Cut::Detached, detach));
        } else if !node.grad && is_in_checkpoint(node) {
            return Some((Cut::ReentrantCheckpoint, node.clone()));
        } else if !node.grad && !in_function && !node.site_facts().again && !node.is_region() {
            return Some((Cut::NoGrad, node.clone()));
        } else if !gives_floats(vertex) {
            return Some((Cut::Choice, node.clone()));
        } else if let Some(before) = before.filter(|_| is_reached(vertex) || !vertex.is_tracked() && !in_function) {
            return Some((Cut::Before(node.place().into()), before.clone()));
        }
        before = Some(node);
    }
    before.map(|last| (Cut::Before(last.place().into()), last.clone()))
}

/// Whether what is cut off is only compared with a result that does learn, as a teacher's is.
fn is_a_target(path: &[(&Vertex, Option<Edge>)], cut: &Node) -> bool {
    let mut rest =
        path.iter().skip_while(|(vertex, _)| vertex.node.id <= cut.id).skip_while(|(it, _)| !it.is_tracked());
    let meets_a_result = |(vertex, edge): &(&Vertex, Option<Edge>)| {
        let own = edge.and_then(|edge| edge.input).map(|input| &vertex.node.inputs[input].tensor.layout);
        own.is_some_and(|layout| layout.numel() > 1) && vertex.parameters().next().is_none()
    };
    rest.next().is_some_and(meets_a_result)
        && rest.all(|(vertex, _)| vertex.node.traits().product.is_none() && vertex.parameters().next().is_none())
}

/// An optimizer steps on parameters that are used, while the loss begins from some other tensor that takes a gradient.
fn wholly<'r>(evidence: &Evidence<'r>, starved: Vec<&'r Parameter>) -> Option<Suspected<'r, Cut>> {
    let steps = |it: &&Parameter| it.used.is_some() && evidence.holder_of(it).is_some_and(|it| it.steps >= LEAST_TIMES);
    let is_still =
        evidence.parameters().all(|it| it.writes == 0 && (it.gradients == 0 || (it.bare && it.holder.is_none())));
    let first = evidence.passes.first()?.graph.0.iter().find(|vertex| vertex.is_tracked())?;
    let own = Vec::from_iter(starved.into_iter().filter(steps));
    (is_still && !own.is_empty())
        .then(|| evidence.suspect(Cut::Wholly, (first.node.place(), Some(first.node.site)), own))
}

pub fn find<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Cut>> {
    let is_starved = |it: &&Parameter| it.holder.is_some() && it.gradients == 0 && it.writes == 0;
    let mut starved = Vec::from_iter(evidence.parameters().filter(is_starved));
    let mut found = Vec::new();
    for pass in &evidence.passes {
        let storages = Vec::from_iter(starved.iter().map(|it| it.storage));
        let known = FxHashSet::from_iter(&storages);
        let read = |vertex: &Vertex| {
            let read = vertex.node.inputs.iter().filter(|input| input.access.reads() && !vertex.node.is_region());
            Vec::from_iter(read.map(|input| input.tensor.storage).filter(|storage| known.contains(storage)))
        };
        let Some(path) = path(pass, |vertex| !read(vertex).is_empty()) else { continue };
        let Some((cut, node)) = locate(pass, &path, &storages) else { continue };
        let feeding = FxHashSet::from_iter(pass.graph.0.iter().flat_map(read));
        let own = starved.extract_if(.., |it| feeding.contains(&it.storage)).collect();
        let is_doubt = matches!(cut, Cut::Detached | Cut::NoGrad) && is_a_target(&path, &node);
        found.push(Suspected { is_doubt, ..evidence.suspect(cut, (node.place(), Some(node.site)), own) });
    }
    found.extend(wholly(evidence, starved));
    found
}
