//! Sums of values and of their squares, rounded the same way at every SIMD level.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8};

use crate::dtype::power_of_two;

/// How many terms an `f32` lane takes before it is emptied into `f64`. This bounds the rounding error.
const SINGLE_TERMS: u32 = 64;
/// Squares are added on top of this, so that their sum is never subnormal, which is very slow on Intel processors.
const SQUARES_FLOOR: f32 = f32::MIN_POSITIVE;

/// Whether [`Sums::add_single`] is accurate for a block with this largest magnitude.
#[inline(always)]
pub fn fits_single(peak: f64) -> bool {
    peak == 0.0 || (power_of_two(-58)..=power_of_two(58)).contains(&peak)
}

pub struct Sums<S: Simd> {
    values: f64x8<S>,
    squares: f64x8<S>,
    single_values: f32x16<S>,
    single_squares: f32x16<S>,
    single_terms: u32,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Sums {
            values: f64x8::splat(simd, 0.0),
            squares: f64x8::splat(simd, 0.0),
            single_values: f32x16::splat(simd, 0.0),
            single_squares: f32x16::splat(simd, SQUARES_FLOOR),
            single_terms: 0,
        }
    }

    #[inline(always)]
    pub fn add_double(&mut self, values: f64x8<S>) {
        self.values += values;
        self.squares += values * values;
    }

    /// Right for any finite `f32`.
    #[inline(always)]
    pub fn add_widened(&mut self, values: f32x16<S>) {
        let (low, high) = values.widen();
        self.values += low + high;
        // These squares are exact, so it doesn't matter whether a level fuses the operation.
        self.squares += low.mul_add(low, high * high);
    }

    /// Cheaper than [`add_widened`](Self::add_widened), but right only where [`fits_single`] says so.
    #[inline(always)]
    pub fn add_single(&mut self, values: f32x16<S>) {
        self.single_values += values;
        self.single_squares = values.mul_add_precise(values, self.single_squares);
        self.single_terms += 1;
        if self.single_terms == SINGLE_TERMS {
            std::hint::cold_path();
            self.empty_singles();
        }
    }

    #[inline(always)]
    fn empty_singles(&mut self) {
        let (values, squares) = (self.single_values.widen(), (self.single_squares - SQUARES_FLOOR).widen());
        *self = Sums {
            values: self.values + (values.0 + values.1),
            squares: self.squares + (squares.0 + squares.1),
            ..Sums::new(self.values.simd)
        };
    }

    /// The sum and the sum of squares. `reduce_sum` adds in the same order at every level.
    #[inline(always)]
    pub fn totals(mut self) -> (f64, f64) {
        self.empty_singles();
        (self.values.reduce_sum(), self.squares.reduce_sum())
    }
}
