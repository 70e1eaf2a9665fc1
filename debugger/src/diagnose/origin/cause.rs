//! What a walk finds: the origin of a non-finite value, and its path from there.

use crate::{Node, Place};
use gradtape_recorder::format::{EventId, Phase};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::Kind;

/// One kind of non-finite value in one output of one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub op: EventId,
    pub output: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// From finite inputs.
    Computed,
    /// From an infinity that was meant, which began at this op.
    FromMask(EventId),
    Constant,
    Arrived,
    Opaque,
    /// It came out of a collective.
    Received,
    Unwritten,
    /// The trail leads to ops that the trace no longer has, or is too long to follow.
    Lost,
}

#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub value: Value,
    pub source: Source,
    /// The first op that computed with it. For a computed value, the one that made it.
    pub witness: Option<Value>,
    pub harmless: bool,
    pub deliberate: bool,
    /// Another origin whose values were stored beside this one's, before an op picked from among them.
    pub rival: Option<EventId>,
    /// Another, while no op has picked yet.
    pub(super) neighbour: Option<EventId>,
    /// The same place gave such values in an earlier pass, and that did no harm.
    pub(super) habitual: bool,
}

impl Origin {
    pub(super) fn new(value: Value, source: Source) -> Origin {
        let witness = matches!(source, Source::Computed | Source::FromMask(_)).then_some(value);
        Origin {
            value,
            source,
            witness,
            harmless: false,
            deliberate: false,
            rival: None,
            neighbour: None,
            habitual: false,
        }
    }

    /// Lower is likelier.
    pub(super) fn doubt(&self) -> impl Ord + use<> {
        (self.unlikeliness(), self.value)
    }

    /// The part of that which can be compared between ranks.
    pub fn unlikeliness(&self) -> impl Ord + use<> {
        let is_computed = matches!(self.source, Source::Computed | Source::FromMask(_));
        let is_received = self.source == Source::Received;
        (self.deliberate, self.harmless, self.source == Source::Lost, self.habitual, is_received, !is_computed)
    }
}

/// An origin, and the values from it to where the walk began. Each says whether the link to it is a guess.
#[derive(Clone, Debug)]
pub struct Cause {
    pub origin: Origin,
    pub path: Vec<(Value, bool)>,
}

/// A checkpointed op fails first in the forward pass, though backward reads the copy that it made again.
fn original<'r>(node: Node<'r>) -> Node<'r> {
    let digests = |node: &Node| Vec::from_iter(node.outputs.iter().map(|output| Some(output.stats?.digest)));
    let is_twin = |other: &Node| {
        other.phase() == Phase::Forward
            && other.site_facts().op == node.site_facts().op
            && digests(other) == digests(&node)
    };
    let step = node.rank.steps.events_in(node.step()).filter(|_| node.site_facts().recomputed);
    step.and_then(|step| Node::all_in(node.rank, step.start..node.id).rfind(is_twin)).unwrap_or(node)
}

/// A collective's result goes by the name of the collective.
pub fn place_on_path(node: &Node) -> Place {
    let collective = node.collective_on(node.rank).map(|collective| collective.def().name.clone());
    let place = node.place();
    Place { op: collective.or(place.op), ..place }
}

impl Cause {
    /// The value that did the harm.
    pub fn last(&self) -> Value {
        self.path.last().map_or(self.origin.value, |(value, _)| *value)
    }

    /// Those ops of the path that the trace has.
    pub fn nodes<'r>(&self, rank: &'r Rank) -> impl Iterator<Item = Node<'r>> {
        self.path.iter().filter_map(|(value, _)| Node::get(rank, value.op))
    }

    pub fn passes_backward(&self, rank: &Rank) -> bool {
        self.nodes(rank).any(|node| node.phase() == Phase::Backward)
    }

    /// The op at which it began, if the trace has that.
    pub fn node<'r>(&self, rank: &'r Rank) -> Option<Node<'r>> {
        Node::get(rank, self.origin.value.op).filter(|_| self.origin.source != Source::Lost).map(original)
    }

    /// Data and unwritten memory may wait long before they matter, so they have the step at which they were first used.
    pub fn place(&self, rank: &Rank) -> Place {
        let used = self.origin.witness.unwrap_or(self.origin.value).op;
        let own = self.node(rank).map(|node| place_on_path(&node));
        let place = own.or_else(|| Some(self.nodes(rank).next()?.place())).unwrap_or(Place::at(rank, used, None));
        let op = place.op.clone().filter(|_| !matches!(self.origin.source, Source::Unwritten | Source::Lost));
        let Place { file, line, function, source, .. } = self.first_line_of_data(rank).unwrap_or_else(|| place.clone());
        Place { step: rank.steps.step_of(used), op, file, line, function, source, ..place }
    }

    /// Data may come in on a thread that runs none of the program's lines, as pinned batches do.
    fn first_line_of_data(&self, rank: &Rank) -> Option<Place> {
        let is_own = |node: &Node| rank.names.user_frame(node.site).is_some_and(|frame| !frame.library);
        (self.origin.source == Source::Arrived).then(|| Some(self.nodes(rank).find(is_own)?.place()))?
    }
}
