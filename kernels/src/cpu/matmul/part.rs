//! Computes one part of a product: packs its operands, runs the tiles, and delivers the sums.

use super::dots::{DOTS_SIDE, Dots, dots};
use super::panels::{Panels, cutter};
use super::plan::{PIECE, Part, Plan, SPARE_ROWS};
use super::tile::{Block, TILE_ROWS};
use crate::Binary;
use crate::DType;
use crate::cpu::convert::{narrow, widen};
use crate::cpu::copy::{Grid, Transfer, copier};
use crate::cpu::loops::{Buffers, Loop, binary};
use crate::cpu::tensor::Pointer;

/// The rows of the right operand that a thin product reads side by side.
const SWEEP_TERMS: usize = 8;

/// One thread's state.
pub struct Worker<'a> {
    plan: &'a Plan,
    left: Pointer,
    right: Pointer,
    stage: Pointer,
    spares: [Pointer; 2],
    /// Where the rows in `left` came from, and how many rows and terms they are.
    packed: (Pointer, usize, usize),
}

impl<'a> Worker<'a> {
    pub fn new(plan: &'a Plan, scratch: *mut u8) -> Worker<'a> {
        let mut next = Pointer(scratch);
        let [left, right, stage, spare] = plan.areas.map(|bytes| {
            let start = next;
            next = next.add(bytes);
            start
        });
        Worker { plan, left, right, stage, spares: [spare, next], packed: (Pointer::NULL, 0, 0) }
    }

    /// # Safety
    /// The plan's operands are checked, the scratch memory has the plan's size, and no other thread uses it or the
    /// part's outputs.
    pub unsafe fn compute(&mut self, Part { matrix, rows, columns }: Part) {
        let Plan { product, block_width, stage_pitch, .. } = self.plan;
        let (height, width) = (rows.len(), columns.len());
        let output = product.output.matrix(matrix).from(rows.start, columns.start);
        let addend = product.addend.map(|addend| addend.matrix(matrix).from(rows.start, columns.start));
        let sums =
            stage_pitch.map_or(self.dense(output.start, output.row_pitch), |pitch| self.dense(self.stage, pitch));
        // SAFETY: all grids are cut to the part and to k, and the plan has made room for the largest.
        unsafe {
            for first in (0..product.k.max(1)).step_by(PIECE) {
                let terms = (product.k - first).min(PIECE);
                let left = product.left.matrix(matrix).from(rows.start, first);
                let (left, tile_pitch) = self.pack_left(left, height, terms);
                let addend = addend.filter(|_| stage_pitch.is_none() && first + terms == product.k);
                let mut column = 0;
                while column < width {
                    let count = (width - column).min(*block_width);
                    let right = product.right.matrix(matrix).from(first, columns.start + column);
                    let (done, chains) = self.start_dots(left, right, terms, count);
                    let (left, terms) = (left.from(0, done), terms - done);
                    let (right, panel_pitch) = self.pack_right(right.from(done, 0), terms, count);
                    let (addend, output) = (addend.map(|addend| addend.from(0, column)), sums.from(0, column));
                    let accumulates = first > 0;
                    let block =
                        Block { left, tile_pitch, right, panel_pitch, terms, chains, accumulates, addend, output };
                    self.run(&block, height, count);
                    column += count;
                }
            }
            if stage_pitch.is_some() {
                self.deliver(sums, addend, output, height, width);
            }
        }
    }

    fn dense(&self, start: Pointer, row_pitch: usize) -> Grid {
        Grid { start, row_pitch, column_pitch: self.plan.size_bytes }
    }

    /// Gives how many terms it has taken, and where their chains are. Tiles do the rest.
    unsafe fn start_dots(&self, left: Grid, right: Grid, terms: usize, columns: usize) -> (usize, Option<Grid>) {
        let Plan { level, product, right_pitch, size_bytes, .. } = self.plan;
        let fits = product.m == 1 && right.row_pitch == *size_bytes && terms.min(columns) >= DOTS_SIDE;
        let Some(run) = dots(*level, product.right.dtype).filter(|_| fits && right_pitch.is_some()) else {
            return (0, None);
        };
        let (terms, chains) = (terms - terms % DOTS_SIDE, self.spares[0]);
        // SAFETY: the caller's grids. The spare area has room for one row of a block.
        unsafe { run(&Dots { left, right, terms, columns, chains: chains.cast() }) };
        (terms, Some(self.dense(chains, 0)))
    }

    unsafe fn run(&self, block: &Block, rows: usize, columns: usize) {
        let kernels = self.plan.kernels;
        let (mut rest, chains) = (*block, self.dense(self.spares[0], columns * self.plan.size_bytes));
        // SAFETY: the caller's block, in order of its terms. The plan has made room for the chains.
        unsafe {
            while self.plan.sweeps && rest.terms > SWEEP_TERMS {
                let some = Block { terms: SWEEP_TERMS, accumulates: false, addend: None, output: chains, ..rest };
                kernels.run(&some, rows, columns);
                (rest.left, rest.right) = (rest.left.from(0, SWEEP_TERMS), rest.right.from(SWEEP_TERMS, 0));
                (rest.terms, rest.chains) = (rest.terms - SWEEP_TERMS, Some(chains));
            }
            kernels.run(&rest, rows, columns);
        }
    }

    /// Gives the rows of the first tile, and the distance to the next.
    unsafe fn pack_left(&mut self, from: Grid, rows: usize, terms: usize) -> (Grid, usize) {
        let Some(pitch) = self.plan.left_pitch else { return (from, TILE_ROWS * from.row_pitch) };
        let (dtype, size_bytes) = (self.plan.product.left.dtype, self.plan.size_bytes);
        let is_new = std::mem::replace(&mut self.packed, (from.start, rows, terms)) != (from.start, rows, terms);
        if dtype.size_bytes() == size_bytes {
            let to = self.dense(self.left, TILE_ROWS * size_bytes);
            if is_new {
                // SAFETY: the caller's grid, and the area for it.
                unsafe {
                    self.pack_panels(dtype, Transfer { to, from: from.transposed(), rows: terms, columns: rows })
                };
            }
            return (to.transposed(), terms * to.row_pitch);
        }
        let to = self.dense(self.left, pitch);
        for top in (0..if is_new { rows } else { 0 }).step_by(SPARE_ROWS) {
            let (to, from, rows) = (to.from(top, 0), from.from(top, 0), SPARE_ROWS.min(rows - top));
            // SAFETY: rows of the caller's grid, and of the area for them.
            unsafe { self.widen(dtype, Transfer { to, from, rows, columns: terms }) };
        }
        (to, TILE_ROWS * pitch)
    }

    /// Gives the first panel, and the distance to the next.
    unsafe fn pack_right(&self, from: Grid, terms: usize, columns: usize) -> (Grid, usize) {
        let Plan { right_pitch, kernels, size_bytes, product, .. } = self.plan;
        let Some(pitch) = *right_pitch else { return (from, kernels.panel_width * size_bytes) };
        let to = self.dense(self.right, pitch);
        // SAFETY: the caller's grid, and the area for it.
        unsafe { self.pack_panels(product.right.dtype, Transfer { to, from, rows: terms, columns }) };
        (to, terms * pitch)
    }

    /// `to` is the first of as many panels as the columns need. They follow each other.
    unsafe fn pack_panels(&self, dtype: DType, Transfer { to, from, rows, columns }: Transfer) {
        let (width, mut whole) = (to.row_pitch / to.column_pitch, 0);
        // SAFETY: panels of the caller's grids.
        unsafe {
            if [dtype.size_bytes(), from.column_pitch] == [to.column_pitch; 2]
                && let Some(cut) = cutter(self.plan.level, to.row_pitch)
            {
                whole = columns / width;
                cut(&Panels { to: to.start, from, rows, count: whole });
            }
            for panel in whole..columns.div_ceil(width) {
                let (to, first) = (to.from(panel * rows, 0), panel * width);
                self.widen(
                    dtype,
                    Transfer { to, from: from.from(0, first), rows, columns: width.min(columns - first) },
                );
            }
        }
    }

    /// Copies into whole rows of scratch memory, in the class's dtype. A narrow one passes through a spare area.
    unsafe fn widen(&self, dtype: DType, transfer: Transfer) {
        let (Transfer { to, rows, .. }, level) = (transfer, self.plan.level);
        let copy = copier(level, dtype.size_bytes());
        // SAFETY: the caller's grids, and a spare area that has room for them.
        unsafe {
            let Some(convert) = widen(level, dtype) else { return copy(&transfer) };
            copy(&Transfer { to: halved(self.spares[0], to), ..transfer });
            self.apply(convert, to.start, [self.spares[0]; 2], rows * to.row_pitch);
        }
    }

    /// Adds the addend to the staged sums, and stores them in the output's dtype.
    unsafe fn deliver(&self, sums: Grid, addend: Option<Grid>, output: Grid, rows: usize, columns: usize) {
        let Plan { level, product, .. } = self.plan;
        let (dtype, [first, second]) = (product.output.dtype, self.spares);
        let add = binary(*level, Binary::Add, product.class, 0);
        for top in (0..rows).step_by(SPARE_ROWS) {
            let (rows, mut from) = (SPARE_ROWS.min(rows - top), sums.from(top, 0));
            // SAFETY: rows of the caller's grids. Each step writes to a spare area that it does not read.
            unsafe {
                if let Some((addend, add)) = addend.zip(add) {
                    let to = Grid { start: second, ..sums };
                    self.widen(dtype, Transfer { to, from: addend.from(top, 0), rows, columns });
                    self.apply(add, first, [from.start, second], rows * sums.row_pitch);
                    from.start = first;
                }
                if let Some(convert) = narrow(*level, dtype) {
                    self.apply(convert, second, [from.start; 2], rows * sums.row_pitch);
                    from = halved(second, sums);
                }
                copier(*level, dtype.size_bytes())(&Transfer { to: output.from(top, 0), from, rows, columns });
            }
        }
    }

    /// Runs over the rows' padding too, where any bytes will do.
    unsafe fn apply(&self, run: Loop, output: Pointer, [a, b]: [Pointer; 2], wide_bytes: usize) {
        // SAFETY: the caller's areas are apart, and have that many elements.
        unsafe { run(&Buffers { output, operands: [a, b, b], count: wide_bytes / self.plan.size_bytes }) }
    }
}

/// The same arrangement for a narrow dtype.
fn halved(start: Pointer, wide: Grid) -> Grid {
    Grid { start, row_pitch: wide.row_pitch / 2, column_pitch: wide.column_pitch / 2 }
}
