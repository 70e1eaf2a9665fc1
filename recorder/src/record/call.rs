//! One op while it is being recorded.

use super::measure::Snapshot;
use super::sites::SiteFacts;
use super::{Handle, size};
use crate::format::{Access, Arg, Collective, Effect, Input, NameId, Op, Output, Tensor};
use gradtape_kernels::Layout;
use std::ops::Range;
use std::sync::Arc;

/// A tensor as the front end sees it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub storage: Handle,
    pub layout: Layout,
    pub conjugated: bool,
    pub negated: bool,
}

impl Operand {
    pub fn plain(storage: Handle, layout: Layout) -> Operand {
        Operand { storage, layout, conjugated: false, negated: false }
    }

    pub(super) fn unplaced(self) -> Tensor {
        Tensor { conjugated: self.conjugated, negated: self.negated, ..Tensor::unplaced(self.layout) }
    }
}

/// An op's place among the ops of a recording, which is known before its id in the trace is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpNumber(pub(super) u64);

/// What the front end knows of an output from the op's definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Produced {
    /// A result, unless it turns out to share an existing storage.
    Result,
    /// Memory that nothing has written, as from `empty`.
    Unwritten,
    /// A kernel's private state, which statistics would misjudge.
    Scratch,
    /// An argument that the op wrote.
    Written,
    View,
}

/// What `capture` did for a call before its op ran.
#[derive(Default)]
pub(super) struct Prepared {
    pub window: u64,
    /// What the updated inputs held, joined, if the op looked likely to ruin them.
    pub guard: Option<Vec<u8>>,
    /// Its first input stays out of the keyframe, and its result goes in.
    pub result_stands_in: bool,
}

/// An op that is about to run. Calls are reused, so that recording one allocates nothing.
#[derive(Default)]
pub struct Call {
    pub op: Op,
    /// The op that this one differentiates.
    pub forward: Option<OpNumber>,
    /// It adds to an autograd graph, outside backward and outside any optimizer.
    pub grows_graph: bool,
    /// The state of the generator that the op is about to draw from.
    pub generator: Vec<u8>,
    /// Or the input that holds that state. It is copied in the device's own time.
    pub generator_input: Option<usize>,
    /// The engine lacks this op, so a replay on it can go on only from the op's results.
    pub is_beyond_engine: bool,
    pub(super) facts: SiteFacts,
    /// Tells it from other ops that are running.
    pub(super) ticket: u64,
    pub(super) input_storages: Vec<Handle>,
    pub(super) output_storages: Vec<(Handle, Produced)>,
    pub(super) prepared: Prepared,
}

impl Call {
    pub(super) fn reset(&mut self, facts: SiteFacts) {
        let op = &mut self.op;
        op.args.clear();
        op.inputs.clear();
        op.outputs.clear();
        (op.site, op.thread, op.grad, op.node, op.inference) = (facts.id, 0, false, false, false);
        (op.forward, op.iteration, op.result, op.error, op.collective) = (None, None, None, None, None);
        self.generator.clear();
        self.input_storages.clear();
        self.output_storages.clear();
        (self.forward, self.grows_graph, self.is_beyond_engine) = (None, false, false);
        (self.facts, self.prepared, self.generator_input) = (facts, Prepared::default(), None);
    }

    /// The caller pushes the matching `Arg::Tensor`.
    pub fn add_input(&mut self, operand: Operand, access: Access, list_index: Option<u32>) {
        self.input_storages.push(operand.storage);
        self.op.inputs.push(Input { tensor: operand.unplaced(), access, list_index, stats: None, sample: None });
    }

    pub fn inputs(&self) -> impl Iterator<Item = (&Input, Handle)> + Clone {
        self.op.inputs.iter().zip(self.input_storages.iter().copied())
    }

    /// Where [`Call::generator_input`] lies.
    pub(super) fn generator_bytes(&self) -> Option<(Handle, Range<u64>)> {
        self.inputs().nth(self.generator_input?).map(|(input, storage)| (storage, input.tensor.layout.span()))
    }

    /// The largest span of bytes among its inputs.
    pub fn largest_bytes(&self) -> u64 {
        self.op.inputs.iter().map(|input| size(&input.tensor.layout.span())).max().unwrap_or(0)
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = (&Input, Handle)> + Clone {
        self.inputs().filter(|(input, _)| input.access.reads())
    }

    pub(super) fn writes(&self) -> impl Iterator<Item = (&Input, Handle)> + Clone {
        self.inputs().filter(|(input, _)| input.access.writes())
    }

    /// The outputs that are more than views.
    pub(super) fn results(&self) -> impl Iterator<Item = (&Output, Handle, Produced)> {
        let outputs = self.op.outputs.iter().zip(&self.output_storages).filter(|(it, _)| it.effect != Effect::Alias);
        outputs.map(|(output, &(handle, produced))| (output, handle, produced))
    }

    /// The sizes of its float arguments.
    pub(super) fn scalars(&self) -> impl Iterator<Item = f64> {
        self.op.args.iter().filter_map(|arg| if let Arg::Float(value) = arg { Some(value.abs()) } else { None })
    }

    /// No framework but its own could run it.
    pub(super) fn is_foreign(&self) -> bool {
        !self.facts.opens && (self.facts.flow.custom || self.op.args.iter().any(|arg| matches!(arg, Arg::Opaque(_))))
    }

    /// Attention and RNNs count as random too, but give several tensors, of which none is a draw.
    pub(super) fn gives_a_draw(&self) -> bool {
        !self.generator.is_empty() && self.op.outputs.len() == 1
    }

    /// The room for its outputs goes along, and comes back with [`Call::end`].
    pub(super) fn start(&mut self) -> Running {
        Running {
            result: None,
            error: None,
            ticket: self.ticket,
            site: self.op.site,
            collective: self.op.collective,
            is_delivery: false,
            has_waited: false,
            outputs: std::mem::take(&mut self.op.outputs),
            storages: std::mem::take(&mut self.output_storages),
            copied_bytes: 0,
            inputs: None,
        }
    }

    pub(super) fn end(&mut self, running: Running) {
        (self.op.result, self.op.error) = (running.result, running.error);
        (self.op.outputs, self.output_storages) = (running.outputs, running.storages);
    }
}

/// An op that has begun, and what comes of it.
pub struct Running {
    /// A number that it returned.
    pub result: Option<Arg>,
    /// The message of the error that it raised.
    pub error: Option<String>,
    pub(super) ticket: u64,
    pub(super) site: NameId,
    pub(super) collective: Option<Collective>,
    /// It only brings in the result of a collective.
    pub(super) is_delivery: bool,
    /// It gives the program a number from a device, so a wait after it costs nothing.
    pub(super) has_waited: bool,
    pub(super) outputs: Vec<Output>,
    pub(super) storages: Vec<(Handle, Produced)>,
    /// A replay may need the values of outputs up to this size.
    pub(super) copied_bytes: u64,
    /// How its inputs looked, if that could not be read at once.
    pub(super) inputs: Option<Arc<Snapshot>>,
}

impl Running {
    pub fn site(&self) -> NameId {
        self.site
    }

    pub fn add_output(&mut self, operand: Operand, produced: Produced, list_index: Option<u32>) {
        self.storages.push((operand.storage, if self.is_delivery { Produced::View } else { produced }));
        let (tensor, effect) = (operand.unplaced(), Effect::Alias);
        self.outputs.push(Output { tensor, effect, list_index, stats: None, deliberate: false, bad: Vec::new() });
    }

    /// The largest span of bytes among its outputs.
    pub fn largest_bytes(&self) -> u64 {
        self.outputs.iter().map(|output| size(&output.tensor.layout.span())).max().unwrap_or(0)
    }

    /// Those that will be measured.
    pub fn result_storages(&self) -> impl Iterator<Item = Handle> {
        let results = self.storages.iter().filter(|(_, it)| matches!(it, Produced::Result | Produced::Written));
        results.map(|(handle, _)| *handle)
    }
}
