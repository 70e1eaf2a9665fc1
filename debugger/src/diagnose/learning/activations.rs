//! Activations that are applied twice, and those that pass no gradient.

use super::evidence::{Evidence, Suspected};
use super::passes::{Pass, at_every_call};
use crate::Node;
use crate::diagnose::origin::ancestry::Vertex;
use gradtape_kernels::Stats;
use gradtape_ops::Activation::{self, *};
use gradtape_recorder::format::{Argument, EventId, Parameter};
use rustc_hash::FxHashSet;

/// A mean slope below this passes nothing worth the name.
const LEAST_SLOPE: f64 = 1e-5;
/// A loss below this part of the first has been learnt, and then units saturate for a good reason.
const SOLVED: f64 = 1e-2;
const LEAST_DEAD_STEPS: u64 = 16;
const MOST_OPS_FROM_LAYER: usize = 3;

pub enum Double<'r> {
    IntoLoss { activation: Node<'r>, kind: Activation, loss: Node<'r> },
    OverOneElement(Node<'r>),
}

pub struct Dead<'r> {
    pub activation: Node<'r>,
    pub kind: Activation,
    /// What it was given.
    pub input: Option<Stats>,
    /// At least.
    pub steps: u64,
}

fn activation_of(vertex: &Vertex) -> Option<Activation> {
    vertex.node.called_traits().activation
}

fn into_loss<'r>(pass: &Pass<'r>, place: usize) -> Option<Double<'r>> {
    let vertex = &pass.graph.0[place];
    let own = activation_of(vertex).filter(|own| matches!(own, LogSoftmax | LogSumExp | SigmoidLoss))?;
    // In compiled code the loss is several ops, of which any may take the targets.
    let sources = (0..if vertex.node.site_facts().called.is_some() { vertex.node.inputs.len() } else { 1 })
        .filter_map(|input| Some(&pass.graph.0[pass.graph.computer_of(vertex, input)?]));
    let is_squashed =
        |source: &&Vertex| matches!(activation_of(source), Some(Softmax | Sigmoid)) && source.is_tracked();
    let source = sources.into_iter().find(is_squashed).filter(|source| activation_of(source) != Some(own))?;
    // Without the subtraction it is a smooth maximum.
    let normalises = |reader: &Vertex| reader.node.inputs.iter().any(|it| it.tensor.writer == Some(source.node.id));
    (own != LogSumExp || pass.graph.readers_of(place).any(normalises)).then_some(())?;
    Some(Double::IntoLoss { activation: source.node.clone(), kind: activation_of(source)?, loss: vertex.node.clone() })
}

fn is_over_one_element(vertex: &Vertex) -> Option<bool> {
    matches!(activation_of(vertex)?, Softmax | LogSoftmax).then_some(())?;
    let dim = match vertex.node.argument("dim")? {
        Argument::List(dims) => dims.first()?.as_number()?,
        dim => dim.as_number()?,
    };
    let shape = &vertex.node.inputs.first()?.tensor.layout.shape;
    Some(vertex.is_tracked() && shape[(dim as i64).checked_rem_euclid(shape.len() as i64)? as usize] == 1)
}

pub fn double<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Double<'r>>> {
    let test = |pass: &Pass<'r>, place: usize| {
        let vertex = &pass.graph.0[place];
        let over_one = || {
            // Attention to a single key is a plain way to condition a model.
            let is_attention =
                || pass.graph.readers_of(place).all(|it| it.node.traits().product.is_some() || it.node.def().random);
            is_over_one_element(vertex)?.then(|| (Double::OverOneElement(vertex.node.clone()), is_attention()))
        };
        into_loss(pass, place).map(|double| (double, false)).or_else(over_one)
    };
    let suspect = |(vertex, (double, is_doubt)): (&Vertex, (Double<'r>, bool))| {
        let (Double::IntoLoss { activation: node, .. } | Double::OverOneElement(node)) = &double;
        let (place, sites) = (node.place(), vec![node.site, vertex.node.site]);
        Suspected { is_doubt, sites, ..evidence.suspect(double, (place, None), Vec::new()) }
    };
    at_every_call(&evidence.passes, test).into_iter().map(suspect).collect()
}

/// By its result alone, since a mean square tells the mean slope.
fn passes_nothing(node: &Node, kind: Activation) -> Option<bool> {
    let stats = node.outputs.first().filter(|output| output.tensor.layout.numel() > 0)?.stats?;
    let slope = match kind {
        Rectifier if node.input_stats(0)?.max < 0.0 => stats.peak(),
        Sigmoid => stats.mean - stats.rms.powi(2),
        Tanh => 1.0 - stats.rms.powi(2),
        _ => return None,
    };
    Some(stats.is_finite() && slope < LEAST_SLOPE)
}

/// The storages of an op's own weights, which autocast may have cast first.
fn weights_of(pass: &Pass, vertex: &Vertex) -> FxHashSet<EventId> {
    let casts = vertex.sources.iter().map(|edge| &pass.graph.0[edge.from]).filter(|it| it.node.traits().copies);
    casts.chain([vertex]).flat_map(Vertex::parameters).map(|it| it.storage).collect()
}

/// Those of the layer whose result goes to this activation and nowhere else. A hinge or a penalty has none.
fn weights_before(pass: &Pass, place: usize) -> Option<FxHashSet<EventId>> {
    let earlier = |&place: &usize| {
        let vertex = &pass.graph.0[place];
        let is_plain = vertex.node.traits().moves || vertex.node.traits().activation.is_some();
        vertex.source_of(0).filter(|&source| is_plain && pass.graph.readers_of(source).count() == 1)
    };
    let chain = std::iter::successors(Some(place), earlier).take(MOST_OPS_FROM_LAYER + 1);
    let tracked = chain.map(|place| &pass.graph.0[place]).filter(|vertex| vertex.is_tracked());
    tracked.map(|vertex| weights_of(pass, vertex)).find(|weights| !weights.is_empty())
}

pub fn dead<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Dead<'r>>> {
    let first_loss = evidence.rank.steps.passes().iter().find_map(|numbered| numbered.pass.loss).unwrap_or(0.0);
    // What a layer did before its gradients ended says nothing of it now.
    let streaks = evidence.parameters().map(|it| it.zero_streak).filter(|&streak| streak >= LEAST_DEAD_STEPS);
    let last = evidence.rank.steps.step_of(evidence.place_of(None).event);
    let since = streaks.min().map_or(0, |streak| (last + 1).saturating_sub(streak));
    let recent = evidence.passes.iter().take_while(|pass| evidence.rank.steps.step_of(pass.events.start) >= since);
    let passes = &evidence.passes[..recent.count()];
    let test = |pass: &Pass<'r>, place: usize| {
        let node = &pass.graph.0[place].node;
        let kind = node.traits().activation.filter(|&kind| passes_nothing(node, kind) == Some(true))?;
        let is_learnt = |reader: &Vertex| {
            let value = reader.node.outputs.first().and_then(|output| output.stats);
            reader.node.traits().is_loss && value.is_some_and(|stats| stats.peak() < SOLVED)
        };
        let is_solved = pass.loss.is_some_and(|loss| loss.abs() <= SOLVED * first_loss.abs());
        (!is_solved && !pass.graph.readers_of(place).any(is_learnt)).then_some((kind, weights_before(pass, place)?))
    };
    let suspect = |(Vertex { node, .. }, (kind, storages)): (&Vertex<'r>, (Activation, FxHashSet<_>))| {
        let is_trained = |it: &&Parameter| storages.contains(&it.storage) && (it.holder.is_some() || it.writes > 0);
        let parameters = Vec::from_iter(evidence.parameters().filter(is_trained));
        let seen = passes.iter().filter(|pass| pass.graph.0.iter().any(|it| it.node.site == node.site));
        let since = seen.map(|pass| evidence.rank.steps.step_of(pass.events.start)).min()?;
        let steps = parameters.iter().map(|it| it.zero_streak).min()?.max(node.step().saturating_sub(since) + 1);
        let dead = Dead { activation: node.clone(), kind, input: node.input_stats(0), steps };
        (steps >= LEAST_DEAD_STEPS).then(|| evidence.suspect(dead, (node.place(), Some(node.site)), parameters))
    };
    at_every_call(passes, test).into_iter().filter_map(suspect).collect()
}
