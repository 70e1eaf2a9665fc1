//! What the math functions need of `f32` and `f64`, and arithmetic on pairs of them.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Shl, Shr, Sub};

use super::constants::Table;
use super::table;

/// `f32` or `f64`.
pub trait Real:
    'static
    + Copy
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The signed integer of the same width.
    type Bits: Copy
        + Eq
        + From<i32>
        + Into<i64>
        + Add<Output = Self::Bits>
        + Sub<Output = Self::Bits>
        + BitAnd<Output = Self::Bits>
        + BitOr<Output = Self::Bits>
        + BitXor<Output = Self::Bits>
        + Shl<i32, Output = Self::Bits>
        + Shr<i32, Output = Self::Bits>;

    const FRACTION_BITS: i32;
    const BIAS: i32;
    const ZERO: Self;
    const HALF: Self;
    const ONE: Self;
    const TWO: Self;
    const INFINITY: Self;
    const NAN: Self;
    /// Adding it to a small number rounds that to an integer, which then stands in the low bits of the sum.
    const ROUNDER: Self;
    const TABLE: Table<Self>;

    /// For constants that both precisions hold exactly.
    fn exactly(value: f32) -> Self;
    fn from_integer(value: i64) -> Self;
    fn bits(self) -> Self::Bits;
    fn with_bits(bits: Self::Bits) -> Self;
    fn fma(self, factor: Self, addend: Self) -> Self;
    fn abs(self) -> Self;
    fn trunc(self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    fn is_sign_negative(self) -> bool;

    /// The integer in a sum with `ROUNDER`. Any other float gives some integer that is far from overflowing.
    #[inline(always)]
    fn rounded_integer(self) -> Self::Bits {
        let fraction = (Self::Bits::from(1) << Self::FRACTION_BITS) - 1.into();
        (self.bits() & fraction) - (Self::ROUNDER.bits() & fraction)
    }

    /// For the exponents of normal numbers.
    #[inline(always)]
    fn power_of_two(exponent: Self::Bits) -> Self {
        Self::with_bits((exponent + Self::BIAS.into()) << Self::FRACTION_BITS)
    }
}

macro_rules! real {
    ($float:ident, $bits:ident, $table:ident) => {
        impl Real for $float {
            type Bits = $bits;

            const FRACTION_BITS: i32 = $float::MANTISSA_DIGITS as i32 - 1;
            const BIAS: i32 = $float::MAX_EXP - 1;
            const ZERO: Self = 0.0;
            const HALF: Self = 0.5;
            const ONE: Self = 1.0;
            const TWO: Self = 2.0;
            const INFINITY: Self = $float::INFINITY;
            const NAN: Self = $float::NAN;
            const ROUNDER: Self = 1.5 / $float::EPSILON;
            const TABLE: Table<Self> = table::$table;

            real!(@methods
                exactly(value: f32) -> Self = value.into();
                from_integer(value: i64) -> Self = value as $float;
                bits(self: Self) -> $bits = self.to_bits().cast_signed();
                with_bits(bits: $bits) -> Self = $float::from_bits(bits.cast_unsigned());
                fma(self: Self, factor: Self, addend: Self) -> Self = self.mul_add(factor, addend);
                abs(self: Self) -> Self = self.abs();
                trunc(self: Self) -> Self = self.trunc();
                copysign(self: Self, sign: Self) -> Self = self.copysign(sign);
                is_sign_negative(self: Self) -> bool = self.is_sign_negative();
            );
        }
    };
    (@methods $($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($argument: $type),*) -> $result {
            $body
        }
    )*};
}

real!(f32, i32, F32);
real!(f64, i64, F64);

/// A choice between values that are already computed.
#[inline(always)]
pub fn select<T>(condition: bool, if_true: T, if_false: T) -> T {
    if condition { if_true } else { if_false }
}

/// A NaN wins, and -0 is below +0.
#[inline(always)]
pub fn min<T: Real>(a: T, b: T) -> T {
    // The two choices differ only for a NaN, whose bits survive an "or", and for zeros.
    T::with_bits(select(a < b, a, b).bits() | select(b < a, b, a).bits())
}

/// A NaN wins, and -0 is below +0.
#[inline(always)]
pub fn max<T: Real>(a: T, b: T) -> T {
    let (first, second) = (select(a > b, a, b).bits(), select(b > a, b, a).bits());
    T::with_bits((first | second) ^ ((first ^ second) & (-T::ZERO).bits()))
}

/// Horner's rule, with fused steps.
#[inline(always)]
pub fn polynomial<T: Real>(x: T, coefficients: &[T]) -> T {
    let mut power = coefficients.len() - 1;
    let mut sum = coefficients[power];
    while power > 0 {
        power -= 1;
        sum = sum.fma(x, coefficients[power]);
    }
    sum
}

/// The rounded sum, and what the rounding lost.
#[inline(always)]
pub fn exact_sum<T: Real>(a: T, b: T) -> (T, T) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

/// As [`exact_sum`], if `large` is 0 or has the greater exponent.
#[inline(always)]
pub fn ordered_sum<T: Real>(large: T, small: T) -> (T, T) {
    let sum = large + small;
    (sum, small - (sum - large))
}

/// The rounded product, and what the rounding lost.
#[inline(always)]
pub fn exact_product<T: Real>(a: T, b: T) -> (T, T) {
    let product = a * b;
    (product, a.fma(b, -product))
}
