//! The exponential, and the functions that are built on it.

use super::real::{Real, polynomial, select};

/// `n` and a small `r` for which `x = n ln 2 + r`.
#[inline(always)]
fn reduce<T: Real>(x: T) -> (T::Bits, T) {
    let shifted = x.fma(T::TABLE.log2_e, T::ROUNDER);
    let n = shifted - T::ROUNDER;
    (shifted.rounded_integer(), n.fma(-T::TABLE.ln_2[1], n.fma(-T::TABLE.ln_2[0], x)))
}

#[inline(always)]
fn exp_near_zero<T: Real>(r: T) -> T {
    polynomial(r, T::TABLE.exp).fma(r, T::ONE).fma(r, T::ONE)
}

/// For results that are far from overflow and underflow.
#[inline(always)]
fn moderate_exp<T: Real>(x: T) -> T {
    let (n, r) = reduce(x);
    exp_near_zero(r) * T::power_of_two(n)
}

/// Keeps a NaN.
#[inline(always)]
fn at_most<T: Real>(x: T, limit: T) -> T {
    select(limit < x, limit, x)
}

/// Takes two steps, since the power itself may be no normal number. Only the second rounds.
#[inline(always)]
fn scale<T: Real>(x: T, exponent: T::Bits) -> T {
    let half = exponent >> 1;
    x * T::power_of_two(half) * T::power_of_two(exponent - half)
}

#[inline(always)]
pub fn exp<T: Real>(x: T) -> T {
    // Masked scores are common, and a product that underflows is slow on some processors.
    let vanishes = x < T::TABLE.exp_range[0];
    let (n, r) = reduce(select(vanishes, T::ZERO, at_most(x, T::TABLE.exp_range[1])));
    select(vanishes, T::ZERO, scale(exp_near_zero(r), n))
}

/// `exp(high + low)`, where `low` is a few units in the last place of `high` at most.
#[inline(always)]
pub fn exp_of_pair<T: Real>(high: T, low: T) -> T {
    let [least, greatest] = T::TABLE.exp_range;
    let (n, r) = reduce(high);
    let within = scale(exp_near_zero(r + low), n);
    select(high < least, T::ZERO, select(high > greatest, T::INFINITY, within))
}

#[inline(always)]
pub fn expm1<T: Real>(x: T) -> T {
    let least = T::exactly(-40.0);
    let (n, r) = reduce(select(x < least, least, at_most(x, T::TABLE.exp_range[1])));
    let near_zero = (r * r).fma(polynomial(r, T::TABLE.exp), r);
    // Half the power is finite wherever the result is.
    let half_power = T::power_of_two(n - 1.into());
    let scaled = half_power.fma(near_zero, half_power - T::HALF) * T::TWO;
    select(n == 0.into(), near_zero, scaled).copysign(x)
}

#[inline(always)]
pub fn tanh<T: Real>(x: T) -> T {
    let size = at_most(x.abs(), T::TABLE.saturated_tanh);
    let square = size * size;
    let near_zero = (size * square).fma(polynomial(square, T::TABLE.tanh), size);
    let far = T::ONE - T::TWO / (moderate_exp(size + size) + T::ONE);
    select(size < T::exactly(0.625), near_zero, far).copysign(x)
}

#[inline(always)]
pub fn erf<T: Real>(x: T) -> T {
    let size = at_most(x.abs(), T::TABLE.saturated_erf);
    let near_zero = size.fma(polynomial(size * size, T::TABLE.erf), size);
    let far = T::ONE - moderate_exp(polynomial(size - T::ONE, T::TABLE.log_erfc));
    select(size < T::ONE, near_zero, far).copysign(x)
}
