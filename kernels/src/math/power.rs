//! Powers.

use super::exponential::exp_of_pair;
use super::logarithm::precise_log;
use super::real::{Real, exact_product, select};

/// With the special values of C.
#[inline(always)]
pub fn pow<T: Real>(x: T, y: T) -> T {
    let size = x.abs();
    let (log, log_low) = precise_log(size);
    let log = select(size == T::ZERO, -T::INFINITY, select(size < T::INFINITY, log, size));
    let (high, low) = exact_product(log, y);
    let magnitude = select(size == T::ONE, T::ONE, exp_of_pair(high, log_low.fma(y, low)));

    let whole = y.trunc() == y;
    let odd = whole & ((y * T::HALF).trunc() != y * T::HALF);
    let undefined = (x < T::ZERO) & (size < T::INFINITY) & !whole;
    select(y == T::ZERO, T::ONE, select(undefined, T::NAN, select(odd, magnitude.copysign(x), magnitude)))
}

/// Wraps. A negative power is 0, unless the base is 1 or -1.
pub fn integer_pow(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut power, mut rest) = (1i64, exponent.unsigned_abs());
    while rest != 0 {
        if rest & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        rest >>= 1;
    }
    power
}
