//! The chains of one row times many contiguous columns. Each element is used once, so packing it would double the time.

use crate::cpu::copy::Grid;
use crate::{DType, Simd};

/// The columns of a group, and the terms that it takes at a time: a cache line of each.
pub const DOTS_SIDE: usize = 16;

/// Runs the chains of `columns` columns, at least a group, over `terms` terms, a multiple of the side.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub struct Dots {
    pub left: Grid,
    pub right: Grid,
    pub terms: usize,
    pub columns: usize,
    pub chains: *mut f32,
}

/// `None` where there is no such kernel.
pub fn dots(level: Simd, dtype: DType) -> Option<unsafe fn(&Dots)> {
    match (level, dtype) {
        #[cfg(target_arch = "x86_64")]
        (Simd::Avx2 | Simd::Avx512, DType::F32) => Some(with_avx2),
        _ => None,
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn with_avx2(&Dots { left, right, terms, columns, chains }: &Dots) {
    use std::arch::x86_64::*;

    use crate::cpu::copy::four_rows;
    use crate::simd::prefetch_far;

    // Columns are often a page apart, and sixteen lines at one place in their pages do not fit in the first cache.
    const LAG: usize = 4 * DOTS_SIDE;
    let right = Grid { row_pitch: size_of::<f32>(), ..right };
    // The last group overlaps the one before it.
    for first in (0..columns).step_by(DOTS_SIDE).map(|first| first.min(columns - DOTS_SIDE)) {
        let mut sums = [_mm256_setzero_ps(); 2];
        // SAFETY: the group's columns and the terms are inside the grids, and there is a chain for each column.
        unsafe {
            for lead in (0..terms + LAG).step_by(DOTS_SIDE) {
                for (half, sum) in sums.iter_mut().enumerate() {
                    let Some(top) = lead.checked_sub(half * LAG).filter(|&top| top < terms) else { continue };
                    for next in (0..8).map(|column| first + DOTS_SIDE + 8 * half + column) {
                        prefetch_far(right.at::<f32>(top, next));
                    }
                    for term in [top, top + 4, top + 8, top + 12] {
                        for (step, row) in four_rows(right.from(term, first + 8 * half)).into_iter().enumerate() {
                            *sum = _mm256_fmadd_ps(_mm256_set1_ps(*left.at(0, term + step)), row, *sum);
                        }
                    }
                }
            }
            chains.add(first).cast::<[__m256; 2]>().write_unaligned(sums);
        }
    }
}
