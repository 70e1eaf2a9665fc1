//! The exact remainder, by long division.

use super::real::Real;

/// `m` and `e` for which a finite `|x| = m 2^e`.
pub fn integer_parts<T: Real>(x: T) -> (u64, i32) {
    let bits = Into::<i64>::into(x.abs().bits()) as u64;
    let biased = (bits >> T::FRACTION_BITS).max(1);
    (bits - ((biased - 1) << T::FRACTION_BITS), biased as i32 - T::BIAS - T::FRACTION_BITS)
}

/// With the special values of C.
pub fn fmod<T: Real>(x: T, y: T) -> T {
    if !(x.abs() < T::INFINITY && y.abs() > T::ZERO) {
        return T::NAN;
    }
    if x.abs() < y.abs() {
        return x;
    }
    let ((dividend, mut exponent), (divisor, unit)) = (integer_parts(x), integer_parts(y));
    let mut rest = dividend % divisor;
    while exponent > unit {
        let shift = (exponent - unit).min(divisor.leading_zeros() as i32);
        rest = (rest << shift) % divisor;
        exponent -= shift;
    }
    // The unit may be subnormal, and its halves are not. Both products are exact.
    let half = unit / 2;
    (T::from_integer(rest as i64) * T::power_of_two(half.into()) * T::power_of_two((unit - half).into())).copysign(x)
}
