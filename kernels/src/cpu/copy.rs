//! Copies a rectangle of elements between any two arrangements.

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
                // The last squares overlap those before them.
                for column in (0..columns.div_ceil(8)).map(|square| (square * 8).min(columns - 8)) {
                    for row in (0..rows.div_ceil(8)).map(|square| (square * 8).min(rows - 8)) {
                        transpose_square::<T>(level, to.from(row, column), from.from(row, column));
                    }
                }
            } else {
                one_by_one::<T>(transfer);
            }
        }
    }
}

/// Short rows go in pieces of a fixed size, which saves a call.
#[inline(always)]
unsafe fn copy_row<T>(to: *mut T, from: *const T, count: usize) {
    let (to, from, bytes) = (to.cast::<u8>(), from.cast::<u8>(), count * size_of::<T>());
    // SAFETY: the rows have `bytes` bytes and are apart, and the last piece ends where they do.
    unsafe {
        if !(32..=512).contains(&bytes) {
            return to.copy_from_nonoverlapping(from, bytes);
        }
        let mut done = 0;
        while done < bytes {
            let at = done.min(bytes - 32);
            to.add(at).copy_from_nonoverlapping(from.add(at), 32);
            done += 32;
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
        use std::arch::x86_64::*;
        for top in [0, 4] {
            // SAFETY: the level has AVX, and loads and stores stay inside the square.
            unsafe {
                let a = _mm256_loadu2_m128(from.at(top, 4), from.at(top, 0));
                let b = _mm256_loadu2_m128(from.at(top, 5), from.at(top, 1));
                let c = _mm256_loadu2_m128(from.at(top, 6), from.at(top, 2));
                let d = _mm256_loadu2_m128(from.at(top, 7), from.at(top, 3));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                _mm256_storeu_ps(to.at(top, 0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(to.at(top + 1, 0), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                _mm256_storeu_ps(to.at(top + 2, 0), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(to.at(top + 3, 0), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
            }
        }
        return;
    }
    let _ = level;
    let (to, from) = (Grid { column_pitch: size_of::<T>(), ..to }, Grid { row_pitch: size_of::<T>(), ..from });
    // SAFETY: the caller's square.
    unsafe { one_by_one::<T>(Transfer { to, from, rows: 8, columns: 8 }) }
}
