//! A result that its op's inputs cannot explain, so that no line is at fault.

use super::non_finite;
use crate::diagnose::failure::Hop;
use crate::diagnose::origin::bounds::{ceiling, floor, largest_input};
use crate::diagnose::origin::cause::Source;
use crate::diagnose::search::incident::Incident;
use crate::replay::Witness;
use crate::{Node, Place};
use gradtape_kernels::Stats;

/// A value this large is followed back, in case it is what overflowed.
const HUGE: f64 = 1e9;
const LONGEST_TRAIL: usize = 10_000;

pub struct ImpossibleOutput<'r> {
    pub node: Node<'r>,
    pub output: usize,
    pub stats: Stats,
    pub broken: Limit,
    /// Where the non-finite value began, if at a later op, and its path from there.
    pub led_to: Option<Place>,
    pub path: Vec<Hop<Option<Stats>>>,
    pub witness: Option<Witness>,
}

pub enum Limit {
    Floor(f64),
    Ceiling(f64),
}

fn broken_limit(node: &Node, output: usize) -> Option<(Stats, Limit)> {
    let written = node.outputs.get(output)?;
    let stats = written.stats.filter(|_| written.tensor.layout.numel() > 0)?;
    if let Some(least) = floor(node, written).filter(|&least| stats.is_finite() && stats.min < least) {
        return Some((stats, Limit::Floor(least)));
    }
    let most = ceiling(node, written)?;
    // Kernels keep intermediate values in any float dtype that they are given.
    let floats = node.inputs.iter().map(|input| &input.tensor).chain([&written.tensor]).map(|it| it.layout.dtype);
    let range = floats.filter(|dtype| dtype.is_float()).map(|dtype| dtype.largest()).fold(f64::INFINITY, f64::min);
    let reached = if stats.is_finite() { stats.peak() } else { range };
    (reached > most).then_some((stats, Limit::Ceiling(most)))
}

/// It may be the non-finite value itself, one of its op's inputs, or a huge value further back.
pub fn find<'r>(incident: &Incident<'r>) -> Option<ImpossibleOutput<'r>> {
    let cause = incident.cause.as_ref().filter(|cause| cause.origin.source == Source::Computed)?;
    let (origin, output) = (cause.node(incident.rank)?, cause.origin.value.output);
    let earlier = |(node, output): &(Node<'r>, usize)| {
        largest_input(node, *output).filter(|(.., peak)| *peak > HUGE).map(|(node, output, _)| (node, output))
    };
    let trail = std::iter::successors(Some((origin.clone(), output)), earlier).take(LONGEST_TRAIL);
    let read = origin.inputs_behind(output).into_iter().flat_map(|input| origin.writes_behind(input).0);
    trail.chain(read).find_map(|(node, output)| {
        let (stats, broken) = broken_limit(&node, output)?;
        let place = cause.place(incident.rank);
        let witness = non_finite::witness(incident, cause).filter(|_| node.step() == place.step);
        let witness = witness.map(|witness| witness.after(&node.place()));
        let (led_to, path) = ((node.id != origin.id).then_some(place), non_finite::hops(incident.rank, cause));
        Some(ImpossibleOutput { node, output, stats, broken, led_to, path, witness })
    })
}
