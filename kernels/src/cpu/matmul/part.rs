//! Computes one part of a product: packs its operands, runs the tiles, and delivers the sums.

use super::PIECE;
use super::plan::{Part, Plan, SPARE_ROWS};
use super::tile::Block;
use crate::Binary;
use crate::DType;
use crate::cpu::convert::{narrow, widen};
use crate::cpu::copy::{Grid, Transfer, copier};
use crate::cpu::loops::{Buffers, Loop, binary};
use crate::cpu::tensor::Pointer;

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
        let Plan { product, kernels, block_width, stage_pitch, .. } = self.plan;
        let (height, width) = (rows.len(), columns.len());
        let output = product.output.matrix(matrix).from(rows.start, columns.start);
        let addend = product.addend.map(|addend| addend.matrix(matrix).from(rows.start, columns.start));
        let sums =
            stage_pitch.map_or(self.dense(output.start, output.row_pitch), |pitch| self.dense(self.stage, pitch));
        // SAFETY: all grids are cut to the part and to k, and the plan has made room for the largest.
        unsafe {
            for first in (0..product.k.max(1)).step_by(PIECE) {
                let terms = (product.k - first).min(PIECE);
                let left = self.pack_left(product.left.matrix(matrix).from(rows.start, first), height, terms);
                let addend = addend.filter(|_| stage_pitch.is_none() && first + terms == product.k);
                let mut column = 0;
                while column < width {
                    let count = (width - column).min(*block_width);
                    let right = product.right.matrix(matrix).from(first, columns.start + column);
                    let (right, panel_pitch) = self.pack_right(right, terms, count);
                    let (addend, output) = (addend.map(|addend| addend.from(0, column)), sums.from(0, column));
                    let accumulates = first > 0;
                    let block = Block { left, right, panel_pitch, terms, chains: None, accumulates, addend, output };
                    kernels.run(&block, height, count);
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

    unsafe fn pack_left(&mut self, from: Grid, rows: usize, terms: usize) -> Grid {
        let Some(pitch) = self.plan.left_pitch else { return from };
        let (to, dtype) = (self.dense(self.left, pitch), self.plan.product.left.dtype);
        if self.packed != (from.start, rows, terms) {
            self.packed = (from.start, rows, terms);
            let step = if dtype.size_bytes() == self.plan.size_bytes { rows } else { SPARE_ROWS };
            for top in (0..rows).step_by(step) {
                let (to, from, rows) = (to.from(top, 0), from.from(top, 0), step.min(rows - top));
                // SAFETY: rows of the caller's grid, and of the area for them.
                unsafe { self.widen(dtype, Transfer { to, from, rows, columns: terms }) };
            }
        }
        to
    }

    /// Gives the first panel, and the distance to the next.
    unsafe fn pack_right(&self, from: Grid, terms: usize, columns: usize) -> (Grid, usize) {
        let width = self.plan.kernels.panel_width;
        let Some(pitch) = self.plan.right_pitch else { return (from, width * self.plan.size_bytes) };
        for (panel, column) in (0..columns).step_by(width).enumerate() {
            let (to, from) = (self.dense(self.right.add(panel * terms * pitch), pitch), from.from(0, column));
            let transfer = Transfer { to, from, rows: terms, columns: width.min(columns - column) };
            // SAFETY: a panel of the caller's grid, and of the area for it.
            unsafe { self.widen(self.plan.product.right.dtype, transfer) };
        }
        (self.dense(self.right, pitch), terms * pitch)
    }

    /// Copies into whole rows of scratch memory, in the class's dtype. A narrow one passes through the first spare area.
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
