//! One op while it is being recorded.

use super::backlog::Glimpse;
use super::{Handle, Ledger};
use crate::format::{Access, Effect, EventId, Input, NameId, Op, Output, Tensor};
use gradtape_kernels::Layout;

/// A tensor as the front end sees it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub storage: Handle,
    pub layout: Layout,
    pub conjugated: bool,
    pub negated: bool,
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

/// Reused from op to op, so that recording one allocates nothing.
#[derive(Default)]
pub struct Call {
    pub op: Op,
    /// The op that this one differentiates.
    pub forward: Option<OpNumber>,
    /// It adds to an autograd graph, outside backward and outside any optimizer.
    pub grows_graph: bool,
    /// The state of the generator that the op is about to draw from.
    pub generator: Vec<u8>,
    /// The engine lacks this op, so a replay on it can go on only from the op's results.
    pub is_beyond_engine: bool,
    pub(super) inputs: Vec<Handle>,
    pub(super) outputs: Vec<(Handle, Produced)>,
    /// What the updated inputs held, joined, if the op looked likely to ruin them.
    pub(super) guard: Option<Vec<u8>>,
    pub(super) window: u64,
    /// Its first input stays out of the keyframe, and its result goes in.
    pub(super) picks_from_data_set: bool,
    /// It only brings in the result of a collective.
    pub(super) is_delivery: bool,
    /// How its inputs looked, if the ledger has not seen them yet.
    pub(super) glimpse: Option<Glimpse>,
}

impl Call {
    pub fn begin(&mut self, site: NameId) {
        let op = &mut self.op;
        op.args.clear();
        op.inputs.clear();
        op.outputs.clear();
        (op.site, op.thread, op.grad, op.forward, op.result, op.error) = (site, 0, false, None, None, None);
        (op.collective, self.is_delivery) = (None, false);
        self.generator.clear();
        self.is_beyond_engine = false;
        self.inputs.clear();
        self.outputs.clear();
        (self.forward, self.grows_graph, self.guard, self.glimpse) = (None, false, None, None);
    }

    /// The caller pushes the matching `Arg::Tensor`.
    pub fn add_input(&mut self, operand: Operand, access: Access, lane: Option<u32>) {
        self.inputs.push(operand.storage);
        self.op.inputs.push(Input { tensor: operand.unnamed(), access, lane, stats: None, sample: None });
    }

    pub fn add_output(&mut self, operand: Operand, produced: Produced, lane: Option<u32>) {
        self.outputs.push((operand.storage, if self.is_delivery { Produced::View } else { produced }));
        let (tensor, effect) = (operand.unnamed(), Effect::Alias);
        self.op.outputs.push(Output { tensor, effect, lane, stats: None, deliberate: false, bad: Vec::new() });
    }

    pub fn input_storages(&self) -> &[Handle] {
        &self.inputs
    }

    /// The largest span of bytes among its tensors.
    pub fn largest_bytes(&self) -> u64 {
        let inputs = self.op.inputs.iter().map(|input| &input.tensor);
        let spans = inputs.chain(self.op.outputs.iter().map(|output| &output.tensor)).map(|it| it.layout.span());
        spans.map(|span| span.end - span.start).max().unwrap_or(0)
    }

    /// Those that are not known to be views.
    pub(super) fn output_storages(&self) -> impl Iterator<Item = Handle> {
        self.outputs.iter().filter(|(_, produced)| *produced != Produced::View).map(|(handle, _)| *handle)
    }

    /// Those that will be measured.
    pub fn result_storages(&self) -> impl Iterator<Item = Handle> {
        let results = self.outputs.iter().filter(|(_, it)| matches!(it, Produced::Result | Produced::Written));
        results.map(|(handle, _)| *handle)
    }
}

impl Operand {
    pub(super) fn plain(storage: Handle, layout: Layout) -> Operand {
        Operand { storage, layout, conjugated: false, negated: false }
    }

    fn unnamed(self) -> Tensor {
        let Operand { layout, conjugated, negated, .. } = self;
        Tensor { storage: EventId(0), writer: None, layout, device: None, label: None, conjugated, negated }
    }
}

impl Ledger {
    fn name(&self, tensor: &mut Tensor, handle: Handle) {
        let storage = &self.storages[handle];
        (tensor.storage, tensor.writer) = (storage.id, storage.writer);
        (tensor.device, tensor.label) = (storage.device, storage.label);
    }

    pub(super) fn tensor(&self, operand: Operand) -> Tensor {
        let (handle, mut tensor) = (operand.storage, operand.unnamed());
        self.name(&mut tensor, handle);
        tensor
    }

    pub(super) fn name_inputs(&self, call: &mut Call) {
        for (input, &handle) in call.op.inputs.iter_mut().zip(&call.inputs) {
            self.name(&mut input.tensor, handle);
        }
    }

    pub(super) fn name_outputs(&self, call: &mut Call) {
        for (output, &(handle, produced)) in call.op.outputs.iter_mut().zip(&call.outputs) {
            self.name(&mut output.tensor, handle);
            let is_new = output.tensor.writer.is_none();
            output.effect = match produced {
                Produced::Result | Produced::Written if is_new => Effect::New,
                Produced::Unwritten | Produced::Scratch if is_new => Effect::Unset,
                Produced::Written => Effect::Written,
                _ => Effect::Alias,
            };
        }
    }
}
