//! Seeded random shapes, strides and values.

use gradtape_kernels::{Class, DType, Dims, Layout};

use crate::value::Value;

pub const COMPUTED_DTYPES: [DType; 10] = {
    use DType::*;
    [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64]
};

/// SplitMix64.
pub struct Dice(pub u64);

/// What a tensor is filled with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    /// Finite, of mixed sizes and signs, so that the order of a sum shows in its bits.
    Ordinary,
    /// Long products of these stay finite.
    NearOne,
    /// Few different values, with both zeros.
    Ties,
    /// Ordinary, but one in this many is at an edge of its type.
    Edges(u64),
    AnyBits,
}

impl Dice {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.bits() % limit
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Between -1 and 1.
    pub fn signed_unit(&mut self) -> f64 {
        self.bits() as i64 as f64 / i64::MAX as f64
    }

    pub fn dtype(&mut self) -> DType {
        if self.one_in(3) { DType::F32 } else { self.pick(&COMPUTED_DTYPES) }
    }

    pub fn contents(&mut self) -> Contents {
        use Contents::*;
        self.pick(&[Ordinary, Ordinary, Ordinary, NearOne, Ties, Edges(3), Edges(2000), AnyBits])
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|at| items.swap(at, self.below(at as u64 + 1) as usize));
    }

    /// Often next to a power of two, where kernels change their ways.
    pub fn size(&mut self, most: u64) -> u64 {
        let size = match self.below(40) {
            0 => 0,
            1..10 => 1 + self.below(5),
            10..20 => 1 + self.below(70),
            20..30 => (8 << self.below(11)) + self.below(3) - 1,
            _ => 1 + self.below(most),
        };
        size.min(most)
    }

    pub fn shape(&mut self, rank: u64, mut most_elements: u64) -> Vec<u64> {
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.push(self.size(most_elements));
            most_elements /= shape[shape.len() - 1].max(1);
        }
        self.shuffle(&mut shape);
        shape
    }

    /// Contiguous, permuted, padded or stepped.
    pub fn output_layout(&mut self, dtype: DType, shape: &[u64]) -> Layout {
        let mut inner_first: Vec<usize> = (0..shape.len()).rev().collect();
        if self.one_in(2) {
            self.shuffle(&mut inner_first);
        }
        let (mut strides, mut next, gaps) = (Dims::from_slice(shape), 1, self.one_in(3));
        for dim in inner_first {
            strides[dim] = next + if gaps { self.below(3) } else { 0 };
            next = strides[dim] * shape[dim].max(1);
        }
        Layout { dtype, shape: Dims::from_slice(shape), strides, offset: self.pick(&[0, 0, 1, 7]) }
    }

    /// Also broadcast or overlapping.
    pub fn input_layout(&mut self, dtype: DType, shape: &[u64]) -> Layout {
        let repeats = self.one_in(3);
        let stored: Vec<u64> = shape.iter().map(|&size| if repeats && self.one_in(2) { 1 } else { size }).collect();
        let mut layout = self.output_layout(dtype, &stored);
        for dim in (0..shape.len()).filter(|&dim| stored[dim] != shape[dim]) {
            (layout.shape[dim], layout.strides[dim]) = (shape[dim], self.pick(&[0, 0, 0, 0, 1]));
        }
        layout
    }

    /// The bits of an element.
    pub fn element(&mut self, dtype: DType, contents: Contents) -> u64 {
        let Some(class) = Class::of(dtype) else { return self.bits() };
        let number = match contents {
            Contents::AnyBits => return self.bits(),
            Contents::Edges(rarity) if self.one_in(rarity) => return self.edge(dtype),
            Contents::NearOne => 1.0 + self.signed_unit() / 64.0,
            Contents::Ties => self.pick(&[-1.0, -0.0, 0.0, 0.0, 2.0]),
            _ => self.signed_unit() * if class.is_float() { self.pick(&[0.01, 1.0, 5.0]) } else { 9.0 },
        };
        Value::F64(number).to_bits(dtype)
    }

    fn edge(&mut self, dtype: DType) -> u64 {
        let sign = 1 << (8 * dtype.size_bytes() - 1);
        let infinity = if dtype.is_float() { Value::F64(f64::INFINITY).to_bits(dtype) } else { sign - 2 };
        self.pick(&[0, 1, infinity - 1, infinity, infinity + 1, sign - 1]) | self.pick(&[0, sign])
    }
}
