use gradtape_kernels::Layout;
use gradtape_ops::{Traits, aten};
use gradtape_recorder::format::*;
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::{self, Flow};
use serde::Serialize;
use serde::ser::SerializeStruct;
use std::ops::{Deref, Range};
use std::sync::{Arc, LazyLock};

/// The parameters by which fused kernels take it.
pub(crate) const DROPOUT_RATES: [&str; 2] = ["dropout_p", "dropout"];

/// Stands in for a definition that damage has taken.
static UNKNOWN_OP: LazyLock<OpDef> = LazyLock::new(|| OpDef { name: "unknown.unknown".into(), ..OpDef::default() });

/// A recorded op, with the rank that gives its ids meaning.
#[derive(Clone)]
pub struct Node<'r> {
    pub rank: &'r Rank,
    pub id: EventId,
    event: Arc<Event>,
}

impl Deref for Node<'_> {
    type Target = Op;

    fn deref(&self) -> &Op {
        match &*self.event {
            Event::Op(op) => op,
            _ => unreachable!("a node is only ever made from an op"),
        }
    }
}

/// When and where something happened, as a user would name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// The op, or the event nearest to what no op did.
    pub event: EventId,
    pub step: u64,
    pub phase: &'static str,
    /// `None` if no op did it.
    pub op: Option<String>,
    pub module: Option<String>,
    pub module_class: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub function: Option<String>,
    pub source: Option<String>,
    /// In a loop of compiled code.
    pub iteration: Option<u64>,
}

impl Serialize for Place {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Place { event, step, phase, op, module, file, line, function, source, .. } = self;
        let id = op.as_ref().map(|_| event.0);
        let mut place = serializer.serialize_struct("Place", 9)?;
        macro_rules! fields {
            ($($field:ident),*) => { $(place.serialize_field(stringify!($field), &$field)?;)* };
        }
        fields!(id, step, phase, op, module, file, line, function, source);
        if let Some(iteration) = self.iteration {
            fields!(iteration);
        }
        place.end()
    }
}

/// Whether a frame lies inside PyTorch itself.
pub(crate) fn is_torch(frame: &Frame) -> bool {
    frame.library && frame.file.split(['/', '\\']).any(|part| part == "torch")
}

/// The row of a site's op.
pub(crate) fn traits_at(rank: &Rank, site: NameId) -> &'static Traits {
    rank.names.site_op(site).map_or(&Traits::CUSTOM, |def| aten::traits(def.meaning()))
}

/// Whether a site may be autograd adding up two gradients of one tensor.
pub(crate) fn joins_gradients(rank: &Rank, site: NameId) -> bool {
    let backward = rank.names.site(site).filter(|facts| facts.phase == Phase::Backward);
    backward.is_some_and(|facts| semantics::joins_gradients(&rank.names, facts, traits_at(rank, site)))
}

/// What a view's elements would take if they were dense.
pub(crate) fn dense_bytes(layout: &Layout) -> u64 {
    layout.numel().saturating_mul(layout.dtype.size_bytes() as u64)
}

/// The input that an output is, if the op wrote it in place.
pub(crate) fn written_input(op: &Op, output: &Output) -> Option<usize> {
    let is_it = |tensor: &Tensor| tensor.storage == output.tensor.storage && tensor.layout == output.tensor.layout;
    op.inputs.iter().position(|input| output.effect != Effect::New && input.access.writes() && is_it(&input.tensor))
}

/// Whether one view of a storage is known to have every element of another.
pub(crate) fn covers(outer: &Layout, inner: &Layout) -> bool {
    let (outside, inside) = (outer.span(), inner.span());
    outer == inner || (outer.is_dense() && outside.start <= inside.start && inside.end <= outside.end)
}

impl Place {
    pub(crate) fn at(rank: &Rank, event: EventId, frame: Option<&Frame>) -> Place {
        Place {
            event,
            step: rank.steps.step_of(event),
            phase: Phase::Forward.name(),
            file: frame.map(|frame| frame.file.clone()),
            line: frame.map(|frame| frame.line),
            function: frame.map(|frame| frame.function.clone()).filter(|name| !name.is_empty()),
            source: frame.map(|frame| frame.source.clone()),
            ..Place::default()
        }
    }

    pub(crate) fn of_site(rank: &Rank, event: EventId, site: NameId) -> Place {
        let names = &rank.names;
        Place {
            phase: names.site(site).map(|site| site.phase).unwrap_or_default().name(),
            op: names.site_op(site).filter(|def| !def.is_observation()).map(|def| def.name.clone()),
            module: names.site_module(site).map(|module| module.path.clone()),
            module_class: names.site_module(site).map(|module| module.class.clone()),
            ..Place::at(rank, event, names.user_frame(site))
        }
    }

    /// That of an op, or with no line if the event is none.
    pub(crate) fn of_event(rank: &Rank, event: EventId) -> Place {
        Node::get(rank, event).map_or_else(|| Place::at(rank, event, None), |node| node.place())
    }

    /// At the user's innermost frame, or else at the innermost of all.
    pub(crate) fn in_stack(rank: &Rank, event: EventId, stack: Option<NameId>) -> Place {
        let frames = || stack.into_iter().flat_map(|stack| rank.names.frames(stack));
        Place::at(rank, event, frames().find(|frame| !frame.library).or_else(|| frames().next()))
    }

    /// That of the op to blame, or else the line that raised.
    pub(crate) fn of_error(rank: &Rank, raised: &Raised, op: Option<&Node>) -> Place {
        op.map_or_else(|| Place::in_stack(rank, raised.before, raised.stack), Node::place)
    }

    /// `aten.cat.default at train.py:12`.
    pub(crate) fn op_at(&self) -> String {
        format!("{} at {}", self.op.as_deref().unwrap_or("code that gradtape cannot see"), self.short_line())
    }

    /// `train.py:41`, whichever system wrote the path. A `mod.rs` keeps its folder, which is its real name.
    pub fn short_line(&self) -> String {
        let (Some(file), Some(line)) = (&self.file, self.line) else { return "an unknown line".to_owned() };
        let mut parts = file.rsplit(['/', '\\']);
        match (parts.next().unwrap_or(file), parts.next()) {
            ("mod.rs", Some(folder)) => format!("{folder}/mod.rs:{line}"),
            (name, _) => format!("{name}:{line}"),
        }
    }
}

impl<'r> Node<'r> {
    pub fn new(rank: &'r Rank, id: EventId, event: Arc<Event>) -> Option<Node<'r>> {
        matches!(*event, Event::Op(_)).then_some(Node { rank, id, event })
    }

    pub fn get(rank: &'r Rank, id: EventId) -> Option<Node<'r>> {
        Node::new(rank, id, rank.event(id)?)
    }

    pub fn all_in(rank: &'r Rank, events: Range<EventId>) -> impl DoubleEndedIterator<Item = Node<'r>> {
        rank.ops(events).filter_map(move |(id, event)| Node::new(rank, id, event))
    }

    /// The ops among the `reach` events before `end`.
    pub(crate) fn before(rank: &'r Rank, end: EventId, reach: u64) -> impl DoubleEndedIterator<Item = Node<'r>> {
        Node::all_in(rank, EventId(end.0.saturating_sub(reach))..end)
    }

    pub(crate) fn step(&self) -> u64 {
        self.rank.steps.step_of(self.id)
    }

    pub(crate) fn phase(&self) -> Phase {
        self.site_facts().phase
    }

    /// Whether it is part of a derivative that the framework has built in, and of no custom function.
    pub(crate) fn is_built_in_backward(&self) -> bool {
        self.phase() == Phase::Backward && self.rank.names.frames(self.site_facts().stack).next().is_none()
    }

    /// Whether its line is the user's to change. A built-in derivative has its forward op's.
    pub(crate) fn is_written_by_user(&self) -> bool {
        self.rank
            .names
            .site_frames(self.site)
            .next()
            .is_none_or(|frame| !frame.library || frame.file.ends_with("_tensor.py"))
    }

    /// The autograd node that ran it, as in `SqrtBackward0`.
    pub(crate) fn autograd_node(&self) -> Option<&'r str> {
        self.rank.names.text(self.site_facts().node?)
    }

    /// Whether it used its generator. Attention and RNNs count as random ops even with no dropout.
    pub(crate) fn draws(&self) -> bool {
        let is_on = |argument: Argument| argument != Argument::Bool(false) && argument.as_number() != Some(0.0);
        self.def().random && self.traits().draws(|it| self.argument(it).is_some_and(is_on)) && !self.has_one_layer()
    }

    /// An RNN drops only between its layers.
    fn has_one_layer(&self) -> bool {
        self.number("num_layers") == Some(1.0)
    }

    /// Whether it is a fused kernel, or the derivative of one, whose dropout mask never leaves it.
    pub(crate) fn has_hidden_dropout(&self) -> bool {
        let drops = || DROPOUT_RATES.iter().any(|name| self.number(name).is_some_and(|rate| rate > 0.0));
        let trains = || self.argument("train") != Some(Argument::Bool(false));
        self.traits().product.is_some() && drops() && trains() && !self.has_one_layer()
    }

    /// The ops that may have drawn that mask, likeliest first. A derivative takes the kernel's own results last.
    pub(crate) fn mask_makers(&self) -> impl Iterator<Item = EventId> {
        let (is_kernel, has_mask) = (self.traits().hides_mask, self.has_hidden_dropout());
        let writers = self.inputs.iter().rev().filter_map(|input| input.tensor.writer).filter(move |_| !is_kernel);
        [self.id].into_iter().chain(writers).filter(move |_| has_mask)
    }

    pub(crate) fn number(&self, parameter: &str) -> Option<f64> {
        self.argument(parameter)?.as_number()
    }

    /// Its inputs' tensors, and then its outputs'.
    pub(crate) fn tensors(&self) -> impl DoubleEndedIterator<Item = &Tensor> {
        self.inputs.iter().map(|input| &input.tensor).chain(self.outputs.iter().map(|output| &output.tensor))
    }

    /// The outputs that are no views.
    pub(crate) fn writes(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().filter(|output| output.effect != Effect::Alias)
    }

    /// The inputs that an output depends on, or all of them if there is no such output, as for an op that raised.
    pub(crate) fn inputs_behind(&self, output: usize) -> Vec<usize> {
        match self.outputs.get(output) {
            Some(output) => semantics::inputs_of(self, output).map(|(index, _)| index).collect(),
            None => (0..self.inputs.len()).collect(),
        }
    }

    pub(crate) fn site_facts(&self) -> Site {
        self.rank.names.site(self.site).copied().unwrap_or_default()
    }

    pub fn def(&self) -> &'r OpDef {
        self.rank.names.site_op(self.site).unwrap_or(&UNKNOWN_OP)
    }

    /// As in `add` for `aten.add_.Tensor`.
    pub fn base_name(&self) -> &'r str {
        aten::base_name(&self.def().name)
    }

    pub fn traits(&self) -> &'static Traits {
        traits_at(self.rank, self.site)
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow::of(self.def(), self.traits())
    }

    pub fn place(&self) -> Place {
        Place { iteration: self.iteration, ..Place::of_site(self.rank, self.id, self.site) }
    }

    /// Whether it ran on the thread that pins a loader's batches, which goes on whatever the program does.
    pub(crate) fn is_beside_the_program(&self) -> bool {
        self.thread != 0 && self.rank.names.site_frames(self.site).any(|frame| frame.function == "_pin_memory_loop")
    }

    pub(crate) fn named_arguments(&self) -> Vec<(&str, Argument<'_>)> {
        self.arguments(self.def(), &self.rank.names)
    }

    pub(crate) fn argument(&self, name: &str) -> Option<Argument<'_>> {
        self.named_arguments().into_iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn label(&self, tensor: &Tensor) -> Option<&'r Label> {
        self.rank.names.label(tensor.label?)
    }

    /// Whether it hands values to the program, by `.item()` or by a route that is no op.
    pub(crate) fn reads_out(&self) -> bool {
        self.result.is_some() || self.def().name == OpDef::EXIT
    }

    /// The ops that wrote to a tensor's storage before this one, latest first, each with the output that did.
    pub(crate) fn writers_of(&self, tensor: &Tensor) -> Writers<'r> {
        Writers::new(self.rank, tensor, self.id)
    }

    /// Those of them that make up an input, and whether they are known to cover it.
    pub(crate) fn writes_behind(&self, input: usize) -> (Vec<(Node<'r>, usize)>, bool) {
        const MOST_PARTIAL_WRITES: usize = 1024;
        let tensor = &self.inputs[input].tensor;
        let (read, mut writes) = (tensor.layout.span(), Vec::new());
        for (writer, output) in self.writers_of(tensor).take(MOST_PARTIAL_WRITES) {
            let layout = &writer.outputs[output].tensor.layout;
            let (written, is_covered) = (layout.span(), covers(layout, &tensor.layout));
            if written.start < read.end && read.start < written.end {
                writes.push((writer, output));
            }
            if is_covered {
                return (writes, true);
            }
        }
        (writes, false)
    }
}

/// A storage's history, backwards.
pub(crate) struct Writers<'r> {
    rank: &'r Rank,
    storage: EventId,
    /// Ids must fall, or a forged trace could make a loop.
    below: EventId,
    /// Still set when the iterator ends, if that op is not in the trace.
    pub next_writer: Option<EventId>,
    pending: Vec<(Node<'r>, usize)>,
}

impl<'r> Writers<'r> {
    pub fn new(rank: &'r Rank, tensor: &Tensor, below: EventId) -> Writers<'r> {
        Writers { rank, storage: tensor.storage, below, next_writer: tensor.writer, pending: Vec::new() }
    }
}

impl<'r> Iterator for Writers<'r> {
    type Item = (Node<'r>, usize);

    fn next(&mut self) -> Option<Self::Item> {
        if self.pending.is_empty() {
            let node = Node::get(self.rank, self.next_writer.filter(|&writer| writer < self.below)?)?;
            let wrote = |(_, output): &(usize, &Output)| {
                output.tensor.storage == self.storage && output.effect != Effect::Alias
            };
            self.pending =
                node.outputs.iter().enumerate().filter(wrote).map(|(index, _)| (node.clone(), index)).collect();
            self.below = node.id;
            self.next_writer = node.outputs[self.pending.first()?.1].tensor.writer;
        }
        self.pending.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_line_names_its_file() {
        let short = |file: &str| Place { file: Some(file.to_owned()), line: Some(7), ..Place::default() }.short_line();
        assert_eq!(["a/b.py", "src\\gpt\\mod.rs", "mod.rs"].map(short), ["b.py:7", "gpt/mod.rs:7", "mod.rs:7"]);
    }
}
