//! The innermost loops: a tile of outputs stays in registers while its chains run.

use std::hint::black_box;

use crate::cpu::copy::Grid;
use crate::cpu::tensor::Pointer;
use crate::cpu::vector::Vector;
use crate::math::Real;
use crate::simd::prefetch;
use crate::{Class, Simd};

pub const TILE_ROWS: usize = 6;
/// Chains of this length leave time to fetch their outputs.
const LONG_CHAIN: usize = 48;

/// Some terms of the chains of a rectangle of outputs. All grids hold the class's dtype, and the elements of a row
/// adjoin unless it says otherwise.
#[derive(Clone, Copy)]
pub struct Block {
    /// The rows of the first tile, with any pitches.
    pub left: Grid,
    pub tile_pitch: usize,
    /// The first panel, which is as wide as a full tile.
    pub right: Grid,
    pub panel_pitch: usize,
    pub terms: usize,
    /// The chains so far, if they do not start here.
    pub chains: Option<Grid>,
    /// Whether the output holds the sum of earlier pieces.
    pub accumulates: bool,
    /// A row may also be one value repeated.
    pub addend: Option<Grid>,
    pub output: Grid,
}

/// Computes `count` columns from a row and a column on. They are whole tiles, each in its own panel, or else one
/// vector or less.
type Kernel = unsafe fn(&Block, usize, usize, usize);

/// The kernels of one level and class.
pub struct Kernels {
    pub lanes: usize,
    /// The columns of a full tile.
    pub panel_width: usize,
    /// For 1, 2, 4 and 6 rows: one vector or less, two vectors, and a full tile.
    by_shape: [[Kernel; 3]; 4],
}

impl Kernels {
    pub fn of(level: Simd, class: Class) -> &'static Kernels {
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
        // Tiles take three quarters of the registers.
        const PORTABLE: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
        macro_rules! kernels {
            ($vector:ty, $full:expr $(, $features:literal)?) => {{
                $(#[target_feature(enable = $features)])?
                unsafe fn kernel<const ROWS: usize, const VECTORS: usize>(
                    block: &Block,
                    row: usize,
                    column: usize,
                    count: usize,
                ) {
                    // SAFETY: the caller's promise.
                    unsafe { multiply::<$vector, ROWS, VECTORS>(block, row, column, count) }
                }
                const fn widths<const ROWS: usize>() -> [Kernel; 3] {
                    [kernel::<ROWS, 1>, kernel::<ROWS, 2>, kernel::<ROWS, $full>]
                }
                const {
                    let (lanes, by_shape) =
                        (<$vector>::LANES, [widths::<1>(), widths::<2>(), widths::<4>(), widths::<TILE_ROWS>()]);
                    &Kernels { lanes, panel_width: $full * lanes, by_shape }
                }
            }};
        }
        match (level, class) {
            #[cfg(target_arch = "x86_64")]
            (Simd::Avx512, Class::F32) => kernels!(__m512, 4, "avx512f"),
            #[cfg(target_arch = "x86_64")]
            (Simd::Avx512, _) => kernels!(__m512d, 4, "avx512f"),
            #[cfg(target_arch = "x86_64")]
            (Simd::Avx2, Class::F32) => kernels!(__m256, 2, "avx2,fma"),
            #[cfg(target_arch = "x86_64")]
            (Simd::Avx2, _) => kernels!(__m256d, 2, "avx2,fma"),
            (_, Class::F32) => kernels!([f32; 4], PORTABLE),
            _ => kernels!([f64; 2], PORTABLE),
        }
    }

    /// # Safety
    /// The processor has the level, the block's grids have these sizes, and no other thread uses its output.
    pub unsafe fn run(&self, block: &Block, rows: usize, columns: usize) {
        let panels = columns >> self.panel_width.ilog2();
        let (whole, size_bytes) = (panels * self.panel_width, block.output.column_pitch);
        let mut row = 0;
        while row < rows {
            let shape = (rows - row).min(TILE_ROWS) / 2;
            let [single, double, full] = self.by_shape[shape];
            if whole > 0 {
                // SAFETY: whole tiles inside the block.
                unsafe { full(block, row, 0, whole) };
            }
            let mut column = whole;
            while column < columns {
                let start = block.right.start.add(panels * block.panel_pitch + (column - whole) * size_bytes);
                let (kernel, count) = match columns - column {
                    rest if rest >= 2 * self.lanes => (double, 2 * self.lanes),
                    rest => (single, rest.min(self.lanes)),
                };
                // SAFETY: columns of the last panel.
                unsafe { kernel(&Block { right: Grid { start, ..block.right }, ..*block }, row, column, count) };
                column += count;
            }
            row += (2 * shape).max(1);
        }
    }
}

/// See [`Kernel`]. The block's `right` starts at the first column.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(
    block: &Block,
    top: usize,
    first: usize,
    count: usize,
) {
    let left = Grid { start: block.left.start.add(top / TILE_ROWS * block.tile_pitch), ..block.left };
    // Hidden, or the compiler would find each row from the one before, which takes as long as the arithmetic.
    let lefts: [Pointer; ROWS] = black_box(std::array::from_fn(|row| left.from(top % TILE_ROWS + row, 0).start));
    let (mut column, mut panel) = (first, block.right);
    while column < first + count {
        let output = block.output.from(top, column);
        // SAFETY: the tile's rows and columns, and the block's terms, which the caller vouches for.
        unsafe {
            let mut sums = [[V::splat(V::Item::ZERO); VECTORS]; ROWS];
            if let Some(chains) = &block.chains {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] = V::load_part::<VECTORS>(chains.at(top + row, column), vector, count);
                    }
                }
            }
            if block.terms >= LONG_CHAIN {
                for row in 0..ROWS {
                    for line in 0..(VECTORS * size_of::<V>()).div_ceil(64) {
                        prefetch(output.at::<u8>(row, 0).wrapping_add(64 * line));
                    }
                }
            }

            let (mut along, mut right) = (0, panel.start);
            for _ in 0..block.terms {
                let mut factors = [V::splat(V::Item::ZERO); VECTORS];
                for vector in 0..VECTORS {
                    factors[vector] = V::load_part::<VECTORS>(right.cast(), vector, count);
                }
                for row in 0..ROWS {
                    let factor = V::splat(lefts[row].add(along).cast::<V::Item>().read());
                    for vector in 0..VECTORS {
                        sums[row][vector] = factor.fma(factors[vector], sums[row][vector]);
                    }
                }
                (along, right) = (along + left.column_pitch, right.add(panel.row_pitch));
            }

            if block.accumulates {
                add_rows(&mut sums, output, count);
            }
            match block.addend.map(|addend| addend.from(top, column)) {
                Some(addend) if addend.column_pitch == 0 => {
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            sums[row][vector] = sums[row][vector].add(V::splat(addend.at::<V::Item>(row, 0).read()));
                        }
                    }
                }
                Some(addend) => add_rows(&mut sums, addend, count),
                None => {}
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector].store_part::<VECTORS>(output.at(row, 0), vector, count);
                }
            }
        }
        column += VECTORS * V::LANES;
        panel.start = panel.start.add(block.panel_pitch);
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_rows<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    grid: Grid,
    count: usize,
) {
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            // SAFETY: the caller's grid has the tile's size.
            sums[row][vector] =
                unsafe { sums[row][vector].add(V::load_part::<VECTORS>(grid.at(row, 0), vector, count)) };
        }
    }
}
