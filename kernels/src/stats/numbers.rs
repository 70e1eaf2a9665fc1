use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8, i32x16, mask32x16, u8x64, u32x16};

use super::sums::Sums;

/// A 512-bit vector of values, in a type that keeps their order.
pub trait Numbers<S: Simd>: SimdBase<S, Element: Into<f64>, ByteVector = u8x64<S>> {
    /// No finite value is beyond these. For floats, they are the infinities.
    const BOTTOM: Self::Element;
    const TOP: Self::Element;

    fn add_to(self, sums: &mut Sums<S>, careful: bool);

    /// For each word, the mask of the value that it belongs to.
    fn word_mask(mask: Self::Mask) -> mask32x16<S>;
}

impl<S: Simd> Numbers<S> for f32x16<S> {
    const BOTTOM: f32 = f32::NEG_INFINITY;
    const TOP: f32 = f32::INFINITY;

    #[inline(always)]
    fn add_to(self, sums: &mut Sums<S>, careful: bool) {
        if careful { sums.add_widened(self) } else { sums.add_single(self) }
    }

    #[inline(always)]
    fn word_mask(mask: mask32x16<S>) -> mask32x16<S> {
        mask
    }
}

impl<S: Simd> Numbers<S> for f64x8<S> {
    const BOTTOM: f64 = f64::NEG_INFINITY;
    const TOP: f64 = f64::INFINITY;

    #[inline(always)]
    fn add_to(self, sums: &mut Sums<S>, _: bool) {
        sums.add_double(self);
    }

    #[inline(always)]
    fn word_mask(mask: Self::Mask) -> mask32x16<S> {
        mask.to_vector().bitcast::<i32x16<S>>().simd_lt(0)
    }
}

macro_rules! integer_numbers {
    ($($vector:ident of $integer:ident),*) => {$(
        impl<S: Simd> Numbers<S> for $vector<S> {
            const BOTTOM: $integer = $integer::MIN;
            const TOP: $integer = $integer::MAX;

            #[inline(always)]
            fn add_to(self, sums: &mut Sums<S>, careful: bool) {
                self.to_float::<f32x16<S>>().add_to(sums, careful);
            }

            #[inline(always)]
            fn word_mask(mask: mask32x16<S>) -> mask32x16<S> {
                mask
            }
        }
    )*};
}

integer_numbers!(i32x16 of i32, u32x16 of u32);
