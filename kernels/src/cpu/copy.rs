//! Copies a rectangle of elements between any two arrangements.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::marker::PhantomData;

use super::routine::{Routine, compiled};
use super::tensor::Pointer;
use crate::Simd;

/// Elements in rows and columns. Pitches are in bytes, and 0 repeats.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub start: Pointer,
    pub row_pitch: usize,
    pub column_pitch: usize,
}

impl Grid {
    #[inline(always)]
    pub fn transposed(self) -> Grid {
        Grid { start: self.start, row_pitch: self.column_pitch, column_pitch: self.row_pitch }
    }

    /// The grid that starts at an element of this one.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Grid {
        Grid { start: self.start.add(row * self.row_pitch + column * self.column_pitch), ..self }
    }

    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.from(row, column).start.cast()
    }
}

/// Both grids hold `rows` by `columns` aligned elements, and share none.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub to: Grid,
    pub from: Grid,
    pub rows: usize,
    pub columns: usize,
}

pub type Copier = unsafe fn(&Transfer);

/// For elements of 1, 2, 4 or 8 bytes.
pub fn copier(level: Simd, size_bytes: usize) -> Copier {
    match size_bytes {
        1 => compiled::<CopyOf<u8>>(level),
        2 => compiled::<CopyOf<u16>>(level),
        4 => compiled::<CopyOf<u32>>(level),
        _ => compiled::<CopyOf<u64>>(level),
    }
}

struct CopyOf<T>(PhantomData<T>);

/// A shorter row costs more to start than to copy.
const SHORT_ROW: usize = 8;

impl<T: Copy> Routine for CopyOf<T> {
    type Arguments = Transfer;

    #[inline(always)]
    unsafe fn run(level: Simd, transfer: &Transfer) {
        let size = size_of::<T>();
        let Transfer { mut to, mut from, mut rows, mut columns } = *transfer;
        let downwards = if rows.min(columns) < SHORT_ROW { rows > columns } else { to.row_pitch < to.column_pitch };
        if downwards {
            (to, from, rows, columns) = (to.transposed(), from.transposed(), columns, rows);
        }
        let transfer = Transfer { to, from, rows, columns };
        // SAFETY: each branch touches only the elements of the grids, which the caller vouches for.
        unsafe {
            if to.column_pitch != size {
                one_by_one::<T>(transfer);
            } else if from.column_pitch == size {
                (0..rows).for_each(|row| copy_row::<T>(to.at(row, 0), from.at(row, 0), columns));
            } else if from.column_pitch == 0 {
                for row in 0..rows {
                    let (to, value) = (to.at::<T>(row, 0), from.at::<T>(row, 0).read());
                    (0..columns).for_each(|column| to.add(column).write(value));
                }
            } else if from.row_pitch == size && rows.min(columns) >= 8 {
                // Two by two squares use whole cache lines on both sides. The last ones overlap those before them.
                for left in (0..columns).step_by(16) {
                    for top in (0..rows).step_by(16) {
                        for (row, column) in [(top, left), (top + 8, left), (top, left + 8), (top + 8, left + 8)] {
                            if row < rows && column < columns {
                                let (row, column) = (row.min(rows - 8), column.min(columns - 8));
                                transpose_square::<T>(level, to.from(row, column), from.from(row, column));
                            }
                        }
                    }
                }
            } else {
                one_by_one::<T>(transfer);
            }
        }
    }
}

/// The rows of a tile go in pieces of a fixed size: a call, and the string instruction behind it, are slow to start.
#[inline(always)]
unsafe fn copy_row<T>(to: *mut T, from: *const T, count: usize) {
    #[inline(always)]
    unsafe fn in_pieces<const PIECE: usize>(to: *mut u8, from: *const u8, bytes: usize) {
        for at in (0..bytes).step_by(PIECE).map(|at| at.min(bytes - PIECE)) {
            // SAFETY: the last piece ends where the rows do.
            unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), PIECE) };
        }
    }
    let (to, from, bytes) = (to.cast::<u8>(), from.cast::<u8>(), count * size_of::<T>());
    // SAFETY: the rows have `bytes` bytes and are apart.
    unsafe {
        match bytes {
            32..128 => in_pieces::<32>(to, from, bytes),
            128..=8192 => in_pieces::<128>(to, from, bytes),
            _ => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}

#[inline(always)]
unsafe fn one_by_one<T: Copy>(Transfer { to, from, rows, columns }: Transfer) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: an element of each grid.
            unsafe { to.at::<T>(row, column).write(from.at::<T>(row, column).read()) };
        }
    }
}

/// Eight by eight elements, from contiguous columns to contiguous rows.
#[inline(always)]
unsafe fn transpose_square<T: Copy>(level: Simd, to: Grid, from: Grid) {
    #[cfg(target_arch = "x86_64")]
    if level >= Simd::Avx2 && size_of::<T>() == 4 {
        for top in [0, 4] {
            // SAFETY: the level has AVX, and loads and stores stay inside the square.
            unsafe {
                for (step, row) in four_rows(from.from(top, 0)).into_iter().enumerate() {
                    x86::_mm256_storeu_ps(to.at(top + step, 0), row);
                }
            }
        }
        return;
    }
    let _ = level;
    let (to, from) = (Grid { column_pitch: size_of::<T>(), ..to }, Grid { row_pitch: size_of::<T>(), ..from });
    // SAFETY: the caller's square.
    unsafe { one_by_one::<T>(Transfer { to, from, rows: 8, columns: 8 }) }
}

/// The first rows of eight contiguous columns of 4-byte elements.
///
/// # Safety
/// The processor has AVX, and the grid has those elements.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub unsafe fn four_rows(from: Grid) -> [x86::__m256; 4] {
    use x86::*;
    // SAFETY: the caller's promise.
    unsafe {
        let a = _mm256_loadu2_m128(from.at(0, 4), from.at(0, 0));
        let b = _mm256_loadu2_m128(from.at(0, 5), from.at(0, 1));
        let c = _mm256_loadu2_m128(from.at(0, 6), from.at(0, 2));
        let d = _mm256_loadu2_m128(from.at(0, 7), from.at(0, 3));
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    }
}
