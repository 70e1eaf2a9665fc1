//! A result that its op's inputs cannot explain, so that no line is at fault.

use super::non_finite;
use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure, Hop};
use crate::diagnose::origin::bounds::{ceiling, floor, largest_input};
use crate::diagnose::origin::cause::{Cause, Source};
use crate::diagnose::search::incident::Incident;
use crate::words::{self, number};
use crate::{Node, Run};
use gradtape_kernels::Stats;

/// A value this large is followed back, in case it is what overflowed.
const HUGE: f64 = 1e9;
const LONGEST_TRAIL: usize = 10_000;

pub struct ImpossibleOutput<'r> {
    cause: Cause,
    /// The op where the non-finite value began is a later one.
    is_upstream: bool,
    node: Node<'r>,
    output: usize,
    stats: Stats,
    broken: Limit,
}

enum Limit {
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

pub fn of_hardware(node: &Node, output: usize, mechanism: &'static str, text: String) -> Failure {
    let advice = "gradtape replay --repeat 3, which tells a fault of the hardware from one of a library's kernel";
    let failure = Failure::new(node.place(), Explanation::new(mechanism, text).advising(advice));
    failure.with_op(node, 0..node.inputs.len()).with_output(node, output)
}

impl<'r> Rule<'r> for ImpossibleOutput<'r> {
    /// It may be the non-finite value itself, one of its op's inputs, or a huge value further back.
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        let cause = incident.cause.as_ref().filter(|cause| cause.origin.source == Source::Computed)?;
        let (origin, output) = (cause.node(incident.rank)?, cause.origin.value.output);
        let earlier = |(node, output): &(Node<'r>, usize)| {
            largest_input(node, *output).filter(|(.., peak)| *peak > HUGE).map(|(node, output, _)| (node, output))
        };
        let trail = std::iter::successors(Some((origin.clone(), output)), earlier).take(LONGEST_TRAIL);
        let read = origin.inputs_behind(output).into_iter().flat_map(|input| origin.writes_behind(input).0);
        trail.chain(read).find_map(|(node, output)| {
            let (stats, broken) = broken_limit(&node, output)?;
            Some(ImpossibleOutput {
                cause: cause.clone(),
                is_upstream: node.id != origin.id,
                node,
                output,
                stats,
                broken,
            })
        })
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let ImpossibleOutput { cause, node, stats, .. } = self;
        let holds = match self.broken {
            Limit::Floor(_) => number(stats.min),
            Limit::Ceiling(_) if stats.is_finite() => number(stats.peak()),
            Limit::Ceiling(_) => words::non_finite(stats),
        };
        let ruled_out = match self.broken {
            Limit::Floor(least) => format!("value below {}", number(least)),
            Limit::Ceiling(most) => format!("magnitude above {}", number(most)),
        };
        let origin = cause.place(node.rank);
        let sequel = self.is_upstream.then(|| format!(" That value led to the NaN or Inf at {}.", origin.short_line()));
        let text = format!(
            "Its inputs cannot explain this output: it holds {holds}, and from them this op can give no {ruled_out}.{} \
             So this line is not at fault. The hardware or the op's kernel is, or something changed its memory unseen.",
            sequel.unwrap_or_default()
        );
        let first = self.is_upstream.then(|| Hop::at(node, holds));
        let path = first.into_iter().chain(non_finite::hops(node.rank, cause)).collect();
        let witness = non_finite::witness(incident, cause).filter(|_| node.step() == origin.step);
        let witness = witness.map(|witness| witness.after(&node.place()));
        Failure { path, witness, ..of_hardware(node, self.output, "impossible_output", text) }
    }
}
