//! The digest's formula. `docs/reference/statistics.md` specifies it, and any change needs a new `DIGEST_VERSION`.

use fearless_simd::prelude::*;
use fearless_simd::{u32x16, u64x8};

const LOW_FACTOR: u32 = 0x9E37_79B1;
const HIGH_FACTOR: u32 = 0x7FEB_352D;

/// The key of the word with a given index.
#[inline(always)]
pub fn key(index: u64) -> u32 {
    key_distance(index.wrapping_add(1)).wrapping_add(((index >> 32) as u32).wrapping_mul(HIGH_FACTOR))
}

/// How far apart the keys of two words are, if their indices agree above the low 32 bits.
///
/// That keys are linear in the index is what lets a permuted tensor be read in the order of memory.
#[inline(always)]
pub fn key_distance(index_distance: u64) -> u32 {
    (index_distance as u32).wrapping_mul(LOW_FACTOR)
}

/// Words mixed with their keys. A lane set to zero adds nothing to the digest.
#[inline(always)]
pub fn mix<S: Simd>(words: u32x16<S>, keys: u32x16<S>) -> u32x16<S> {
    let x = words ^ keys;
    let x = (x ^ (x >> 16)) * 0x85EB_CA6B;
    let x = (x ^ (x >> 13)) * 0xC2B2_AE35;
    x ^ (x >> 16)
}

/// The terms that mixed words add to the digest, summed in pairs.
#[inline(always)]
pub fn terms<S: Simd>(mixed: u32x16<S>, keys: u32x16<S>) -> u64x8<S> {
    let weights = keys | 0x8000_0001;
    if cfg!(target_arch = "x86_64") {
        // x86 multiplies the low halves of 64-bit lanes, and this form spares it the shuffles.
        let (mixed, weights): (u64x8<S>, u64x8<S>) = (mixed.bitcast(), weights.bitcast());
        (mixed & 0xffff_ffff) * (weights & 0xffff_ffff) + (mixed >> 32) * (weights >> 32)
    } else {
        mixed.pairwise_dot_product(weights)
    }
}
