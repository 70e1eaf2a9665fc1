//! Running statistics and digest, lane by lane.

use fearless_simd::prelude::*;
use fearless_simd::{f64x8, mask32x16, u32x16, u64x8};

use super::digest;
use super::format::{Format, Stored, canonical_nan};
use super::numbers::Numbers;
use super::summary::Summary;
use super::sums::Sums;
use crate::DType;

/// A set of a vector's values.
pub type Lanes<S, F> = <<F as Format<S>>::Numbers as SimdBase<S>>::Mask;

/// Counts values. AVX-512 keeps a mask as bits, which are cheapest counted at once; other levels keep it as a vector.
struct Counter<S: Simd> {
    values: u64,
    words: u32x16<S>,
}

impl<S: Simd> Counter<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Counter { values: 0, words: u32x16::splat(simd, 0) }
    }

    #[inline(always)]
    fn add<F: Format<S>>(&mut self, lanes: Lanes<S, F>) {
        if size_of::<mask32x16<S>>() < size_of::<u32x16<S>>() {
            self.values += u64::from(lanes.to_bitmask().count_ones());
        } else {
            // A set lane is -1.
            self.words -= F::Numbers::word_mask(lanes).to_vector().cast_unsigned();
        }
    }

    #[inline(always)]
    fn total<F: Format<S>>(&self) -> u64 {
        self.values + u64::from(self.words.reduce_sum()) / (16 / F::Numbers::LEN) as u64
    }
}

/// The tally of one block. Unless `CAREFUL`, it is right only if every value was finite and the sums could hold them.
pub struct Tally<S: Simd, F: Format<S>, const CAREFUL: bool> {
    simd: S,
    scale: f64,
    nan: Counter<S>,
    pos_inf: Counter<S>,
    neg_inf: Counter<S>,
    zeros: Counter<S>,
    min: F::Numbers,
    max: F::Numbers,
    sums: Sums<S>,
    digest: u64x8<S>,
}

impl<S: Simd, F: Format<S>, const CAREFUL: bool> Tally<S, F, CAREFUL> {
    /// An empty tally. If it is `CAREFUL`, it multiplies `f64` values by `scale` before summing them.
    #[inline(always)]
    pub fn new(simd: S, scale: f64) -> Self {
        Tally {
            simd,
            scale,
            nan: Counter::new(simd),
            pos_inf: Counter::new(simd),
            neg_inf: Counter::new(simd),
            zeros: Counter::new(simd),
            min: F::Numbers::splat(simd, F::Numbers::TOP),
            max: F::Numbers::splat(simd, F::Numbers::BOTTOM),
            sums: Sums::new(simd),
            digest: u64x8::splat(simd, 0),
        }
    }

    /// Takes in a vector's values: all of them, or those in `only`.
    #[inline(always)]
    pub fn add(&mut self, stored: F::Stored, keys: u32x16<S>, only: Option<Lanes<S, F>>) {
        let simd = self.simd;
        let zero = F::Numbers::splat(simd, Default::default());
        let (bottom, top) = (F::Numbers::splat(simd, F::Numbers::BOTTOM), F::Numbers::splat(simd, F::Numbers::TOP));
        let present = only.unwrap_or(Lanes::<S, F>::splat(simd, true));
        let (mut words, mut numbers) = (stored.words(), F::numbers(stored));
        let mut finite = only;

        self.zeros.add::<F>(numbers.simd_eq(zero) & present);
        if CAREFUL {
            let nan = numbers.simd_ne(numbers);
            let (pos_inf, neg_inf) = (numbers.simd_eq(top), numbers.simd_eq(bottom));
            self.nan.add::<F>(nan & present);
            self.pos_inf.add::<F>(pos_inf & present);
            self.neg_inf.add::<F>(neg_inf & present);
            words = F::Numbers::word_mask(nan).select(canonical_nan(simd, F::DTYPE), words);
            finite = Some(numbers.abs().simd_lt(top) & present);
        }

        let (mut for_min, mut for_max) = (numbers, numbers);
        if let Some(finite) = finite {
            (for_min, for_max) = (finite.select(numbers, top), finite.select(numbers, bottom));
            numbers = finite.select(numbers, zero);
        }
        self.min = self.min.min(for_min);
        self.max = self.max.max(for_max);
        if const { CAREFUL && matches!(F::DTYPE, DType::F64) } {
            numbers = (numbers.bitcast::<f64x8<S>>() * self.scale).bitcast();
        }
        numbers.add_to(&mut self.sums, CAREFUL);

        let mut mixed = digest::mix(words, keys);
        if let Some(only) = only {
            mixed = F::Numbers::word_mask(only).select(mixed, u32x16::splat(simd, 0));
        }
        self.digest += digest::terms(mixed, keys);
    }

    #[inline(always)]
    pub fn summary(self) -> Summary {
        let (sum, sum_of_squares) = self.sums.totals();
        Summary {
            nan: self.nan.total::<F>(),
            pos_inf: self.pos_inf.total::<F>(),
            neg_inf: self.neg_inf.total::<F>(),
            zeros: self.zeros.total::<F>(),
            min: self.min.reduce_min().into(),
            max: self.max.reduce_max().into(),
            sum,
            sum_of_squares,
            digest: self.digest.reduce_sum(),
        }
    }
}
