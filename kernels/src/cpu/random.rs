//! Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw.

use super::routine::{Routine, compiled};
use super::tensor::Pointer;
use crate::{Class, Simd};

const MULTIPLIERS: [u64; 2] = [0xd251_1f53, 0xcd9e_8d57];
const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

/// The values for the row-major indices `first`, `first + step` and so on. The output has room for `count`.
pub struct Draws {
    pub output: Pointer,
    pub seed: u64,
    pub draw: u64,
    pub first: u64,
    pub step: u64,
    pub count: usize,
}

pub type Generator = unsafe fn(&Draws);

/// `None` for `Bool`.
pub fn generator(level: Simd, class: Class) -> Option<Generator> {
    match class {
        Class::Bool => None,
        Class::I64 => Some(compiled::<Generate<i64>>(level)),
        Class::F32 => Some(compiled::<Generate<f32>>(level)),
        Class::F64 => Some(compiled::<Generate<f64>>(level)),
    }
}

#[inline(always)]
fn philox(seed: u64, draw: u64, block: u64) -> [u32; 4] {
    // Words stay in the low halves of 64-bit numbers, as vector multiplications take them.
    const LOW: u64 = u32::MAX as u64;
    let mut key = [seed as u32, (seed >> 32) as u32];
    let mut words = [block, block >> 32, draw, draw >> 32];
    for _ in 0..10 {
        let (first, second) = ((words[0] & LOW) * MULTIPLIERS[0], (words[2] & LOW) * MULTIPLIERS[1]);
        words =
            [second >> 32 ^ words[1] ^ u64::from(key[0]), second, first >> 32 ^ words[3] ^ u64::from(key[1]), first];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    [words[0] as u32, words[1] as u32, words[2] as u32, words[3] as u32]
}

trait Uniform {
    const PER_BLOCK: usize;

    fn from_block(words: [u32; 4], number: usize) -> Self;
}

impl Uniform for f32 {
    const PER_BLOCK: usize = 4;

    #[inline(always)]
    fn from_block(words: [u32; 4], number: usize) -> f32 {
        (words[number] >> 8) as i32 as f32 * (f32::EPSILON / 2.0)
    }
}

impl Uniform for i64 {
    const PER_BLOCK: usize = 2;

    #[inline(always)]
    fn from_block(words: [u32; 4], number: usize) -> i64 {
        i64::from(words[2 * number]) | i64::from(words[2 * number + 1]) << 32
    }
}

impl Uniform for f64 {
    const PER_BLOCK: usize = 2;

    #[inline(always)]
    fn from_block(words: [u32; 4], number: usize) -> f64 {
        (i64::from_block(words, number) as u64 >> 11) as f64 * (f64::EPSILON / 2.0)
    }
}

struct Generate<T>(T);

impl<T: Uniform> Routine for Generate<T> {
    type Arguments = Draws;

    #[inline(always)]
    unsafe fn run(_: Simd, &Draws { output, seed, draw, first, step, count }: &Draws) {
        let (output, per_block) = (output.cast::<T>(), T::PER_BLOCK as u64);
        let head = if step == 1 { count.min((first.wrapping_neg() % per_block) as usize) } else { count };
        let (first_block, blocks) = (first.div_ceil(per_block), (count - head) / T::PER_BLOCK);
        for block in 0..blocks {
            let words = philox(seed, draw, first_block + block as u64);
            for number in 0..T::PER_BLOCK {
                // SAFETY: the whole blocks end at `count` or before.
                unsafe { output.add(head + block * T::PER_BLOCK + number).write(T::from_block(words, number)) };
            }
        }
        for at in (0..head).chain(head + blocks * T::PER_BLOCK..count) {
            let index = first + at as u64 * step;
            let value = T::from_block(philox(seed, draw, index / per_block), (index % per_block) as usize);
            // SAFETY: `at` is below `count`.
            unsafe { output.add(at).write(value) };
        }
    }
}
