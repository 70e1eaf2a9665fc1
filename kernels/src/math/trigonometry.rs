//! Sine, cosine and the angle of a point.

use super::real::{Real, exact_product, exact_sum, ordered_sum, polynomial, select};
use super::remainder::integer_parts;
use super::table::TWO_OVER_PI;

/// Whether the angle needs [`sine_of_huge`].
#[inline(always)]
pub fn is_huge_angle<T: Real>(x: T) -> bool {
    (x.abs() > T::TABLE.huge_angle) & (x.abs() < T::INFINITY)
}

/// The sine, or with `COSINE` the cosine, of an angle that is not huge.
#[inline(always)]
pub fn sine_of_moderate<T: Real, const COSINE: bool>(x: T) -> T {
    let [first, second, third] = T::TABLE.half_pi;
    let shifted = x.abs().fma(T::TABLE.two_over_pi, T::ROUNDER);
    let n = shifted - T::ROUNDER;
    let (middle, middle_low) = exact_product(n, -second);
    let (high, low) = exact_sum(n.fma(-first, x.abs()), middle);
    let (high, low) = ordered_sum(high, n.fma(-third, low + middle_low));
    from_quadrant::<T, COSINE>(x, shifted.rounded_integer(), high, low)
}

/// The sine, or with `COSINE` the cosine, of a huge angle. It is reduced with integers, as Payne and Hanek do.
pub fn sine_of_huge<T: Real, const COSINE: bool>(x: T) -> T {
    let (significand, exponent) = integer_parts(x);
    // Earlier bits of 2/π add whole turns. The next 192 give quarter turns with two bits before the point.
    let skipped = (exponent + 126) as usize;
    let product = |word: usize| {
        let at = skipped / 64 + word;
        let pair = u128::from(TWO_OVER_PI[at]) << 64 | u128::from(TWO_OVER_PI[at + 1]);
        (pair << (skipped % 64) >> 64) * u128::from(significand)
    };
    let quarters = (product(0) << 64).wrapping_add(product(1)).wrapping_add(product(2) >> 64);
    let quadrant = (quarters.wrapping_add(1 << 125) >> 126) as i32;
    let fraction = (quarters << 2).cast_signed();

    let zeros = fraction.unsigned_abs().leading_zeros() as i32;
    let leading = (fraction.unsigned_abs() << zeros, T::FRACTION_BITS + 1);
    let part = |number: i32| {
        let digits = leading.0 << (number * leading.1) >> (128 - leading.1);
        let size = T::from_integer(digits as i64) * T::power_of_two((-zeros - (number + 1) * leading.1).into());
        select(fraction < 0, -size, size)
    };
    let [first, second, _] = T::TABLE.half_pi;
    let (high, low) = exact_product(part(0), first);
    let (high, low) = ordered_sum(high, part(1).fma(first, part(0).fma(second, low)));
    from_quadrant::<T, COSINE>(x, quadrant.into(), high, low)
}

/// For `|x| = quadrant π/2 + high + low`.
#[inline(always)]
fn from_quadrant<T: Real, const COSINE: bool>(x: T, quadrant: T::Bits, high: T, low: T) -> T {
    let (square, square_low) = exact_product(high, high);
    let sine = high + (high * square).fma(polynomial(square, T::TABLE.sin), (-T::HALF * square).fma(low, low));
    let (head, head_low) = ordered_sum(T::ONE, -T::HALF * square);
    let small = (-high).fma(low, (-T::HALF).fma(square_low, head_low));
    let cosine = head + (square * square).fma(polynomial(square, T::TABLE.cos), small);

    let quadrant = quadrant + i32::from(COSINE).into();
    let value = select(quadrant & 1.into() == 0.into(), sine, cosine);
    select((quadrant & 2.into() != 0.into()) ^ (!COSINE & x.is_sign_negative()), -value, value)
}

/// With the special values of C.
#[inline(always)]
pub fn atan2<T: Real>(y: T, x: T) -> T {
    let (rise, run) = (y.abs(), x.abs());
    let steep = rise > run;
    let quotient = select(steep, run, rise) / select(steep, rise, run);
    let slope = select(rise == run, select(rise == T::ZERO, T::ZERO, T::ONE), quotient);
    let square = slope * slope;
    let angle = (slope * square).fma(polynomial(square, T::TABLE.atan), slope);

    let quarters = select(steep, T::ONE, select(x.is_sign_negative(), T::TWO, T::ZERO));
    let signed = select(steep != x.is_sign_negative(), -angle, angle);
    quarters.fma(T::TABLE.half_pi[0], quarters.fma(T::TABLE.half_pi[1], signed)).copysign(y)
}
