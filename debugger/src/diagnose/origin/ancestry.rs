//! The forward ops behind one op, such as a loss, joined by the values that flow between them.

use crate::Node;
use gradtape_ops::Special;
use gradtape_recorder::format::{Access, Arg, EventId, Phase, Role, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

const MOST_OPS: usize = 50_000;

pub struct Vertex<'r> {
    pub node: Node<'r>,
    pub sources: Vec<Edge>,
    /// It is computed from a parameter.
    pub is_of_the_model: bool,
}

#[derive(Clone, Copy)]
pub struct Edge {
    /// The place of an earlier vertex.
    pub from: usize,
    /// `None` if the value left the framework, and one like it came back.
    pub input: Option<usize>,
}

/// Sources come before their readers, and the op that it was made for is the last.
pub struct Ancestry<'r>(pub Vec<Vertex<'r>>);

impl Vertex<'_> {
    /// Whether autograd follows its result. Compiled code does not show that.
    pub fn is_tracked(&self) -> bool {
        self.node.node || (self.node.site_facts().again && self.is_of_the_model)
    }

    pub fn source_of(&self, input: usize) -> Option<usize> {
        self.sources.iter().find(|edge| edge.input == Some(input)).map(|edge| edge.from)
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        let read = self.node.inputs.iter().filter(|input| input.access.reads()).map(|input| &input.tensor);
        read.filter(|tensor| self.node.label(tensor).is_some_and(|label| label.role == Role::Parameter))
    }
}

/// The op that computed a tensor. Compiled code gives way to the ops that it was run again as.
pub fn maker<'r>(rank: &'r Rank, tensor: &Tensor) -> Option<Node<'r>> {
    let writer = Node::get(rank, tensor.writer?)?;
    let inside = || {
        let output = writer.outputs.iter().position(|output| output.tensor.storage == tensor.storage)?;
        Node::get(rank, writer.result_again(output)?.writer?)
    };
    writer.run_again().and_then(|_| inside()).or(Some(writer))
}

/// What a pass has computed, by which values that come back from outside are known.
#[derive(Default)]
pub struct Exits {
    numbers: FxHashMap<u32, EventId>,
    digests: FxHashMap<u64, EventId>,
}

impl Exits {
    pub fn add(&mut self, node: &Node) {
        // A round number may be anyone's.
        if let Some(Arg::Float(value)) = node.result.filter(|_| node.traits().is(Special::Item))
            && (value * 1e4 - (value * 1e4).round()).abs() > 0.01
        {
            self.numbers.entry((value as f32).to_bits()).or_insert(node.id);
        }
        for stats in node.outputs.iter().filter(|_| node.node).filter_map(|it| it.stats).filter(|it| it.min < it.max) {
            self.digests.insert(stats.digest, node.id);
        }
    }

    fn behind(&self, node: &Node) -> Vec<EventId> {
        let arrived = node.outputs.iter().filter_map(|output| output.stats).filter(|_| node.inputs.is_empty());
        let arguments =
            node.args.iter().filter_map(|arg| if let Arg::Float(value) = arg { Some(*value) } else { None });
        let numbers = arguments.chain(arrived.clone().flat_map(|stats| [stats.min, stats.max]));
        let by_number = numbers.filter_map(|value| self.numbers.get(&(value as f32).to_bits()));
        by_number.chain(arrived.filter_map(|stats| self.digests.get(&stats.digest))).copied().collect()
    }
}

impl<'r> Ancestry<'r> {
    /// It ends at the model's state, and at ops outside `events`.
    pub fn of(last: Node<'r>, events: Range<EventId>, exits: &Exits) -> Ancestry<'r> {
        let rank = last.rank;
        let order = |node: &Node| rank.regions.order_of(node.id);
        let (mut waiting, mut found) = (BTreeMap::from([(order(&last), last)]), Vec::new());
        while let Some((own, node)) = waiting.pop_last().filter(|_| found.len() < MOST_OPS) {
            let read = node.inputs.iter().enumerate().filter(|(_, input)| {
                let is_kept_in_part = input.access == Access::Overwrite && node.node;
                (input.access.reads() || is_kept_in_part) && input.tensor.label.is_none()
            });
            let read = read.filter_map(|(at, input)| Some((Some(at), maker(rank, &input.tensor)?)));
            let returned = exits.behind(&node).into_iter().filter_map(|op| Some((None, Node::get(rank, op)?)));
            let mut sources = Vec::new();
            for (input, source) in read.chain(returned) {
                if events.contains(&source.id) && order(&source) < own && source.phase() == Phase::Forward {
                    sources.push((input, source.id));
                    waiting.insert(order(&source), source);
                }
            }
            found.push((node, sources));
        }
        let (mut places, mut all) = (FxHashMap::default(), Vec::<Vertex>::new());
        for (node, sources) in found.into_iter().rev() {
            let edge = |(input, source)| Some(Edge { from: *places.get(&source)?, input });
            let sources = Vec::from_iter(sources.into_iter().filter_map(edge));
            places.insert(node.id, all.len());
            let mut vertex =
                Vertex { is_of_the_model: sources.iter().any(|it| all[it.from].is_of_the_model), node, sources };
            let reads_a_parameter = vertex.parameters().next().is_some();
            vertex.is_of_the_model |= reads_a_parameter;
            all.push(vertex);
        }
        Ancestry(all)
    }

    /// Of an op, within its pass.
    pub fn in_pass(node: &Node<'r>) -> Ancestry<'r> {
        let first = node.rank.steps.pass_of(node.id).map_or(EventId(0), |numbered| numbered.pass.first_event);
        Ancestry::of(node.clone(), first..node.rank.end_event(), &Exits::default())
    }

    pub fn readers_of(&self, place: usize) -> impl Iterator<Item = &Vertex<'r>> {
        self.0[place..].iter().filter(move |vertex| vertex.sources.iter().any(|edge| edge.from == place))
    }

    /// The op that computed an input, before any copies and casts.
    pub fn computer_of(&self, vertex: &Vertex, input: usize) -> Option<usize> {
        let earlier = |&place: &usize| self.0[place].source_of(0).filter(|_| self.0[place].node.traits().copies);
        std::iter::successors(vertex.source_of(input), earlier).last()
    }
}
