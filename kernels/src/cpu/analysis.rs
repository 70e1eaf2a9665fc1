//! What the results of a program need.

use smallvec::{SmallVec, smallvec};

use super::tensor::Tensor;
use crate::{DType, Dims, Instruction, Layout, Program};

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

impl Analysis {
    /// Of a program that keeps the contract.
    pub fn new(Program { code, results }: &Program, shape: &[u64]) -> Analysis {
        let mut analysis = Analysis { needed: smallvec![false; code.len()], coordinates: 0, row_major: None };
        results.iter().for_each(|&result| analysis.needed[usize::from(result)] = true);
        for (slot, &(instruction, _)) in code.iter().enumerate().rev() {
            match instruction {
                _ if !analysis.needed[slot] => {}
                Instruction::Coordinate(dim) => analysis.coordinates |= 1 << dim,
                Instruction::Random { .. } => analysis.row_major = Some(Layout::contiguous(DType::I64, shape).strides),
                _ => instruction.operands().for_each(|operand| analysis.needed[usize::from(operand)] = true),
            }
        }
        analysis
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
