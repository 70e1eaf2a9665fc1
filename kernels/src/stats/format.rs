//! How a vector of each dtype becomes words for the digest and numbers for the statistics.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8, i32x16, i64x8, u8x16, u16x16, u32x16, u64x8};

use super::numbers::Numbers;
use crate::DType;

/// A real dtype. Each vector of it makes 16 words: 16 values, or 8 of 64 bits.
pub trait Format<S: Simd> {
    const DTYPE: DType;
    /// The values' bits, as stored.
    type Stored: Stored<S>;
    type Numbers: Numbers<S>;

    fn numbers(stored: Self::Stored) -> Self::Numbers;
}

pub trait Stored<S: Simd>: SimdBase<S> {
    /// Zero-extends narrow values, and halves wide ones.
    fn words(self) -> u32x16<S>;
}

impl<S: Simd> Stored<S> for u8x16<S> {
    #[inline(always)]
    fn words(self) -> u32x16<S> {
        let (low, high) = self.widen();
        low.combine(high).words()
    }
}

impl<S: Simd> Stored<S> for u16x16<S> {
    #[inline(always)]
    fn words(self) -> u32x16<S> {
        let (low, high) = self.widen();
        low.combine(high)
    }
}

impl<S: Simd> Stored<S> for u32x16<S> {
    #[inline(always)]
    fn words(self) -> u32x16<S> {
        self
    }
}

impl<S: Simd> Stored<S> for u64x8<S> {
    #[inline(always)]
    fn words(self) -> u32x16<S> {
        self.bitcast()
    }
}

macro_rules! formats {
    ($($dtype:ident: |$bits:ident: $stored:ident| -> $numbers:ident $decode:block)*) => {
        $(
            struct $dtype;

            impl<S: Simd> Format<S> for $dtype {
                const DTYPE: DType = DType::$dtype;
                type Stored = $stored<S>;
                type Numbers = $numbers<S>;

                #[inline(always)]
                fn numbers($bits: $stored<S>) -> $numbers<S> $decode
            }
        )*

        /// Calls `visitor` with the format of `dtype`, or of its components.
        #[inline(always)]
        pub fn visit<S: Simd, V: Visitor<S>>(dtype: DType, visitor: V) -> V::Output {
            match dtype {
                $(DType::$dtype => visitor.visit::<$dtype>(),)*
                DType::C32 => visitor.visit::<F16>(),
                DType::C64 => visitor.visit::<F32>(),
                DType::C128 => visitor.visit::<F64>(),
            }
        }
    };
}

/// Work that is compiled once for each format.
pub trait Visitor<S: Simd> {
    type Output;

    fn visit<F: Format<S>>(self) -> Self::Output;
}

formats! {
    Bool: |bits: u8x16| -> f32x16 { bits.words().min(1).cast_signed().to_float() }
    U8: |bits: u8x16| -> f32x16 { bits.words().cast_signed().to_float() }
    I8: |bits: u8x16| -> f32x16 { (bits.words().cast_signed() << 24 >> 24).to_float() }
    U16: |bits: u16x16| -> f32x16 { bits.words().cast_signed().to_float() }
    I16: |bits: u16x16| -> f32x16 { (bits.words().cast_signed() << 16 >> 16).to_float() }
    U32: |bits: u32x16| -> u32x16 { bits }
    I32: |bits: u32x16| -> i32x16 { bits.cast_signed() }
    U64: |bits: u64x8| -> f64x8 { bits.to_float() }
    I64: |bits: u64x8| -> f64x8 { bits.bitcast::<i64x8<S>>().to_float() }
    F16: |bits: u16x16| -> f32x16 { from_half(bits) }
    BF16: |bits: u16x16| -> f32x16 { (bits.words() << 16).bitcast() }
    F32: |bits: u32x16| -> f32x16 { bits.bitcast() }
    F64: |bits: u64x8| -> f64x8 { bits.bitcast() }
    F8E4M3Fn: |bits: u8x16| -> f32x16 { look_up::<S, Self>(bits) }
    F8E4M3Fnuz: |bits: u8x16| -> f32x16 { look_up::<S, Self>(bits) }
    F8E5M2: |bits: u8x16| -> f32x16 { look_up::<S, Self>(bits) }
    F8E5M2Fnuz: |bits: u8x16| -> f32x16 { look_up::<S, Self>(bits) }
    F8E8M0Fnu: |bits: u8x16| -> f32x16 { look_up::<S, Self>(bits) }
}

/// The words that stand for every NaN of a dtype in the digest.
#[inline(always)]
pub fn canonical_nan<S: Simd>(simd: S, dtype: DType) -> u32x16<S> {
    let word = match dtype {
        DType::F64 => return u64x8::splat(simd, 0x7ff8_0000_0000_0000).words(),
        DType::F32 => 0x7fc0_0000,
        DType::BF16 => 0x7fc0,
        DType::F16 => 0x7e00,
        DType::F8E4M3Fn | DType::F8E5M2 => 0x7f,
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => 0x80,
        DType::F8E8M0Fnu => 0xff,
        _ => 0,
    };
    u32x16::splat(simd, word)
}

#[inline(always)]
fn look_up<S: Simd, F: Format<S>>(bytes: u8x16<S>) -> f32x16<S> {
    let table = const {
        let mut table = [0.0; 256];
        let mut byte = 0;
        while byte < table.len() {
            table[byte] = F::DTYPE.decode(byte as u64) as f32;
            byte += 1;
        }
        &{ table }
    };
    f32x16::from_fn(
        bytes.simd,
        #[inline(always)]
        |lane| table[usize::from(bytes[lane])],
    )
}

#[inline(always)]
fn from_half<S: Simd>(halves: u16x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128i, __m256, __m256i, __m512, _mm256_cvtph_ps, _mm512_cvtph_ps};

        use fearless_simd::{f32x8, kernel};
        kernel!(
            #[inline(always)]
            fn convert_16(simd: Avx512, halves: __m256i) -> __m512 {
                _mm512_cvtph_ps(halves)
            }
        );
        kernel!(
            #[inline(always)]
            fn convert_8(simd: Avx2, halves: __m128i) -> __m256 {
                _mm256_cvtph_ps(halves)
            }
        );

        let simd = halves.simd;
        if let Some(avx512) = simd.level().as_avx512() {
            return convert_16(avx512, halves.into()).simd_into(simd);
        }
        if let Some(avx2) = simd.level().as_avx2() {
            let (low, high) = halves.split();
            return f32x8::simd_from(simd, convert_8(avx2, low.into())).combine(convert_8(avx2, high.into()));
        }
    }
    let words = halves.words();
    let magnitude = (words & 0x7fff).cast_signed();
    let subnormal = (magnitude.to_float::<f32x16<S>>() * half::f16::MIN_POSITIVE_SUBNORMAL.to_f32_const()).bitcast();
    let normal = (magnitude << 13) + ((127 - 15) << 23);
    let finite = magnitude.simd_lt(0x0400).select(subnormal, normal);
    let unsigned = magnitude.simd_lt(0x7c00).select(finite, normal | 0x7f80_0000);
    (unsigned.cast_unsigned() | (words >> 15 << 31)).bitcast()
}
