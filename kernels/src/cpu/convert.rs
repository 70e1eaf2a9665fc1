//! The loops that convert between dtypes and classes.

use super::loops::{Buffers, Loop, elementwise};
use super::routine::{Routine, compiled};
use crate::{Class, DType, Simd};

/// From a dtype to its class, or `None` if the bytes are right as they are.
pub fn widen(level: Simd, dtype: DType) -> Option<Loop> {
    Some(match dtype {
        DType::Bool => elementwise!(level, |x: u8| -> u8 { x.min(1) }),
        DType::U8 => elementwise!(level, |x: u8| -> i64 { x.into() }),
        DType::I8 => elementwise!(level, |x: i8| -> i64 { x.into() }),
        DType::I16 => elementwise!(level, |x: i16| -> i64 { x.into() }),
        DType::I32 => elementwise!(level, |x: i32| -> i64 { x.into() }),
        DType::F16 => compiled::<FromHalves>(level),
        DType::BF16 => elementwise!(level, |x: u16| -> f32 { from_bf16(x) }),
        _ => return None,
    })
}

/// To a dtype from its class, or `None` if the bytes are right as they are.
pub fn narrow(level: Simd, dtype: DType) -> Option<Loop> {
    Some(match dtype {
        DType::U8 | DType::I8 => elementwise!(level, |x: i64| -> u8 { x as u8 }),
        DType::I16 => elementwise!(level, |x: i64| -> i16 { x as i16 }),
        DType::I32 => elementwise!(level, |x: i64| -> i32 { x as i32 }),
        DType::F16 => compiled::<ToHalves>(level),
        DType::BF16 => elementwise!(level, |x: f32| -> u16 { to_bf16(x) }),
        _ => return None,
    })
}

/// `None` if the classes are the same.
pub fn cast(level: Simd, from: Class, to: Class) -> Option<Loop> {
    Some(match (from, to) {
        (Class::Bool, Class::I64) => elementwise!(level, |x: u8| -> i64 { x.into() }),
        (Class::Bool, Class::F32) => elementwise!(level, |x: u8| -> f32 { x.into() }),
        (Class::Bool, Class::F64) => elementwise!(level, |x: u8| -> f64 { x.into() }),
        (Class::I64, Class::Bool) => elementwise!(level, |x: i64| -> u8 { (x != 0).into() }),
        (Class::I64, Class::F32) => elementwise!(level, |x: i64| -> f32 { x as f32 }),
        (Class::I64, Class::F64) => elementwise!(level, |x: i64| -> f64 { x as f64 }),
        (Class::F32, Class::Bool) => elementwise!(level, |x: f32| -> u8 { (x != 0.0).into() }),
        (Class::F32, Class::I64) => elementwise!(level, |x: f32| -> i64 { x as i64 }),
        (Class::F32, Class::F64) => elementwise!(level, |x: f32| -> f64 { x.into() }),
        (Class::F64, Class::Bool) => elementwise!(level, |x: f64| -> u8 { (x != 0.0).into() }),
        (Class::F64, Class::I64) => elementwise!(level, |x: f64| -> i64 { x as i64 }),
        (Class::F64, Class::F32) => elementwise!(level, |x: f64| -> f32 { x as f32 }),
        _ => return None,
    })
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { 0x7fc0_0000 } else { rounded } >> 16) as u16
}

/// The difference between the exponent biases, at the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let magnitude = u32::from(bits & 0x7fff);
    // The last place of 0.5 is the unit of an `f16` subnormal.
    let subnormal = (f32::from_bits(0.5f32.to_bits() + magnitude) - 0.5).to_bits();
    let normal = (magnitude << 13) + if magnitude < 0x7c00 { REBIAS } else { 2 * REBIAS };
    f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
pub fn to_f16(x: f32) -> u16 {
    let magnitude = x.abs().to_bits();
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = ((magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(REBIAS) >> 13).min(0x7c00);
    let number = if magnitude < REBIAS + (1 << 23) { subnormal } else { normal };
    (if x.is_nan() { 0x7e00 } else { number } | x.to_bits() >> 16 & 0x8000) as u16
}

macro_rules! half_conversion {
    ($name:ident, $from:ty => $to:ty, $one:ident, |$source:ident, $target:ident| $eight:expr) => {
        struct $name;

        impl Routine for $name {
            type Arguments = Buffers;

            #[inline(always)]
            unsafe fn run(level: Simd, buffers: &Buffers) {
                let (to, from, count) =
                    (buffers.output.cast::<$to>(), buffers.operands[0].cast::<$from>(), buffers.count);
                let by_hardware = if level >= Simd::Avx2 { count / 8 * 8 } else { 0 };
                // SAFETY: the rules of `Buffers`, and both x86 levels have F16C.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    for at in (0..by_hardware).step_by(8) {
                        use std::arch::x86_64::*;
                        let ($source, $target) = (from.add(at), to.add(at));
                        $eight;
                    }
                    for at in by_hardware..count {
                        to.add(at).write($one(from.add(at).read()));
                    }
                }
            }
        }
    };
}

half_conversion!(FromHalves, u16 => f32, from_f16, |from, to| {
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from.cast())))
});
half_conversion!(ToHalves, f32 => u16, to_f16, |from, to| {
    _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(from)))
});
