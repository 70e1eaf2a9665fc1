//! A stand-in for a front end, with which each stage is tested alone.

use super::measure::{Moment, Storages};
use super::sites::SiteFacts;
use super::{Call, Handle, Host, Operand, Produced};
use crate::format::{Access, EventId, NameId, OpDef, Phase, Role, Site};
use crate::semantics::Flow;
use gradtape_kernels::{DType, Layout, Serial, Stats, View};
use std::ops::Range;

/// Tests tell a stage of this many storages at the start.
pub(crate) const MOST_STORAGES: u32 = 256;

#[derive(Default)]
pub struct Memory(Vec<Vec<u8>>);

impl Memory {
    pub fn add(&mut self, values: &[f32]) -> Operand {
        let layout = Layout::contiguous(DType::F32, &[values.len() as u64]);
        let tensor = Operand::plain(Handle(self.0.len() as u32), layout);
        self.0.push(Vec::new());
        self.write(&tensor, values);
        tensor
    }

    pub fn write(&mut self, tensor: &Operand, values: &[f32]) {
        self.0[tensor.storage.index()] = bytes_of(values);
    }
}

pub(crate) fn bytes_of(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Host for Memory {
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        Some(&self.0[storage.index()])
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        Some(View::new(self.bytes(storage)?, layout).ok()?.stats(&Serial))
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        into.extend(&self.0[storage.index()][range.start as usize..range.end as usize]);
        true
    }
}

/// A call of the op in this row of the table. Each row and phase has a site of its own.
pub fn call(row: &str, phase: Phase, inputs: &[(&Operand, Access)]) -> Box<Call> {
    let (number, (_, traits)) = gradtape_ops::rows().enumerate().find(|(_, (name, _))| *name == row).unwrap();
    let (id, flow) = (NameId(number as u32 * 4 + phase as u32), Flow::of(&OpDef::default(), traits));
    let mut call = Box::<Call>::default();
    call.reset(SiteFacts { id, site: Site { phase, ..Site::default() }, flow, ..SiteFacts::default() });
    inputs.iter().for_each(|&(tensor, access)| call.add_input(tensor.clone(), access, None));
    call
}

/// Runs ops as far as the first stage, so that a later one can be given them measured.
#[derive(Default)]
pub struct Program {
    pub memory: Memory,
    pub storages: Storages,
    events: u64,
}

impl Program {
    pub fn now(&self) -> EventId {
        EventId(self.events)
    }

    fn next_event(&mut self) -> EventId {
        self.events += 1;
        EventId(self.events - 1)
    }

    fn allocate(&mut self, values: &[f32]) -> Operand {
        let (tensor, id) = (self.memory.add(values), self.next_event());
        self.storages.add(tensor.storage, id, 4 * values.len() as u64, None);
        tensor
    }

    /// One that was there before the stage began.
    pub fn tensor(&mut self, values: &[f32], role: Option<Role>) -> Operand {
        let tensor = self.run(call("ones", Phase::Forward, &[]), values, |_, _, _, _| {});
        role.into_iter().for_each(|role| self.storages.label(&tensor, role, NameId(0)));
        tensor
    }

    /// The result goes to an input that the op writes, or else to a new tensor.
    pub fn run(
        &mut self,
        mut call: Box<Call>,
        result: &[f32],
        stage: impl FnOnce(&mut Call, EventId, &Storages, &mut Moment),
    ) -> Operand {
        self.storages.op_begins(&mut call, &mut Moment::now(&mut self.memory));
        let target = call.writes().next().map(|(input, storage)| Operand::plain(storage, input.tensor.layout.clone()));
        let produced = if target.is_some() { Produced::Written } else { Produced::Result };
        let (output, id) = (target.unwrap_or_else(|| self.allocate(result)), self.next_event());
        self.memory.write(&output, result);
        let mut running = call.start();
        running.add_output(output.clone(), produced, None);
        call.end(running);
        let memory = &mut Moment::now(&mut self.memory);
        if self.storages.measure_outputs(&mut call, memory) {
            self.storages.measure_inputs(&mut call, memory);
        }
        stage(&mut call, id, &self.storages, memory);
        self.storages.op_ends(&call, id, memory);
        output
    }

    pub fn stats(&mut self, tensor: &Operand) -> Stats {
        self.memory.measure(tensor.storage, &tensor.layout).unwrap()
    }
}
