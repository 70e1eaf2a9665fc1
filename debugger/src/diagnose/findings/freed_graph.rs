//! Backward through a graph that an earlier backward pass has freed: which tensor joins the two.

use crate::Node;
use crate::diagnose::origin::ancestry::{Ancestry, Exits, maker};
use gradtape_ops::Special;
use gradtape_recorder::format::{EventId, Phase, Raised};
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use rustc_hash::FxHashSet;

/// By PyTorch, and by the engine.
const SAID: [&str; 2] = ["a second time", "freed its saved tensors"];
const MOST_EVENTS_BACK: u64 = 400_000;

pub struct FreedGraph<'r> {
    /// The op whose result outlived its graph.
    pub kept: Node<'r>,
    /// The op that took it into the new graph. `None` if both losses were there before the first backward pass.
    pub reader: Option<Node<'r>>,
}

/// The forward ops that the backward passes between an op and `end` came to, as far as its own pass and the next.
fn differentiated(rank: &Rank, op: EventId, end: EventId) -> FxHashSet<EventId> {
    let end_of = |event| rank.steps.pass_of(event).map_or(end, |numbered| numbered.pass.end_event);
    Node::all_in(rank, op..end_of(end_of(op)).min(end)).filter_map(|node| node.forward).collect()
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<FreedGraph<'r>> {
    SAID.iter().any(|words| raised.message.contains(words)).then_some(())?;
    let mut recent = Node::before(rank, raised.before, MOST_EVENTS_BACK).rev();
    let seed = recent.find(|node| node.traits().is(Special::SeedGradient) && node.phase() == Phase::Forward)?;
    let earlier_backward = recent.find(|node| node.phase() == Phase::Backward)?.id;
    let loss = maker(rank, &seed.inputs.first()?.tensor)?;
    let graph = Ancestry::of(loss.clone(), EventId(0)..seed.id, &Exits::default());
    let tracked = graph.0.iter().rev().filter(|vertex| vertex.is_tracked());
    if loss.id < earlier_backward {
        let freed = differentiated(rank, loss.id, seed.id);
        return tracked
            .map(|it| &it.node)
            .find(|it| freed.contains(&it.id))
            .map(|it| FreedGraph { kept: it.clone(), reader: None });
    }
    let new = tracked.take_while(|vertex| vertex.node.id > earlier_backward);
    let joints = new.flat_map(|reader| reader.sources.iter().map(move |edge| (reader, edge.from)));
    let mut joints = joints
        .filter(|&(_, old)| graph.0[old].is_tracked() && graph.0[old].node.id < earlier_backward)
        .unique_by(|it| it.1);
    // A generator's result is older than its judge's backward pass too, and still has its graph.
    let (reader, old) = joints.find(|&(_, old)| {
        let own = Ancestry::in_pass(&graph.0[old].node);
        let freed = differentiated(rank, graph.0[old].node.id, seed.id);
        own.0.iter().any(|vertex| freed.contains(&vertex.node.id))
    })?;
    Some(FreedGraph { kept: graph.0[old].node.clone(), reader: Some(reader.node.clone()) })
}
