//! Cuts a layout into blocks that read memory in order, whatever its strides.
//!
//! One axis is the *row*, which vectors run along. The others are numbered through, smallest stride first. A block is
//! a range of rows and a range of columns.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Layout;

/// Enough values to hide the cost of folding the lanes, and few enough to be in the cache for a second look.
const BLOCK_VALUES: u64 = 8192;
/// Rows with gaps often share their cache lines, so a block takes pieces of several.
const GAPPED_BLOCK_WIDTH: u64 = 1024;
/// A shorter row leaves so many lanes empty that gathering along another axis is faster.
const SHORTEST_ROW: u64 = 6;

/// A dimension, or several that follow each other both in memory and in logical order.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub size: u64,
    pub stride: Position,
}

/// Where a value is, or how far apart two are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    /// In bytes from the first element.
    pub byte: usize,
    /// In the digest's words, in logical order.
    pub index: u64,
}

impl Position {
    /// Wraps, since a walk may take one step past its last value.
    #[inline(always)]
    pub fn advanced(self, stride: Position, steps: u64) -> Position {
        Position {
            byte: self.byte.wrapping_add(stride.byte.wrapping_mul(steps as usize)),
            index: self.index.wrapping_add(stride.index.wrapping_mul(steps)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub rows: Range<u64>,
    pub columns: Range<u64>,
}

#[derive(Debug)]
pub struct Plan {
    pub row: Axis,
    outer: SmallVec<[Axis; 6]>,
    rows: u64,
}

impl Plan {
    /// The plan for a checked layout that has elements.
    #[inline(always)]
    pub fn new(layout: &Layout) -> Plan {
        let (element_bytes, value_bytes) = (layout.dtype.size_bytes(), layout.dtype.component().size_bytes());
        let stride = Position { byte: value_bytes, index: value_bytes.div_ceil(4) as u64 };
        let components = Axis { size: 1 + u64::from(layout.dtype.is_complex()), stride };
        let mut plan = Plan { row: components, outer: SmallVec::new(), rows: 1 };
        for (size, stride) in layout.dims().rev().filter(|&(size, _)| size > 1) {
            let inner = plan.outer.last_mut().unwrap_or(&mut plan.row);
            let after_inner = Position::default().advanced(inner.stride, inner.size);
            let axis = Axis { size, stride: Position { byte: stride as usize * element_bytes, ..after_inner } };
            if inner.size == 1 {
                *inner = axis;
            } else if inner.size.checked_mul(inner.stride.byte as u64) == Some(axis.stride.byte as u64) {
                inner.size *= size;
            } else {
                plan.outer.push(axis);
            }
        }
        if !plan.outer.is_empty() {
            plan.choose_row();
        }
        plan
    }

    fn choose_row(&mut self) {
        let axes = &mut self.outer;
        axes.push(self.row);
        axes.sort_unstable_by_key(|axis| (axis.stride.byte == 0, axis.stride.byte, axis.stride.index));
        let innermost_long = axes.iter().position(|axis| axis.size >= SHORTEST_ROW);
        self.row = axes.remove(innermost_long.unwrap_or(0));
        self.rows = axes.iter().map(|axis| axis.size).product();
    }

    /// How many values there are, counting each component of a complex element.
    #[inline]
    pub fn values(&self) -> u64 {
        self.rows * self.row.size
    }

    /// The whole tensor, if it is small enough to be one block.
    #[inline]
    pub fn only_block(&self) -> Option<Block> {
        (self.values() <= BLOCK_VALUES).then_some(Block { rows: 0..self.rows, columns: 0..self.row.size })
    }

    /// The number of blocks, and the function that gives each.
    pub fn blocks(&self, value_bytes: usize) -> (u64, impl Fn(u64) -> Block + Sync) {
        let (rows, columns) = (self.rows, self.row.size);
        let width = columns.min(if self.row.stride.byte > value_bytes { GAPPED_BLOCK_WIDTH } else { BLOCK_VALUES });
        let height = BLOCK_VALUES / width;
        let across = columns.div_ceil(width);
        let block = move |number: u64| {
            let (top, left) = (number / across * height, number % across * width);
            Block { rows: top..rows.min(top + height), columns: left..columns.min(left + width) }
        };
        (across * rows.div_ceil(height), block)
    }

    /// Where a row starts, and the evenly spaced rows that begin with it.
    #[inline(always)]
    pub fn locate(&self, row: u64) -> (Position, Axis) {
        let mut start = Position::default();
        let Some((inner, others)) = self.outer.split_first() else { return (start, Axis { size: 1, stride: start }) };
        let (mut rest, at) = (row / inner.size, row % inner.size);
        for axis in others {
            start = start.advanced(axis.stride, rest % axis.size);
            rest /= axis.size;
        }
        (start.advanced(inner.stride, at), Axis { size: inner.size - at, stride: inner.stride })
    }
}
