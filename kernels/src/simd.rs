//! Instruction sets, picked at run time.

use fearless_simd::Level;

/// An instruction set that the kernels are compiled for. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Simd {
    /// What every processor of the target has: SSE2 on x86-64, NEON on 64-bit Arm, else scalar code.
    Portable,
    /// AVX2 with FMA and F16C: from Haswell and Zen.
    Avx2,
    /// AVX-512 as in Ice Lake and Zen 4. Earlier processors with AVX-512 get AVX2.
    Avx512,
}

impl Simd {
    /// The fastest level that this processor has.
    #[inline]
    pub fn best() -> Simd {
        match Level::new() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => Simd::Avx512,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => Simd::Avx2,
            _ => Simd::Portable,
        }
    }

    /// Every level that this processor has, slowest first.
    pub fn available() -> Vec<Simd> {
        [Simd::Portable, Simd::Avx2, Simd::Avx512].into_iter().filter(|&level| level <= Simd::best()).collect()
    }

    /// Runs `kernel` at this level, or at the best one below it that the processor has.
    #[inline(always)]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        {
            if let (Simd::Avx512, Some(simd)) = (self, level.as_avx512()) {
                return kernel.run(simd);
            }
            if let (Simd::Avx512 | Simd::Avx2, Some(simd)) = (self, level.as_avx2()) {
                return kernel.run(simd);
            }
            kernel.run(level.as_sse2().expect("SSE2 is part of x86-64"))
        }
        #[cfg(not(target_arch = "x86_64"))]
        fearless_simd::dispatch!(level, simd => kernel.run(simd))
    }
}

/// Work that is compiled once for each level.
pub(crate) trait Kernel {
    type Output;

    /// Does the work. Vector code must be inlined into a call of `simd.vectorize`, which enables the instructions.
    fn run<S: fearless_simd::Simd>(self, simd: S) -> Self::Output;
}

/// Asks for a cache line early. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The same, but only as far as the second cache, which has room for more lines and can wait for more at once.
#[inline(always)]
pub(crate) fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
