//! Decides what a product packs, and how its output is cut. None of it changes the result.

use std::ops::Range;

use super::tile::{Kernels, TILE_ROWS};
use crate::cpu::copy::Grid;
use crate::cpu::team::{Team, share_start};
use crate::cpu::tensor::Tensor;
use crate::{Class, DType, Simd};

/// The terms of one chain.
pub const PIECE: usize = 1024;

/// The packed block of the right operand: half of a small second cache.
const RIGHT_BYTES: usize = 256 << 10;
/// The rows of the left operand that pass each block. They stay in the last cache.
const LEFT_BYTES: usize = 2 << 20;
/// The piece of each row that a thin product reads at a time.
const SWEEP_BYTES: usize = 4 << 10;
/// The most rows and columns of a part whose sums wait in scratch memory.
const STAGE_SIDE: usize = 516;
/// An operand that spans no more than this stays near the core however it lies.
const COMPACT_BYTES: usize = 32 << 10;
/// Enough parts to even out the threads.
const PARTS_PER_THREAD: usize = 4;
/// Narrower parts do not repay packing the left operand again for each.
const WIDE_PART: usize = 384;
/// The rows that are converted at a time.
pub const SPARE_ROWS: usize = 16;

/// A batch of matrices.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub first: Grid,
    batch_pitch: usize,
    pub dtype: DType,
}

impl Matrices {
    pub fn of(tensor: Tensor) -> Matrices {
        // A tensor without elements may have any strides.
        let pitch = |dim| if tensor.span_bytes == 0 { 0 } else { tensor.pitch(dim) };
        let first = Grid { start: tensor.start, row_pitch: pitch(1), column_pitch: pitch(2) };
        Matrices { first, batch_pitch: pitch(0), dtype: tensor.dtype }
    }

    pub fn matrix(&self, number: usize) -> Grid {
        Grid { start: self.first.start.add(number * self.batch_pitch), ..self.first }
    }

    fn transposed(self) -> Matrices {
        Matrices { first: self.first.transposed(), ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Product {
    pub class: Class,
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub left: Matrices,
    pub right: Matrices,
    pub addend: Option<Matrices>,
    pub output: Matrices,
}

impl Product {
    /// The same chains, since a product does not depend on the order of its two factors.
    fn transposed(&self) -> Product {
        let (left, right, output) = (self.right.transposed(), self.left.transposed(), self.output.transposed());
        Product { m: self.n, n: self.m, left, right, addend: self.addend.map(Matrices::transposed), output, ..*self }
    }

    /// Whether kernels can use the rows, of `n` elements, where they are.
    fn has_vectors(&self, matrices: &Matrices) -> bool {
        let Matrices { first, dtype, .. } = *matrices;
        dtype == self.class.dtype() && (self.n == 1 || first.column_pitch == dtype.size_bytes())
    }

    fn is_staged(&self) -> bool {
        let fuses = |addend: Matrices| addend.first.column_pitch == 0 || self.has_vectors(&addend);
        !(self.has_vectors(&self.output) && self.addend.is_none_or(fuses))
    }

    fn packs_left(&self) -> bool {
        let Matrices { first, dtype, .. } = self.left;
        let scattered = first.column_pitch > 32 && first.column_pitch * (self.k.min(PIECE) / 4) > COMPACT_BYTES;
        dtype != self.class.dtype() || scattered
    }

    /// A rough guess for one matrix.
    fn cycles(&self, lanes: usize) -> f64 {
        let [m, k, n] = [self.m, self.k, self.n].map(|size| size as f64);
        let rearranging = |needed: bool, elements: f64| if needed { 0.4 * elements } else { 0.0 };
        // A term waits for the one before it, however few chains there are.
        let arithmetic = k * (m * self.n.div_ceil(lanes) as f64 * (lanes as f64 / 16.0).max(0.5)).max(4.0);
        arithmetic
            + rearranging(self.packs_left(), m * k)
            + rearranging(!self.has_vectors(&self.right), k * n)
            + rearranging(self.is_staged(), 2.0 * m * n)
            + m * n / 8.0
    }
}

/// The outputs that one thread computes together.
pub struct Part {
    pub matrix: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

pub struct Plan {
    pub product: Product,
    pub level: Simd,
    pub kernels: &'static Kernels,
    pub threads: usize,
    /// Of the class's dtype.
    pub size_bytes: usize,
    /// The columns of a block of the right operand, in whole panels.
    pub block_width: usize,
    /// Whether the right operand is read where it lies, a few whole rows at a time, while the chains wait in memory.
    pub sweeps: bool,
    /// The room for a row of the left operand, if it is packed.
    pub left_pitch: Option<usize>,
    /// The pitch of a row in a packed panel, if the right operand is packed.
    pub right_pitch: Option<usize>,
    /// The pitch of a row of sums, if they cannot go straight to the output.
    pub stage_pitch: Option<usize>,
    /// The bytes for the left operand, the right one, the sums, and each of two spare areas.
    pub areas: [usize; 4],
    bands: usize,
    strips: usize,
}

impl Plan {
    pub fn new(team: &Team, product: Product) -> Plan {
        let (level, size_bytes) = (team.simd(), product.class.dtype().size_bytes());
        let kernels = Kernels::of(level, product.class);
        let [own, other] = [product, product.transposed()].map(|product| (product.cycles(kernels.lanes), product));
        let (cycles, product) = if other.0 < own.0 { other } else { own };
        let Product { batch, m, k, n, .. } = product;
        let threads = team.threads_for((cycles * batch as f64) as usize);

        let (terms, panel_width) = (k.clamp(1, PIECE), kernels.panel_width);
        let (tiles, panels) = (m.div_ceil(TILE_ROWS), n.div_ceil(panel_width));
        let (staged, packs_left) = (product.is_staged(), product.packs_left());
        let most_rows = (LEFT_BYTES / (terms.max(64) * size_bytes)).min(if staged { STAGE_SIDE } else { usize::MAX });
        let mut bands = tiles.div_ceil(most_rows.div_ceil(TILE_ROWS));
        let mut strips = if staged { panels.div_ceil(STAGE_SIDE / panel_width) } else { 1 };
        if threads > 1 {
            let wished = threads * PARTS_PER_THREAD;
            let least_width = if packs_left && k > PIECE { WIDE_PART } else { panel_width };
            strips = strips.max(wished.div_ceil(batch * bands).min(n / least_width));
            while batch * bands * strips < wished && batch * bands * strips % threads != 0 && bands < tiles {
                bands += 1;
            }
        }
        let (height, width) = (tiles.div_ceil(bands) * TILE_ROWS, panels.div_ceil(strips) * panel_width);

        let compact = product.right.first.row_pitch * (terms - 1) <= COMPACT_BYTES;
        let packs_right = !product.has_vectors(&product.right) || m > TILE_ROWS && !compact;
        let sweeps = !packs_right && !compact && panels > 1;
        let row_bytes = if sweeps { SWEEP_BYTES } else { RIGHT_BYTES / terms };
        let block_panels = (row_bytes / (panel_width * size_bytes)).clamp(1, width / panel_width);
        // An odd number of cache lines spreads the rows over the cache's sets.
        let padded = |elements: usize| ((elements * size_bytes).div_ceil(64) | 1) * 64;
        let left_pitch = packs_left.then(|| padded(terms));
        let right_pitch = packs_right.then(|| n.next_multiple_of(kernels.lanes).min(panel_width) * size_bytes);
        let stage_pitch = staged.then(|| padded(width));
        let [left, right, stage] = [left_pitch, right_pitch, stage_pitch].map(Option::unwrap_or_default);
        let chains = if m <= TILE_ROWS { m * block_panels * panel_width * size_bytes } else { 0 };
        let spare = (SPARE_ROWS * left.max(stage)).max(right * terms).max(chains);
        let areas = [left * height, right * terms * block_panels, stage * height, spare];
        let (areas, block_width) = (areas.map(|bytes| bytes.next_multiple_of(64)), block_panels * panel_width);
        Plan {
            product,
            level,
            kernels,
            threads,
            size_bytes,
            block_width,
            sweeps,
            left_pitch,
            right_pitch,
            stage_pitch,
            areas,
            bands,
            strips,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.areas.iter().sum::<usize>() + self.areas[3]
    }

    pub fn parts(&self) -> usize {
        self.product.batch * self.bands * self.strips
    }

    /// Neighbours have the same rows if they can.
    pub fn part(&self, number: usize) -> Part {
        let cut = |size: usize, unit: usize, parts: usize, number: usize| match parts {
            1 => 0..size,
            _ => {
                let start = |number| (share_start(size.div_ceil(unit), parts, number) * unit).min(size);
                start(number)..start(number + 1)
            }
        };
        let (band, strip) = (number / self.strips, number % self.strips);
        Part {
            matrix: band / self.bands,
            rows: cut(self.product.m, TILE_ROWS, self.bands, band % self.bands),
            columns: cut(self.product.n, self.kernels.panel_width, self.strips, strip),
        }
    }
}
