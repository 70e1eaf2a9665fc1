//! The vectors of each instruction set, for the loops that keep many values in registers.

use std::ops::{Add, Div, Mul, Sub};

use crate::math::Real;

/// All methods need the processor to have the vector's level. Pointers must reach the lanes that are asked for.
pub trait Vector: Copy {
    type Item: Real;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Item>();

    unsafe fn splat(value: Self::Item) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    unsafe fn sqrt(self) -> Self;
    unsafe fn fma(self, factor: Self, addend: Self) -> Self;
    /// The other lanes are 0.
    unsafe fn load_first(from: *const Self::Item, lanes: usize) -> Self;
    unsafe fn store_first(self, to: *mut Self::Item, lanes: usize);

    /// Vector `number` of a group of `VECTORS`. A group of one has only `lanes` elements.
    #[inline(always)]
    unsafe fn load_part<const VECTORS: usize>(group: *const Self::Item, number: usize, lanes: usize) -> Self {
        // SAFETY: the caller has the group.
        unsafe {
            if VECTORS == 1 {
                Self::load_first(group, lanes)
            } else {
                group.cast::<Self>().add(number).read_unaligned()
            }
        }
    }

    /// Likewise.
    #[inline(always)]
    unsafe fn store_part<const VECTORS: usize>(self, group: *mut Self::Item, number: usize, lanes: usize) {
        // SAFETY: the caller has the group.
        unsafe {
            if VECTORS == 1 && lanes < Self::LANES {
                self.store_first(group, lanes);
            } else {
                group.cast::<Self>().add(number).write_unaligned(self);
            }
        }
    }
}

macro_rules! vector {
    (
        $vector:ty, $item:ty, [$($operator:ident $function:expr),*];
        $($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*
    ) => {
        #[allow(unused_unsafe)]
        impl Vector for $vector {
            type Item = $item;

            $(
                #[inline(always)]
                unsafe fn $operator(self, other: Self) -> Self {
                    // SAFETY: the rules of `Vector`.
                    unsafe { $function(self, other) }
                }
            )*
            $(
                #[inline(always)]
                unsafe fn $name($($argument: $type),*) -> $result {
                    // SAFETY: the rules of `Vector`.
                    unsafe { $body }
                }
            )*
        }
    };
}

#[inline(always)]
fn lanewise<T: Copy, const LANES: usize>(op: impl Fn(T, T) -> T) -> impl Fn([T; LANES], [T; LANES]) -> [T; LANES] {
    move |a, b| std::array::from_fn(|lane| op(a[lane], b[lane]))
}

macro_rules! portable {
    ($item:ty, $lanes:literal) => {
        vector! {
            [$item; $lanes], $item,
            [add lanewise(Add::add), sub lanewise(Sub::sub), mul lanewise(Mul::mul), div lanewise(Div::div)];
            splat(value: $item) -> Self = [value; $lanes];
            sqrt(self: Self) -> Self = self.map(<$item>::sqrt);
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

    use super::Vector;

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
        __m256, f32, [add _mm256_add_ps, sub _mm256_sub_ps, mul _mm256_mul_ps, div _mm256_div_ps];
        splat(value: f32) -> Self = _mm256_set1_ps(value);
        sqrt(self: Self) -> Self = _mm256_sqrt_ps(self);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm256_fmadd_ps(self, factor, addend);
        load_first(from: *const f32, lanes: usize) -> Self = _mm256_maskload_ps(from, first_words(lanes));
        store_first(self: Self, to: *mut f32, lanes: usize) -> () = _mm256_maskstore_ps(to, first_words(lanes), self);
    }

    vector! {
        __m256d, f64, [add _mm256_add_pd, sub _mm256_sub_pd, mul _mm256_mul_pd, div _mm256_div_pd];
        splat(value: f64) -> Self = _mm256_set1_pd(value);
        sqrt(self: Self) -> Self = _mm256_sqrt_pd(self);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm256_fmadd_pd(self, factor, addend);
        load_first(from: *const f64, lanes: usize) -> Self = _mm256_maskload_pd(from, first_words(2 * lanes));
        store_first(self: Self, to: *mut f64, lanes: usize) -> () =
            _mm256_maskstore_pd(to, first_words(2 * lanes), self);
    }

    vector! {
        __m512, f32, [add _mm512_add_ps, sub _mm512_sub_ps, mul _mm512_mul_ps, div _mm512_div_ps];
        splat(value: f32) -> Self = _mm512_set1_ps(value);
        sqrt(self: Self) -> Self = _mm512_sqrt_ps(self);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm512_fmadd_ps(self, factor, addend);
        load_first(from: *const f32, lanes: usize) -> Self = _mm512_maskz_loadu_ps(first_bits(lanes), from);
        store_first(self: Self, to: *mut f32, lanes: usize) -> () = _mm512_mask_storeu_ps(to, first_bits(lanes), self);
    }

    vector! {
        __m512d, f64, [add _mm512_add_pd, sub _mm512_sub_pd, mul _mm512_mul_pd, div _mm512_div_pd];
        splat(value: f64) -> Self = _mm512_set1_pd(value);
        sqrt(self: Self) -> Self = _mm512_sqrt_pd(self);
        fma(self: Self, factor: Self, addend: Self) -> Self = _mm512_fmadd_pd(self, factor, addend);
        load_first(from: *const f64, lanes: usize) -> Self = _mm512_maskz_loadu_pd(first_bits(lanes) as u8, from);
        store_first(self: Self, to: *mut f64, lanes: usize) -> () =
            _mm512_mask_storeu_pd(to, first_bits(lanes) as u8, self);
    }
}
