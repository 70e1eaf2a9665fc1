//! Two values of the same samples that meet as [N] and [N, 1] on the way to the loss.

use super::evidence::{Evidence, Suspected};
use super::passes::{Pass, at_every_call};
use crate::Node;
use crate::diagnose::origin::ancestry::Vertex;
use gradtape_kernels::Layout;
use gradtape_ops::Special;
use gradtape_recorder::format::{EventId, Tensor};
use rustc_hash::FxHashSet;

/// A view is made just before the op that it is written in.
const MOST_EVENTS_SINCE_VIEW: u64 = 64;
const MOST_OPS_FROM_PRODUCT: usize = 3;
const MOST_ANCESTORS: usize = 2000;

pub struct Broadcast<'r> {
    pub op: Node<'r>,
    pub samples: u64,
    /// What made the [N], and the [N, 1].
    pub makers: [Option<Node<'r>>; 2],
}

/// A loss is given both operands already expanded.
fn is_flat(layout: &Layout, samples: u64, is_loss: bool) -> bool {
    *layout.shape == [samples] || (is_loss && *layout.shape == [samples; 2] && layout.strides[0] == 0)
}

fn is_column(layout: &Layout, samples: u64, is_loss: bool) -> bool {
    *layout.shape == [samples, 1] || (is_loss && *layout.shape == [samples; 2] && layout.strides[1] == 0)
}

/// The storages behind an input that have a row for each sample. Those with only one value for each come apart.
fn ancestors(pass: &Pass, vertex: &Vertex, input: usize, samples: u64) -> [FxHashSet<EventId>; 2] {
    let (mut found, mut waiting) = (<[FxHashSet<_>; 2]>::default(), vec![(vertex, input)]);
    while let Some((vertex, input)) = waiting.pop().filter(|_| found[0].len() + found[1].len() < MOST_ANCESTORS) {
        let Tensor { storage, layout, label, .. } = &vertex.node.inputs[input].tensor;
        let is_single =
            layout.shape.iter().zip(&layout.strides).filter(|&(&size, &stride)| size > 1 && stride > 0).count() == 1;
        if label.is_none() && layout.shape.first() == Some(&samples) && found[usize::from(is_single)].insert(*storage) {
            let source = vertex.source_of(input).map(|source| &pass.graph.0[source]);
            waiting.extend(source.into_iter().flat_map(|it| (0..it.node.inputs.len()).map(move |input| (it, input))));
        }
    }
    found
}

/// As in `a[:, None] - b`, which nobody writes by accident.
fn is_spelt_out(node: &Node, column: &Tensor) -> bool {
    let line = |node: &Node| node.rank.names.user_frame(node.site).cloned();
    Node::before(node.rank, node.id, MOST_EVENTS_SINCE_VIEW).any(|view| {
        let gives_it =
            view.outputs.iter().any(|it| (it.tensor.storage, &it.tensor.layout) == (column.storage, &column.layout));
        gives_it && view.traits().is(Special::Unsqueeze) && line(&view) == line(node)
    })
}

/// As in `|a|² + |b|² - 2 a·b`: the sum is combined with a product of every sample with every other.
fn meets_a_product(pass: &Pass, place: usize, samples: u64) -> bool {
    let pointwise_source = |&at: &usize| {
        pass.graph.0[at].sources.first().filter(|_| pass.graph.0[at].node.def().pointwise).map(|edge| edge.from)
    };
    let is_product = |at: usize| {
        let node = &pass.graph.0[at].node;
        node.traits().product.is_some()
            && node.outputs.first().is_some_and(|it| *it.tensor.layout.shape == [samples; 2])
    };
    let others =
        pass.graph.readers_of(place).chain([&pass.graph.0[place]]).flat_map(|it| &it.sources).map(|edge| edge.from);
    others.flat_map(|at| std::iter::successors(Some(at), pointwise_source).take(MOST_OPS_FROM_PRODUCT)).any(is_product)
}

fn at<'r>(pass: &Pass<'r>, place: usize) -> Option<Broadcast<'r>> {
    let vertex = &pass.graph.0[place];
    let (node, is_loss) = (&vertex.node, vertex.node.called_traits().is_loss);
    let result =
        node.outputs.first().filter(|it| (node.def().pointwise || is_loss) && it.tensor.layout.dtype.is_float());
    let mut layouts = node.inputs.iter().map(|input| &input.tensor.layout).filter(|_| result.is_some());
    let samples = *layouts.find(|layout| layout.shape.len() == 2)?.shape.first().filter(|&&samples| samples > 1)?;
    let operand = |fits: fn(&Layout, u64, bool) -> bool| {
        node.inputs.iter().position(|it| it.tensor.label.is_none() && fits(&it.tensor.layout, samples, is_loss))
    };
    let inputs = [operand(is_flat)?, operand(is_column)?];
    let makers = inputs.map(|input| vertex.source_of(input).map(|source| &pass.graph.0[source]));
    let [flat, column] = inputs.map(|input| ancestors(pass, vertex, input, samples));
    let is_of_samples =
        |at: usize| makers[at].is_some_and(|it| it.is_of_the_model) && ![&flat, &column][at][0].is_empty();
    let storages = inputs.map(|input| node.inputs[input].tensor.storage);
    let are_both_tracked = makers.iter().all(|maker| maker.is_some_and(Vertex::is_tracked));
    // Two of the model's results are of the same samples only if they come from the same rows. A target always is.
    let are_the_same_samples =
        !are_both_tracked || (!flat[0].is_disjoint(&column[0]) && flat[1].is_disjoint(&column[1]));
    let is_mistake = storages[0] != storages[1]
        && (is_of_samples(0) || is_of_samples(1))
        && are_the_same_samples
        && !meets_a_product(pass, place, samples)
        && (is_loss || !is_spelt_out(node, &node.inputs[inputs[1]].tensor));
    is_mistake.then(|| Broadcast { op: node.clone(), samples, makers: makers.map(|it| Some(it?.node.clone())) })
}

pub fn find<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Broadcast<'r>>> {
    let suspect = |(Vertex { node, .. }, broadcast): (&Vertex, _)| {
        evidence.suspect(broadcast, (node.place(), Some(node.site)), Vec::new())
    };
    at_every_call(&evidence.passes, at).into_iter().map(suspect).collect()
}
