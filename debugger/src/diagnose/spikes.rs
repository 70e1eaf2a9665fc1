//! Spikes of the loss or the gradient norm: which batch came in, and which module first gave more than usual.

use super::origin::loaded::Loaded;
use super::origin::{outlier, rows};
use crate::replay::{keyframe_holding, stored_element};
use crate::{Node, Place, Run};
use gradtape_kernels::Layout;
use gradtape_ops::{Dependence, Special};
use gradtape_recorder::format::{self, EventId, NameId, Phase, Summary, Tensor};
use gradtape_recorder::read::{NumberedPass, Rank};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use std::ops::Range;

const MOST_SPIKES: usize = 10;
/// What is usual for an op is the most that it gave in this many earlier passes.
const PASSES_COMPARED: usize = 4;
const MOST_PASSES_BACK: usize = 64;
/// Bounds the time that one spike takes.
const MOST_EVENTS_READ: u64 = 400_000;
/// The first op that grows by this much is where it began. Failing that, the one that grew most, if by the second.
const CLEAR_GROWTH: f64 = 2.0;
const LEAST_GROWTH: f64 = 1.25;
const MOST_BATCH_TENSORS: usize = 4;
const MOST_ROWS: u64 = 8;
const MOST_WRITERS: usize = 16;

pub struct Spike<'r> {
    pub recorded: &'r format::Spike,
    pub rank: u32,
    pub pass: &'r NumberedPass,
    /// The first op of the graph that gave much more than in the passes before, and by what factor.
    pub began: Option<(Place, f64)>,
    pub batch: Vec<BatchTensor<Rows>>,
    pub rows: Option<rows::Rows>,
    pub mark: Option<&'r str>,
    pub replayable: bool,
}

pub enum Rows {
    /// The first few indices, and how many more there are.
    Picked(Vec<f64>, u64),
    Sliced(Range<u64>),
}

/// Data that the graph of a pass began from.
#[derive(Clone, Debug, Serialize)]
pub struct BatchTensor<Rows = String> {
    /// As in `f32[32, 16]`.
    pub tensor: String,
    /// Where it was made, or cut from a data set.
    pub place: Place,
    /// Which rows of that data set, as in `64:96`.
    pub rows: Option<Rows>,
    /// Its RMS over its usual one, if that is clearly more.
    pub growth: Option<f64>,
}

/// An output of the nth op of a site in a pass.
type Role = (NameId, u32, usize);

fn sizes(rank: &Rank, events: Range<EventId>) -> impl Iterator<Item = (Node<'_>, Role, f64)> {
    let mut calls: FxHashMap<NameId, u32> = FxHashMap::default();
    Node::all_in(rank, events).filter(|node| node.phase() != Phase::Optimizer).flat_map(move |node| {
        let call = *calls.entry(node.site).and_modify(|calls| *calls += 1).or_default();
        let measured = node.outputs.iter().enumerate().filter(|(_, output)| output.tensor.layout.dtype.is_float());
        let measured =
            measured.filter_map(|(at, output)| Some((node.clone(), (node.site, call, at), output.stats?.rms)));
        Vec::from_iter(measured)
    })
}

/// The ops of a pass that gave more than usual, in order, and by what factor.
fn growths<'r>(rank: &'r Rank, events: Range<EventId>) -> Vec<(Node<'r>, f64)> {
    let passes = rank.steps.passes();
    let earlier = passes[..passes.partition_point(|it| it.pass.end_event <= events.start)].iter().rev();
    let spiking = Vec::from_iter(records!(rank, Summary::Spike).map(|spike| spike.before));
    let calm = earlier.take(MOST_PASSES_BACK).map(|numbered| &numbered.pass).filter(|pass| {
        pass.backward && !spiking.iter().any(|&before| pass.first_event < before && before <= pass.end_event)
    });
    let affordable = MOST_EVENTS_READ / events.end.0.saturating_sub(events.start.0).max(1);
    let mut usual: FxHashMap<Role, f64> = FxHashMap::default();
    for pass in calm.take(PASSES_COMPARED.min(affordable as usize)) {
        for (_, role, rms) in sizes(rank, pass.first_event..pass.end_event) {
            usual.entry(role).and_modify(|most| *most = most.max(rms)).or_insert(rms);
        }
    }
    let growth =
        |(node, role, rms): (Node<'r>, Role, f64)| Some((node, rms / usual.get(&role).filter(|it| **it > 0.0)?));
    sizes(rank, events).filter_map(growth).filter(|(_, growth)| *growth >= LEAST_GROWTH).collect()
}

fn beginning<'g, 'r>(growths: &'g [(Node<'r>, f64)]) -> Option<&'g (Node<'r>, f64)> {
    let in_graph = || growths.iter().filter(|(node, _)| node.node || node.phase() == Phase::Backward);
    let first = in_graph().find(|(_, growth)| *growth >= CLEAR_GROWTH);
    first.or_else(|| in_graph().max_by(|a, b| a.1.total_cmp(&b.1)))
}

/// For `data[indices]`, if a keyframe has those.
fn picked_rows(maker: &Node) -> Option<Rows> {
    let indices = &maker.inputs.get(1).filter(|_| maker.traits().rows == Some(Dependence::Picked))?.tensor;
    let count = indices.layout.numel();
    let first = (0..count.min(MOST_ROWS)).map(|at| stored_element(maker, indices, at));
    Some(Rows::Picked(first.collect::<Option<_>>()?, count.saturating_sub(MOST_ROWS)))
}

/// For `data[a:b]`. `whole` is the data set, unless the op that made it has been rotated out.
fn sliced_rows(slice: &Layout, whole: Option<&Layout>) -> Option<Rows> {
    let is_slice = whole.map_or(slice.offset > 0, |whole| slice.numel() < whole.numel());
    let stride = *whole.unwrap_or(slice).strides.first().filter(|_| is_slice)?;
    let last = (slice.span().end / slice.dtype.size_bytes() as u64).checked_sub(1)?;
    Some(Rows::Sliced(slice.offset.checked_div(stride)?..last.checked_div(stride)? + 1))
}

/// `None` unless an input of the graph is a batch: a loader's, new in this pass, or a slice of something older.
fn as_batch(
    reader: &Node,
    tensor: &Tensor,
    loaded: Option<Rows>,
    first: EventId,
    growths: &[(Node, f64)],
) -> Option<BatchTensor<Rows>> {
    let is_old = tensor.storage < first;
    let maker = reader.writers_of(tensor).take(if is_old { MOST_WRITERS } else { 1 }).last();
    let whole = maker.as_ref().map(|(maker, output)| &maker.outputs[*output].tensor.layout);
    let maker = maker.as_ref().map(|(maker, _)| maker);
    let rows =
        loaded.or_else(|| picked_rows(maker.filter(|_| !is_old)?)).or_else(|| sliced_rows(&tensor.layout, whole));
    let is_data = |maker: &Node| !maker.node && (maker.def().is_observation() || maker.site_facts().module.is_none());
    let grown = growths.iter().find(|(grown, growth)| Some(grown.id) == tensor.writer && *growth >= CLEAR_GROWTH);
    (maker.is_none_or(is_data) && (!is_old || rows.is_some())).then(|| BatchTensor {
        tensor: tensor.layout.to_string(),
        place: maker.unwrap_or(reader).place(),
        rows,
        growth: grown.map(|(_, growth)| *growth),
    })
}

/// The storages that backward depends on. A pass may have other forward ops too, such as an agent's as it acts.
fn behind_backward(rank: &Rank, events: Range<EventId>) -> FxHashSet<EventId> {
    let mut storages = FxHashSet::default();
    for node in Node::all_in(rank, events).rev() {
        let is_backward = node.phase() == Phase::Backward || node.traits().is(Special::SeedGradient);
        if is_backward || node.outputs.iter().any(|it| storages.contains(&it.tensor.storage)) {
            storages.extend(node.inputs.iter().map(|it| it.tensor.storage));
        }
    }
    storages
}

/// Each with the op that reads it, and its place among that op's inputs.
fn batch<'r>(
    rank: &'r Rank,
    events: Range<EventId>,
    growths: &[(Node, f64)],
) -> Vec<(BatchTensor<Rows>, Node<'r>, usize)> {
    let (mut seen, mut batch, mut loaded) = (FxHashSet::default(), Vec::new(), Loaded::before(rank, events.end));
    let mut from_loader = |reader: &Node, tensor: &Tensor| {
        let indices = loaded.indices(tensor.storage, reader.id).or_else(|| {
            let copy = Node::get(rank, tensor.writer?).filter(|it| it.traits().copies)?;
            loaded.indices(copy.inputs.last()?.tensor.storage, copy.id)
        })?;
        let first = indices.iter().take(MOST_ROWS as usize).map(|&index| index as f64);
        Some(Rows::Picked(first.collect(), (indices.len() as u64).saturating_sub(MOST_ROWS)))
    };
    let trained_on = behind_backward(rank, events.clone());
    let in_graph = Node::all_in(rank, events.clone()).filter(|node| node.node);
    for node in in_graph.filter(|node| node.phase() == Phase::Forward) {
        for (at, tensor) in
            node.inputs.iter().enumerate().filter(|(_, it)| it.access.reads()).map(|(at, it)| (at, &it.tensor))
        {
            if tensor.label.is_none()
                && tensor.layout.numel() > 1
                && (trained_on.is_empty() || trained_on.contains(&tensor.storage))
                && seen.insert(tensor.storage)
                && let Some(found) = as_batch(&node, tensor, from_loader(&node, tensor), events.start, growths)
            {
                batch.push((found, node.clone(), at));
            }
        }
    }
    batch.truncate(MOST_BATCH_TENSORS);
    batch
}

fn examine<'r>(rank: &'r Rank, spike: &'r format::Spike) -> Option<Spike<'r>> {
    let last = EventId(spike.before.0.checked_sub(1)?);
    let numbered = rank.steps.pass_of(last)?;
    let first = numbered.pass.first_event;
    let events = first..spike.before.clamp(first, EventId(first.0.saturating_add(MOST_EVENTS_READ)));
    let growths = growths(rank, events.clone());
    let batch = batch(rank, events, &growths);
    let by_loss = || {
        let reduces = |node: &Node| {
            node.inputs.first().is_some_and(|it| it.tensor.layout.numel() > 1)
                && node.outputs.first().is_some_and(|it| it.tensor.layout.numel() == 1)
        };
        let mut grown = growths.iter().map(|(node, _)| node).filter(|node| node.node && node.phase() == Phase::Forward);
        outlier::in_loss(grown.rfind(|node| reduces(node))?)
    };
    Some(Spike {
        rows: batch.iter().find_map(|(_, reader, input)| outlier::in_batch(reader, *input)).or_else(by_loss),
        recorded: spike,
        rank: rank.number,
        pass: numbered,
        began: beginning(&growths).map(|(node, growth)| (node.place(), *growth)),
        batch: batch.into_iter().map(|(tensor, ..)| tensor).collect(),
        mark: records!(rank, Summary::Mark { before, text } if *before <= last => text.as_str()).next_back(),
        replayable: keyframe_holding(rank, last).is_some(),
    })
}

fn height(spike: &format::Spike) -> f64 {
    let leaps = spike.loss.into_iter().chain(spike.gradient_norm);
    leaps.map(|leap| (leap.value - leap.usual) / leap.usual.abs()).fold(0.0, f64::max)
}

/// The last event of the backward pass of a rank's highest spike, in a step or else in any. One with values goes first.
pub fn highest(rank: &Rank, step: Option<u64>) -> Option<EventId> {
    let all = records!(rank, Summary::Spike)
        .filter_map(|spike| Some((EventId(spike.before.0.checked_sub(1)?), height(spike))));
    let wanted = all.filter(|&(last, _)| step.is_none_or(|step| step == rank.steps.step_of(last)));
    let has_values = |last| keyframe_holding(rank, last).is_some();
    wanted.max_by(|a, b| has_values(a.0).cmp(&has_values(b.0)).then(a.1.total_cmp(&b.1))).map(|(last, _)| last)
}

/// The highest few, in the order of their steps, and how many there are in all.
pub(super) fn spikes(run: &Run) -> (Vec<Spike<'_>>, usize) {
    let of_ranks = run.ranks.iter().flat_map(|rank| records!(rank, Summary::Spike).map(move |spike| (rank, spike)));
    let mut all = Vec::from_iter(of_ranks);
    all.sort_by(|a, b| height(b.1).total_cmp(&height(a.1)));
    let mut listed: Vec<_> = all.iter().take(MOST_SPIKES).filter_map(|(rank, spike)| examine(rank, spike)).collect();
    listed.sort_by_key(|spike| (spike.pass.step, spike.pass.number, spike.rank));
    (listed, all.len())
}
