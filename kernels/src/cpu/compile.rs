//! Turns a program into steps over tiles, computing each value no more often than it changes.

use smallvec::{SmallVec, smallvec};

use super::analysis::Analysis;
use super::arithmetic::Arithmetic;
use super::axes::{Axes, Axis};
use super::chain::Id;
use super::copy::copier;
use super::finish::{UNASSIGNED, finish};
use super::loops::{self, Loop, Scalars};
use super::machine::{Action, Extent, Home, Plan, Step, Value};
use super::tensor::Tensor;
use super::{convert, random};
use crate::contract::invalid;
use crate::{Class, DType, DeviceError, Instruction, Program, Simd, Slot};

/// The elements of a tile: few enough that a program's registers stay in the first cache.
pub const TILE_ELEMENTS: usize = 1024;

/// How a kernel cuts its elements into tiles.
pub struct Tiling<'a> {
    pub rows: &'a Axis,
    pub columns: &'a Axis,
    /// All the axes that tiles may move along besides these two.
    pub others: [&'a Axes; 2],
    pub height: usize,
    pub width: usize,
}

pub struct Compiler<'a> {
    level: Simd,
    program: &'a Program,
    streams: &'a [Tensor<'a>],
    inputs: usize,
    plan: Plan,
    /// The value of each instruction that is needed. That of an input is its stream, still in its dtype.
    slots: SmallVec<[Id; 32]>,
    /// For each value: its dense copy, its repetition for each row, its repetition for each element, and its
    /// conversion to its class, as far as they have been made.
    derived: Vec<[Option<u32>; 4]>,
}

impl<'a> Compiler<'a> {
    /// Compiles all that the results need.
    pub fn new(
        level: Simd,
        (program, analysis): (&'a Program, &Analysis),
        (streams, inputs): (&'a [Tensor<'a>], usize),
        tiling: &Tiling,
    ) -> Result<Compiler<'a>, DeviceError> {
        let expected = streams.len() + program.code.len() + 4;
        let plan = Plan {
            values: Vec::with_capacity(expected),
            prologue: Vec::new(),
            body: Vec::with_capacity(expected),
            chains: Vec::new(),
            results: SmallVec::new(),
            pitches: SmallVec::new(),
            fetched: SmallVec::new(),
            registers: 0,
            register_bytes: 0,
            tile: (tiling.height, tiling.width),
        };
        let (slots, derived) = (smallvec![0; program.code.len()], Vec::with_capacity(expected));
        let mut compiler = Compiler { level, program, streams, inputs, plan, slots, derived };
        (0..streams.len()).for_each(|number| compiler.declare(number, tiling));
        for (slot, &(instruction, class)) in program.code.iter().enumerate() {
            if analysis.needed[slot] {
                let unknown = || invalid(format_args!("there is no {instruction:?} for class {class:?}"));
                let id = compiler.translate(instruction, class, analysis).ok_or_else(unknown)?;
                compiler.slots[slot] = id;
                if let Some(step) =
                    compiler.plan.body.last_mut().filter(|step| step.output == id && class == Class::F32)
                {
                    step.arithmetic = step.arithmetic.or(Arithmetic::of(instruction));
                }
            }
        }
        Ok(compiler)
    }

    fn declare(&mut self, number: usize, tiling: &Tiling) {
        let size_bytes = self.streams[number].dtype.size_bytes();
        let (row_pitch, column_pitch) = (tiling.rows.pitches[number], tiling.columns.pitches[number]);
        let moves = |axes: &&Axes| axes.0.iter().any(|axis| axis.pitches[number] != 0);
        let is_output = (self.inputs..self.inputs + self.program.results.len()).contains(&number);
        let (extent, dense) = if column_pitch != 0 || is_output {
            let rows_adjoin = tiling.width == tiling.columns.size && row_pitch == tiling.width * size_bytes;
            (Extent::Tile, (tiling.width == 1 || column_pitch == size_bytes) && (tiling.height == 1 || rows_adjoin))
        } else if row_pitch != 0 || tiling.others.iter().any(moves) {
            (Extent::Row, tiling.height == 1 || row_pitch == size_bytes)
        } else {
            (Extent::Once, true)
        };
        self.plan.pitches.push((row_pitch, column_pitch));
        let invariant = extent == Extent::Once;
        self.plan.values.push(Value { extent, size_bytes, home: Home::Stream(number), invariant, dense });
        self.derived.push([None; 4]);
    }

    fn translate(&mut self, instruction: Instruction, class: Class, analysis: &Analysis) -> Option<Id> {
        let (level, size_bytes) = (self.level, class.dtype().size_bytes());
        let mut constant = |bits| self.emit(Action::Constant(bits), [0; 3], Extent::Once, size_bytes);
        match instruction {
            Instruction::Input(number) => return Some(number.into()),
            Instruction::Float(value) if class == Class::F32 => return Some(constant((value as f32).to_bits().into())),
            Instruction::Float(value) => return Some(constant(value.to_bits())),
            Instruction::Int(value) => return Some(constant(value as u64)),
            Instruction::Coordinate(dim) => {
                return Some(self.inputs + self.program.results.len() + analysis.counter_of(dim));
            }
            Instruction::Random { seed, draw } => {
                let action = Action::Random { generator: random::generator(level, class)?, seed, draw };
                return Some(self.emit(action, [self.streams.len() - 1; 3], Extent::Tile, size_bytes));
            }
            _ => {}
        }
        let ids: SmallVec<[Id; 3]> = instruction.operands().map(|slot| self.in_class(slot)).collect();
        let of = |slot: Slot| self.program.code[usize::from(slot)].1;
        match instruction {
            Instruction::Cast(a) => Some(self.convert(ids[0], convert::cast(level, of(a), class), size_bytes)),
            Instruction::Unary(op, _) => Some(self.convert(ids[0], Some(loops::unary(level, op, class)?), size_bytes)),
            Instruction::Binary(op, a, _) => {
                let class = of(a);
                self.apply(&ids, size_bytes, &|scalars| loops::binary(level, op, class, scalars))
            }
            Instruction::MulAdd(..) => self.apply(&ids, size_bytes, &|scalars| loops::mul_add(level, class, scalars)),
            _ => self.apply(&ids, size_bytes, &|scalars| loops::select(level, class, scalars)),
        }
    }

    /// Adds a step that makes a new value in a register.
    fn emit(&mut self, action: Action, operands: [Id; 3], extent: Extent, size_bytes: usize) -> Id {
        let invariant = match action {
            Action::Constant(_) => true,
            Action::Random { .. } => false,
            _ => operands.iter().all(|&id| self.plan.values[id].invariant),
        };
        let output = self.plan.values.len();
        self.plan.values.push(Value { extent, size_bytes, home: UNASSIGNED, invariant, dense: true });
        self.derived.push([None; 4]);
        if invariant { &mut self.plan.prologue } else { &mut self.plan.body }.push(Step {
            action,
            extent,
            arithmetic: None,
            output,
            operands,
        });
        output
    }

    fn cached(&mut self, id: Id, kind: usize, make: impl FnOnce(&mut Self) -> Id) -> Id {
        let made = self.derived[id][kind].map_or_else(|| make(self), |made| made as Id);
        self.derived[id][kind] = Some(made as u32);
        made
    }

    fn copy(&mut self, id: Id, extent: Extent) -> Id {
        let size_bytes = self.plan.values[id].size_bytes;
        self.emit(Action::Copy(copier(self.level, size_bytes)), [id; 3], extent, size_bytes)
    }

    /// The value as a loop can read it: dense, and repeated to fill an extent.
    fn dense(&mut self, id: Id, extent: Extent) -> Id {
        let value = self.plan.values[id];
        let same_count = value.extent == extent || (extent == Extent::Row && self.plan.tile.0 == 1);
        if value.dense && same_count { id } else { self.cached(id, extent as usize, |this| this.copy(id, extent)) }
    }

    fn convert(&mut self, id: Id, run: Option<Loop>, size_bytes: usize) -> Id {
        let Some(run) = run else { return id };
        let extent = self.plan.values[id].extent;
        let operand = self.dense(id, extent);
        self.emit(Action::Apply(run), [operand; 3], extent, size_bytes)
    }

    /// An instruction's value, converted if it is a stream.
    fn in_class(&mut self, slot: Slot) -> Id {
        let id = self.slots[usize::from(slot)];
        let Some(stream) = self.streams.get(id) else { return id };
        let size_bytes = self.program.code[usize::from(slot)].1.dtype().size_bytes();
        self.cached(id, 3, |this| match stream.is_counter() {
            true => this.emit(Action::Count, [id; 3], this.plan.values[id].extent, size_bytes),
            false => this.convert(id, convert::widen(this.level, stream.dtype), size_bytes),
        })
    }

    fn apply(&mut self, ids: &[Id], size_bytes: usize, find: &dyn Fn(Scalars) -> Option<Loop>) -> Option<Id> {
        let extents = || ids.iter().map(|&id| self.plan.values[id].extent);
        let extent = extents().max()?;
        let is_scalar = |own| own < extent && (own == Extent::Once || self.plan.tile.0 == 1);
        let wished = extents().rev().fold(0, |mask, own| mask << 1 | Scalars::from(is_scalar(own)));
        let (scalars, run) =
            [wished, wished & 4, wished & 2, 0].into_iter().find_map(|mask| Some((mask, find(mask)?)))?;
        let mut operands = [0; 3];
        for (number, &id) in ids.iter().enumerate() {
            operands[number..].fill(if scalars >> number & 1 == 1 { id } else { self.dense(id, extent) });
        }
        Some(self.emit(Action::Apply(run), operands, extent, size_bytes))
    }

    /// A result as the bytes of a dtype.
    fn result(&mut self, number: usize, dtype: DType, class: Class) -> Id {
        let slot = self.program.results[number];
        let id = self.slots[usize::from(slot)];
        if id < self.inputs && self.streams[id].dtype == dtype && dtype != DType::Bool {
            return id;
        }
        let (id, own_class) = (self.in_class(slot), self.program.code[usize::from(slot)].1);
        let id = self.convert(id, convert::cast(self.level, own_class, class), class.dtype().size_bytes());
        self.convert(id, convert::narrow(self.level, dtype), dtype.size_bytes())
    }

    /// The plan that stores each result in its output.
    pub fn storing(mut self) -> Result<Plan, DeviceError> {
        let (inputs, rest) = self.streams.split_at(self.inputs);
        let outputs = &rest[..self.program.results.len()];
        let mut results: SmallVec<[Id; 4]> = SmallVec::new();
        for (number, tensor) in outputs.iter().enumerate() {
            let id = self.result(number, tensor.dtype, tensor.class()?);
            let is_overwritten =
                inputs.get(id).is_some_and(|input| outputs.iter().any(|output| output.overlaps(input)));
            results.push(if is_overwritten { self.copy(id, Extent::Tile) } else { id });
        }
        // An input may be an output too. If it is still to be read when the result is made, the store waits.
        let mut stores: SmallVec<[Step; 4]> = SmallVec::new();
        for ((tensor, id), output) in outputs.iter().zip(results).zip(self.inputs..) {
            let is_shared = |&id: &Id| inputs.get(id).is_some_and(|input| input.overlaps(tensor));
            // Steps come in the order of their values.
            let mut from_here = self.plan.body.iter().rev().take_while(|step| step.output >= id);
            let dense = self.plan.values[output].dense;
            let is_free = dense && !from_here.any(|step| step.operands.iter().any(is_shared));
            let value = &mut self.plan.values[id];
            if is_free && value.home == UNASSIGNED && value.extent == Extent::Tile && !value.invariant {
                value.home = Home::Stream(output);
            } else {
                let action = Action::Copy(copier(self.level, value.size_bytes));
                let is_plain = dense && value.dense && value.extent == Extent::Tile && tensor.dtype == DType::F32;
                let arithmetic = is_plain.then_some(Arithmetic::Copy);
                stores.push(Step { action, extent: Extent::Tile, arithmetic, output, operands: [id; 3] });
            }
        }
        self.plan.body.extend(stores);
        Ok(finish(self.level, self.plan, self.streams))
    }

    /// The plan that leaves each result dense, in the class of its output.
    pub fn keeping(mut self) -> Result<Plan, DeviceError> {
        for number in 0..self.program.results.len() {
            let output = &self.streams[self.inputs + number];
            let id = self.result(number, output.dtype, output.class()?);
            let id = self.dense(id, Extent::Tile);
            self.plan.results.push(id);
        }
        Ok(finish(self.level, self.plan, self.streams))
    }
}
