//! Loops that are compiled once for each instruction set, and called through a pointer.

use crate::Simd;

/// Scalar code for the compiler to vectorise. Rust never reorders or fuses float arithmetic, so the bits stay.
pub trait Routine {
    type Arguments;

    /// Must be `#[inline(always)]`, like all that it calls in its loops. `level` is then a constant.
    ///
    /// # Safety
    /// The processor has `level`, and the arguments keep the rules of their type.
    unsafe fn run(level: Simd, arguments: &Self::Arguments);
}

/// The routine as compiled for a level, which the processor must have when it is called.
pub fn compiled<R: Routine>(level: Simd) -> unsafe fn(&R::Arguments) {
    macro_rules! version {
        ($level:ident $(, $features:literal)?) => {{
            $(#[target_feature(enable = $features)])?
            unsafe fn run<R: Routine>(arguments: &R::Arguments) {
                // SAFETY: the caller's promise.
                unsafe { R::run(Simd::$level, arguments) }
            }
            run::<R>
        }};
    }
    match level {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512 => version!(Avx512, "avx512f,avx512bw,avx512dq,avx512vl"),
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2 => version!(Avx2, "avx2,fma,f16c"),
        _ => version!(Portable),
    }
}
