//! Turning a program into instructions on registers, which `map.c` interprets.

use crate::driver::Result;
use crate::job::{Job, View};
use gradtape_kernels::{Class, DeviceError, Instruction, Program, Slot};

/// How many values can be live at once.
pub const REGISTERS: usize = 128;

#[derive(Clone, Copy)]
pub enum Step {
    Constant,
    Count,
    Load,
    Store,
    Random,
    Cast,
    Unary,
    Binary,
    MulAdd,
    Select,
}

/// Where a result goes.
#[derive(Clone, Copy)]
pub enum Sink {
    Stream(usize),
    /// To the kernel, in this class.
    Kernel(Class),
}

pub fn constant_bits(value: f64, class: Class) -> u64 {
    match class {
        Class::F32 => (value as f32).to_bits().into(),
        Class::F64 => value.to_bits(),
        Class::I64 | Class::Bool => value as i64 as u64,
    }
}

struct Emitter<'a> {
    job: &'a mut Job,
    /// A bit for each free register.
    free: u128,
}

impl Emitter<'_> {
    /// `details` are the op, or a stream's dtype, and the class of the first operand. Gives the register written.
    fn emit(&mut self, step: Step, class: Class, details: [u8; 2], operands: [u8; 3], immediate: u64) -> Result<u8> {
        if self.free == 0 {
            return Err(DeviceError::Invalid(format!("on a GPU a program has at most {REGISTERS} live values")));
        }
        let (target, [op, from], [a, b, c]) = (self.free.trailing_zeros() as u8, details, operands);
        self.job.code.push([u64::from_le_bytes([step as u8, class as u8, op, from, target, a, b, c]), immediate]);
        if !matches!(step, Step::Store) {
            self.free &= !(1 << target);
        }
        Ok(target)
    }

    fn constant(&mut self, class: Class, bits: u64) -> Result<u8> {
        self.emit(Step::Constant, class, [0; 2], [0; 3], bits)
    }

    fn count(&mut self, counter: View) -> Result<u8> {
        let known =
            self.job.streams.iter().position(|stream| stream.buffer.is_none() && stream.strides == counter.strides);
        let stream = known.unwrap_or_else(|| {
            self.job.streams.push(counter);
            self.job.streams.len() - 1
        });
        self.emit(Step::Count, Class::I64, [0; 2], [0; 3], stream as u64)
    }
}

/// Gives a job the code for some results of a checked program. Its inputs are the job's streams from `first_input`.
pub fn compile(job: &mut Job, program: &Program, first_input: usize, results: &[(Slot, Sink)]) -> Result {
    let code = program.code();
    let mut last_use = vec![None; code.len()];
    results.iter().for_each(|&(slot, _)| last_use[usize::from(slot)] = Some(code.len()));
    for (slot, (instruction, _)) in code.iter().enumerate().rev() {
        if last_use[slot].is_some() {
            instruction.operands().for_each(|operand| _ = last_use[usize::from(operand)].get_or_insert(slot));
        }
    }
    let (mut out, mut registers) = (Emitter { job, free: u128::MAX }, vec![0u8; code.len()]);
    for (slot, &(instruction, class)) in code.iter().enumerate().filter(|&(slot, _)| last_use[slot].is_some()) {
        let (mut operands, mut from) = ([0; 3], class);
        for (at, operand) in instruction.operands().map(usize::from).enumerate() {
            (operands[at], from) = (registers[operand], code[operand].1);
            out.free |= u128::from(last_use[operand] == Some(slot)) << registers[operand];
        }
        let mut compute = |step, op| out.emit(step, class, [op, from as u8], operands, 0);
        registers[slot] = match instruction {
            Instruction::Cast(_) => compute(Step::Cast, 0),
            Instruction::Unary(op, _) => compute(Step::Unary, op as u8),
            Instruction::Binary(op, ..) => compute(Step::Binary, op as u8),
            Instruction::MulAdd(..) => compute(Step::MulAdd, 0),
            Instruction::Select(..) => compute(Step::Select, 0),
            Instruction::Float(value) => out.constant(class, constant_bits(value, class)),
            Instruction::Int(value) => {
                out.constant(class, if class == Class::Bool { (value != 0).into() } else { value as u64 })
            }
            Instruction::Coordinate(dim) => out.count(View::coordinate(&out.job.shape, dim.into())),
            Instruction::Input(number) => {
                let stream = first_input + usize::from(number);
                out.emit(Step::Load, class, [out.job.streams[stream].dtype as u8, 0], [0; 3], stream as u64)
            }
            Instruction::Random { seed, draw } => {
                let (free, index) = (out.free, View::row_major(&out.job.shape));
                let operands = [out.constant(Class::I64, seed)?, out.constant(Class::I64, draw)?, out.count(index)?];
                out.free = free;
                out.emit(Step::Random, class, [0; 2], operands, 0)
            }
        }?;
    }
    for &(slot, sink) in results {
        let (operands, from) = ([registers[usize::from(slot)], 0, 0], code[usize::from(slot)].1);
        match sink {
            Sink::Stream(stream) => {
                out.emit(Step::Store, from, [out.job.streams[stream].dtype as u8, from as u8], operands, stream as u64)?
            }
            // It is the last instruction already, since it needs all the others.
            Sink::Kernel(class) if class == from => continue,
            Sink::Kernel(class) => out.emit(Step::Cast, class, [0, from as u8], operands, 0)?,
        };
    }
    Ok(())
}
