//! Checks a program against its inputs, and finds what its results need.

use smallvec::{SmallVec, smallvec};

use super::tensor::{Tensor, require};
use crate::{Binary, Class, DType, DeviceError, Dims, Instruction, Layout, Program, Slot};

pub const MAX_OPERANDS: usize = 64;
pub const MAX_INSTRUCTIONS: usize = 8192;

/// The tensors that a kernel walks: its inputs, then its outputs, then its counters.
pub type Streams<'a> = SmallVec<[Tensor<'a>; 8]>;

pub struct Analysis {
    /// Whether a result needs each instruction.
    pub needed: SmallVec<[bool; 64]>,
    /// The dimensions whose coordinates are needed, as bits. Their counters come in that order.
    coordinates: u64,
    /// The strides of the last counter, which gives the generator the row-major index.
    row_major: Option<Dims>,
}

pub fn operands(instruction: Instruction) -> impl Iterator<Item = Slot> {
    let (slots, count) = match instruction {
        Instruction::Cast(a) | Instruction::Unary(_, a) => ([a, 0, 0], 1),
        Instruction::Binary(_, a, b) => ([a, b, 0], 2),
        Instruction::MulAdd(a, b, c) | Instruction::Select(a, b, c) => ([a, b, c], 3),
        _ => ([0; 3], 0),
    };
    slots.into_iter().take(count)
}

impl Analysis {
    /// Whether a class has a function is left to the compiler, which has the table of loops.
    pub fn new(program: &Program, shape: &[u64], inputs: &[Tensor], outputs: usize) -> Result<Analysis, DeviceError> {
        let Program { code, results } = program;
        require!(results.len() == outputs, "the program has {} results for {outputs} outputs", results.len());
        let mut analysis = Analysis { needed: smallvec![false; code.len()], coordinates: 0, row_major: None };
        for &result in results {
            require!(usize::from(result) < code.len(), "result {result} is not in the program");
            analysis.needed[usize::from(result)] = true;
        }
        for (slot, &(instruction, class)) in code.iter().enumerate().rev() {
            if !analysis.needed[slot] {
                continue;
            }
            for operand in operands(instruction).map(usize::from) {
                require!(operand < slot, "instruction {slot} uses a value that is not there yet");
                analysis.needed[operand] = true;
            }
            let of = |operand: Slot| code[usize::from(operand)].1;
            let fits = match instruction {
                Instruction::Input(number) => {
                    inputs.get(usize::from(number)).is_some_and(|input| Class::of(input.dtype) == Some(class))
                }
                Instruction::Float(_) => class.is_float(),
                Instruction::Int(_) => !class.is_float(),
                Instruction::Coordinate(dim) => {
                    analysis.coordinates |= 1 << (dim % 64);
                    usize::from(dim) < shape.len() && class == Class::I64
                }
                Instruction::Random { .. } => {
                    analysis.row_major = Some(Layout::contiguous(DType::I64, shape).strides);
                    class != Class::Bool
                }
                Instruction::Cast(_) => true,
                Instruction::Unary(_, a) => of(a) == class,
                Instruction::Binary(Binary::Eq | Binary::Lt | Binary::Le, a, b) => {
                    of(a) == of(b) && class == Class::Bool
                }
                Instruction::Binary(_, a, b) => [of(a), of(b)] == [class; 2],
                Instruction::MulAdd(a, b, c) => [of(a), of(b), of(c)] == [class; 3],
                Instruction::Select(condition, a, b) => [of(condition), of(a), of(b)] == [Class::Bool, class, class],
            };
            require!(fits, "instruction {slot}, {instruction:?} of class {class:?}, does not fit its operands");
        }
        Ok(analysis)
    }

    pub fn is_random(&self) -> bool {
        self.row_major.is_some()
    }

    pub fn add_counters<'a>(&'a self, shape: &'a [u64], streams: &mut Streams<'a>) {
        static LONE_ONE: [u64; 128] = {
            let mut strides = [0; 128];
            strides[64] = 1;
            strides
        };
        for dim in (0..shape.len()).filter(|dim| self.coordinates >> dim & 1 == 1) {
            streams.push(Tensor::counter(shape, &LONE_ONE[64 - dim..][..shape.len()]));
        }
        if let Some(strides) = &self.row_major {
            streams.push(Tensor::counter(shape, strides));
        }
    }

    /// Which of the counters gives a coordinate.
    pub fn counter_of(&self, dim: u8) -> usize {
        (self.coordinates & ((1 << dim) - 1)).count_ones() as usize
    }
}
