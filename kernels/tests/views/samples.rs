//! Seeded random layouts and contents.

use gradtape_kernels::{DType, Layout};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, RngSeed};

use crate::reference;

pub fn seeded(cases: u32) -> Config {
    let (rng_seed, rng_algorithm) = (RngSeed::Fixed(1), RngAlgorithm::XorShift);
    Config { cases, rng_seed, rng_algorithm, failure_persistence: None, ..Config::default() }
}

/// Permuted, sliced, stepped, broadcast and overlapping views of at most `max_numel` elements.
pub fn layouts(max_numel: u64) -> impl Strategy<Value = Layout> {
    let size = prop_oneof![1 => Just(0), 30 => 1..6u64, 30 => 6..70u64, 15 => 1..=max_numel];
    let step = prop_oneof![6 => Just(1), 1 => Just(0), 1 => 2..4u64];
    let padding = prop_oneof![4 => Just(0), 1 => -3..4i64];
    let dims = vec((size, step, padding, any::<u8>()), 0..5);
    (prop::sample::select(&DType::ALL[..]), dims, 0..5u64).prop_map(move |(dtype, inner_first, offset)| {
        let (mut room, mut next_stride) = (max_numel, 1u64);
        let mut dims = Vec::new();
        for (size, step, padding, position) in inner_first {
            let size = size.min(room);
            room /= size.max(1);
            dims.push((position, size, next_stride * step));
            if step > 0 {
                next_stride = (next_stride * step * size).saturating_add_signed(padding).max(1);
            }
        }
        dims.sort_unstable();
        let (shape, strides) = dims.iter().map(|&(_, size, stride)| (size, stride)).unzip();
        Layout { dtype, shape, strides, offset }
    })
}

/// How to fill a storage. Each stretch of it gets one kind of value, so that neighbouring blocks differ.
#[derive(Clone, Debug)]
pub struct Contents {
    stretches: Vec<Kind>,
    seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    AnyBits,
    /// Finite values with the same leading bits, which makes them of similar size.
    Similar(u8),
    /// Ordinary values, and one in 2^n at an edge of the type.
    Edges(u32),
    Zeros,
}

pub fn contents() -> impl Strategy<Value = Contents> {
    let kind = prop_oneof![
        1 => Just(Kind::AnyBits),
        3 => prop_oneof![0..0x80u8, 0x20..0x60u8, Just(0), Just(0x7e)].prop_map(Kind::Similar),
        3 => (0..16u32).prop_map(Kind::Edges),
        1 => Just(Kind::Zeros),
    ];
    (vec(kind, 1..4), any::<u64>()).prop_map(|(stretches, seed)| Contents { stretches, seed })
}

impl Contents {
    /// A storage that ends with the layout's last element.
    pub fn storage(&self, layout: &Layout) -> Vec<u8> {
        let dtype = reference::component(layout.dtype);
        let (size, count) = (dtype.size_bytes(), layout.span().end as usize / dtype.size_bytes());
        let sign = 1u64 << (8 * size - 1);
        let infinity = match dtype {
            DType::F64 => f64::INFINITY.to_bits(),
            DType::F32 => 0x7f80_0000,
            DType::BF16 => 0x7f80,
            DType::F16 => 0x7c00,
            _ => 0x7c,
        };
        let edges = [0, 1, infinity - 1, infinity, infinity + 1, sign - 1];
        let mut state = self.seed | 1;
        let mut random = || {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            state
        };
        let similar = |leading: u8, bits: u64| u64::from(leading) << (8 * size - 8) | (bits & ((sign >> 7).max(8) - 1));
        let mut storage = Vec::with_capacity(count * size);
        for at in 0..count {
            let magnitude = match self.stretches[at * self.stretches.len() / count] {
                Kind::AnyBits => random() & (sign - 1),
                Kind::Similar(leading) => similar(leading, random()),
                Kind::Edges(rarity) if random().trailing_zeros() >= rarity => edges[random() as usize % edges.len()],
                Kind::Edges(_) => similar(0x3f, random()),
                Kind::Zeros => 0,
            };
            let bits = if random() % 4 == 0 { magnitude | sign } else { magnitude };
            storage.extend_from_slice(&bits.to_le_bytes()[..size]);
        }
        storage
    }
}
