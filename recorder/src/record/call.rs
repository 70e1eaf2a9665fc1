//! One op while it is being recorded.

use super::{Handle, Recording};
use crate::format::{Access, Effect, Input, NameId, Op, Output, Tensor};
use gradtape_kernels::Layout;

/// A tensor as the front end sees it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub storage: Handle,
    pub layout: Layout,
    pub conjugated: bool,
    pub negated: bool,
}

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
    /// The state of the generator that the op is about to draw from.
    pub generator: Vec<u8>,
    pub(super) inputs: Vec<Handle>,
    pub(super) outputs: Vec<(Handle, Produced)>,
    /// What the updated inputs held, joined, if the op looked likely to ruin them.
    pub(super) guard: Option<Vec<u8>>,
    pub(super) window: u64,
    /// Its first input stays out of the keyframe, and its result goes in.
    pub(super) picks_from_data_set: bool,
}

impl Call {
    pub fn begin(&mut self, site: NameId) {
        let op = &mut self.op;
        op.args.clear();
        op.inputs.clear();
        op.outputs.clear();
        (op.site, op.thread, op.grad, op.forward, op.result, op.error) = (site, 0, false, None, None, None);
        self.generator.clear();
        self.inputs.clear();
        self.outputs.clear();
        self.guard = None;
    }
}

impl Recording {
    pub(super) fn tensor(&self, operand: Operand) -> Tensor {
        let Operand { storage, layout, conjugated, negated } = operand;
        let storage = &self.storages[storage];
        let (writer, device, label) = (storage.writer, storage.device, storage.label);
        Tensor { storage: storage.id, writer, layout, device, label, conjugated, negated }
    }

    /// The caller pushes the matching `Arg::Tensor`.
    pub fn add_input(&self, call: &mut Call, operand: Operand, access: Access, lane: Option<u32>) {
        call.inputs.push(operand.storage);
        call.op.inputs.push(Input { tensor: self.tensor(operand), access, lane, stats: None, sample: None });
    }

    pub fn add_output(&self, call: &mut Call, operand: Operand, produced: Produced, lane: Option<u32>) {
        let is_new = self.storages[operand.storage].writer.is_none();
        let effect = match produced {
            Produced::Result | Produced::Written if is_new => Effect::New,
            Produced::Unwritten | Produced::Scratch if is_new => Effect::Unset,
            Produced::Written => Effect::Written,
            _ => Effect::Alias,
        };
        call.outputs.push((operand.storage, produced));
        let tensor = self.tensor(operand);
        call.op.outputs.push(Output { tensor, effect, lane, stats: None, deliberate: false, bad: Vec::new() });
    }
}
