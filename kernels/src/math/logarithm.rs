//! Logarithms, from `log(1 + f) = 2 atanh(s)` with `s = f / (2 + f)`.

use super::constants::Table;
use super::real::{Real, exact_product, exact_sum, ordered_sum, polynomial, select};

/// `e` and `f` for which `|x| = 2^e (1 + f)`, with `1 + f` between √½ and √2.
#[inline(always)]
fn decompose<T: Real>(x: T) -> (T, T) {
    let size = x.abs();
    let subnormal = size < T::power_of_two((1 - T::BIAS).into());
    let normal = size * select(subnormal, T::power_of_two(64.into()), T::ONE);
    let exponent = (normal.abs().bits() - T::TABLE.sqrt_half.bits()) >> T::FRACTION_BITS;
    let fraction = (T::Bits::from(1) << T::FRACTION_BITS) - 1.into();
    let above_least = (normal.abs().bits() - T::TABLE.sqrt_half.bits()) & fraction;
    let e = T::with_bits(T::ROUNDER.bits() + exponent) - select(subnormal, T::ROUNDER + T::exactly(64.0), T::ROUNDER);
    (e, T::with_bits(T::TABLE.sqrt_half.bits() + above_least) - T::ONE)
}

/// `log(x) + correction`, where the correction is tiny.
#[inline(always)]
fn corrected_log<T: Real>(x: T, correction: T) -> T {
    let (e, f) = decompose(x);
    let s = f / (T::TWO + f);
    let (square, half_f_squared) = (s * s, T::HALF * f * f);
    let series = square.fma(polynomial(square, T::TABLE.log), half_f_squared);
    let small = s.fma(series, e.fma(T::TABLE.ln_2[1], correction)) - half_f_squared;
    let finite = e.fma(T::TABLE.ln_2[0], f + small);
    let not_positive = select(x == T::ZERO, -T::INFINITY, T::NAN);
    select(x > T::ZERO, select(x < T::INFINITY, finite, x), not_positive)
}

#[inline(always)]
pub fn log<T: Real>(x: T) -> T {
    corrected_log(x, T::ZERO)
}

#[inline(always)]
pub fn log1p<T: Real>(x: T) -> T {
    let (sum, lost) = ordered_sum(select(x > T::ONE, x, T::ONE), select(x > T::ONE, T::ONE, x));
    select(sum == T::ONE, x, corrected_log(sum, lost / sum))
}

/// The logarithm of a finite `|x|` above 0 as a pair, with about eleven more bits than one float has.
#[inline(always)]
pub fn precise_log<T: Real>(x: T) -> (T, T) {
    let Table { ln_2, two_thirds, .. } = T::TABLE;
    let (e, f) = decompose(x);
    let (divisor, divisor_low) = ordered_sum(T::TWO, f);
    let s = f / divisor;
    let s_low = (-s).fma(divisor_low, (-s).fma(divisor, f)) / divisor;

    let (square, square_low) = exact_product(s, s);
    let (cube, cube_low) = exact_product(square, s);
    let (factor, factor_low) = ordered_sum(two_thirds[0], square * polynomial(square, T::TABLE.precise_log));
    let (tail, tail_low) = exact_product(cube, factor);
    let tail_low = square_low.fma(s, cube_low).fma(factor, cube.fma(factor_low + two_thirds[1], tail_low));
    let (series, series_low) = ordered_sum(s + s, tail);
    // The slope of `2 atanh(s)` carries the low part of `s`.
    let series_low = (s_low + s_low).fma(square.fma(square, square) + T::ONE, series_low + tail_low);

    let (octaves, octaves_low) = exact_product(e, ln_2[0]);
    let (sum, sum_low) = exact_sum(octaves, series);
    ordered_sum(sum, sum_low + (e.fma(ln_2[1], octaves_low) + series_low))
}
