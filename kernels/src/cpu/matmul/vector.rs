//! The vectors of each instruction set, as far as a matrix product needs them.

use super::tile::{Block, multiply};
use crate::math::Real;

/// All methods need the processor to have the vector's level. Pointers must reach the lanes that are asked for.
pub trait Vector: Copy {
    type Item: Real;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Item>();

    unsafe fn splat(value: Self::Item) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn fma(self, factor: Self, addend: Self) -> Self;
    /// The other lanes are 0.
    unsafe fn load_first(from: *const Self::Item, lanes: usize) -> Self;
    unsafe fn store_first(self, to: *mut Self::Item, lanes: usize);
    /// [`multiply`], compiled for the level.
    unsafe fn kernel<const ROWS: usize, const VECTORS: usize>(block: &Block, row: usize, column: usize, count: usize);
}

macro_rules! vector {
    (
        $vector:ty, $item:ty, $($features:literal)?;
        $($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*
    ) => {
        impl Vector for $vector {
            type Item = $item;

            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($argument: $type),*) -> $result {
                    // SAFETY: the rules of `Vector`.
                    unsafe { $body }
                }
            )*

            $(#[target_feature(enable = $features)])?
            unsafe fn kernel<const ROWS: usize, const VECTORS: usize>(
                block: &Block,
                row: usize,
                column: usize,
                count: usize,
            ) {
                // SAFETY: the caller's promise.
                unsafe { multiply::<Self, ROWS, VECTORS>(block, row, column, count) }
            }
        }
    };
}

macro_rules! portable {
    ($item:ty, $lanes:literal) => {
        vector! {
            [$item; $lanes], $item, ;
            splat(value: $item) -> Self = [value; $lanes];
            add(self: Self, other: Self) -> Self = std::array::from_fn(|lane| self[lane] + other[lane]);
            fma(self: Self, factor: Self, addend: Self) -> Self =
                std::array::from_fn(|lane| self[lane].mul_add(factor[lane], addend[lane]));
            load_first(from: *const $item, lanes: usize) -> Self =
                std::array::from_fn(|lane| if lane < lanes { from.add(lane).read() } else { 0.0 });
            store_first(self: Self, to: *mut $item, lanes: usize) -> () = to.copy_from(self.as_ptr(), lanes);
        }
    };
}

portable!(f32, 4);
portable!(f64, 2);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Block, Vector, multiply};

    /// Ones in the first 32-bit words.
    #[inline(always)]
    unsafe fn first_words(count: usize) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }

    #[inline(always)]
    fn first_bits(count: usize) -> u16 {
        ((1u32 << count) - 1) as u16
    }

    vector! {
        __m256, f32, "avx2,fma";
        splat(value: f32) -> Self = _mm256_set1_ps(value);
        add(self: Self, other: Self) -> Self = _mm256_add_ps(self, other);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm256_fmadd_ps(self, factor, addend);
        load_first(from: *const f32, lanes: usize) -> Self = _mm256_maskload_ps(from, first_words(lanes));
        store_first(self: Self, to: *mut f32, lanes: usize) -> () = _mm256_maskstore_ps(to, first_words(lanes), self);
    }

    vector! {
        __m256d, f64, "avx2,fma";
        splat(value: f64) -> Self = _mm256_set1_pd(value);
        add(self: Self, other: Self) -> Self = _mm256_add_pd(self, other);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm256_fmadd_pd(self, factor, addend);
        load_first(from: *const f64, lanes: usize) -> Self = _mm256_maskload_pd(from, first_words(2 * lanes));
        store_first(self: Self, to: *mut f64, lanes: usize) -> () =
            _mm256_maskstore_pd(to, first_words(2 * lanes), self);
    }

    vector! {
        __m512, f32, "avx512f";
        splat(value: f32) -> Self = _mm512_set1_ps(value);
        add(self: Self, other: Self) -> Self = _mm512_add_ps(self, other);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm512_fmadd_ps(self, factor, addend);
        load_first(from: *const f32, lanes: usize) -> Self = _mm512_maskz_loadu_ps(first_bits(lanes), from);
        store_first(self: Self, to: *mut f32, lanes: usize) -> () = _mm512_mask_storeu_ps(to, first_bits(lanes), self);
    }

    vector! {
        __m512d, f64, "avx512f";
        splat(value: f64) -> Self = _mm512_set1_pd(value);
        add(self: Self, other: Self) -> Self = _mm512_add_pd(self, other);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm512_fmadd_pd(self, factor, addend);
        load_first(from: *const f64, lanes: usize) -> Self = _mm512_maskz_loadu_pd(first_bits(lanes) as u8, from);
        store_first(self: Self, to: *mut f64, lanes: usize) -> () =
            _mm512_mask_storeu_pd(to, first_bits(lanes) as u8, self);
    }
}
