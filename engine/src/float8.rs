//! The 8-bit floats, which no device has. A program loads and stores their bytes, and converts by exact arithmetic.

use crate::conventions::Conventions;
use gradtape_kernels::{Class, DType, Expr};

#[derive(Clone, Copy)]
pub struct Format {
    dtype: DType,
    exponent_bits: i32,
    /// How many values lie from one power of two up to the next.
    steps: f64,
    /// The byte of the largest finite value.
    largest: f64,
    nan: f64,
}

/// `value * 2^exponent`, in halves, since 2^128 is no `f32`.
fn scaled(value: Expr<'_>, exponent: i32) -> Expr<'_> {
    value * libm::ldexp(1.0, exponent / 2) * libm::ldexp(1.0, exponent - exponent / 2)
}

impl Format {
    pub fn of(dtype: DType) -> Option<Format> {
        let (exponent_bits, steps, largest, nan): (_, _, u8, u8) = match dtype {
            DType::F8E4M3Fn => (4, 8.0, 0x7e, 0x7f),
            DType::F8E4M3Fnuz => (4, 8.0, 0x7f, 0x80),
            DType::F8E5M2 => (5, 4.0, 0x7b, 0x7f),
            DType::F8E5M2Fnuz => (5, 4.0, 0x7f, 0x80),
            DType::F8E8M0Fnu => (8, 1.0, 0xfe, 0xff),
            _ => return None,
        };
        Some(Format { dtype, exponent_bits, steps, largest: largest.into(), nan: nan.into() })
    }

    /// It has no sign, no zero and no subnormals.
    fn is_power_of_two(self) -> bool {
        self.dtype == DType::F8E8M0Fnu
    }

    fn powers(self) -> impl Iterator<Item = i32> {
        (0..self.exponent_bits).rev().map(|bit| 1 << bit)
    }

    /// The `f32` that a byte stands for.
    pub fn decode(self, byte: Expr<'_>) -> Expr<'_> {
        let byte = byte.cast(Class::F32);
        let is_negative = byte.ge(if self.is_power_of_two() { 256.0 } else { 128.0 });
        let code = byte.unless(is_negative, byte - 128.0);
        // Counted from the least normal value, whose spacing the subnormals share.
        let rank = if self.is_power_of_two() { code + 1.0 } else { code };
        let mut exponent = ((rank / self.steps).floor() - 1.0).max(0.0);
        let mut value = (rank / self.steps - exponent) * self.dtype.smallest_normal();
        for power in self.powers() {
            let has_bit = exponent.ge(f64::from(power));
            value = value.unless(has_bit, scaled(value, power));
            exponent = exponent.unless(has_bit, exponent - f64::from(power));
        }
        value = value.unless(code.gt(self.largest) | byte.eq(self.nan), f64::NAN);
        if self.dtype == DType::F8E5M2 {
            value = value.unless(code.eq(self.largest + 1.0), f64::INFINITY);
        }
        value.unless(is_negative, -value)
    }

    /// The byte of the nearest value, with ties to even.
    pub fn encode(self, value: Expr<'_>, conventions: Conventions) -> Expr<'_> {
        let stays_wide = value.class() == Class::F64 && !conventions.float8_casts_through_f32;
        let value = if stays_wide { value } else { value.cast(Class::F32) };
        let size = value.abs();
        let (mut unit, mut exponent) = (size.like(self.dtype.smallest_normal()), size.like(0.0));
        for power in self.powers() {
            let next = scaled(unit, power);
            let has_bit = size.ge(next);
            unit = unit.unless(has_bit, next);
            exponent = exponent.unless(has_bit, exponent + f64::from(power));
        }
        let rank = exponent * self.steps + (size / unit * self.steps).round();
        let code = if self.is_power_of_two() { (rank - 1.0).max(0.0) } else { rank };
        let beyond = match self.dtype {
            DType::F8E4M3Fn if !conventions.e4m3_overflows_to_nan => self.largest,
            _ => self.largest + 1.0,
        };
        let code = code.unless(!code.le(self.largest), beyond);
        let byte = match self.dtype {
            DType::F8E8M0Fnu if conventions.e8m0_rounds_subnormals_up => {
                code.unless(size.gt(self.dtype.smallest_normal()), code.max(1.0))
            }
            DType::F8E8M0Fnu => code,
            DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => code.unless(value.lt(0.0) & code.gt(0.0), code % 128.0 + 128.0),
            _ => code.unless(value.lt(0.0) | (1.0 / value).lt(0.0), code + 128.0),
        };
        byte.unless(value.is_nan(), self.nan)
    }
}
