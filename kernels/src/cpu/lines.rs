//! Shares out the lines along the last dimension, for the kernels that work on whole lines.

use super::axes::{Axes, Axis};
use super::copy::Grid;
use super::team::{TASKS_PER_THREAD, Team};
use super::tensor::Tensor;
use crate::DeviceError;

/// Some lines of each of `N` tensors, as the rows of a grid.
pub struct Bundle<const N: usize> {
    pub grids: [Grid; N],
    pub lines: usize,
    /// Whether the leading tensor's lines lie side by side, so that it is best to step along all at once.
    abreast: bool,
    pub scratch: *mut u8,
}

impl<const N: usize> Bundle<N> {
    /// Visits each line's first `length` places, each line in order.
    #[inline(always)]
    pub fn for_each(&self, length: usize, mut visit: impl FnMut(usize, usize)) {
        if self.abreast {
            (0..length).for_each(|at| (0..self.lines).for_each(|line| visit(line, at)));
        } else {
            (0..self.lines).for_each(|line| (0..length).for_each(|at| visit(line, at)));
        }
    }
}

/// Gives each line to one thread. The tensors have elements, and their leading dimensions agree. The first leads.
pub fn share_lines<const N: usize>(
    team: &mut Team,
    tensors: [Tensor; N],
    cycles: usize,
    scratch_bytes: usize,
    work: &(dyn Fn(&Bundle<N>) + Sync),
) -> Result<(), DeviceError> {
    let last = tensors[0].shape.len() - 1;
    let along = Axis::of(0, last, &tensors);
    let mut outer = Axes::following(0, tensors[0].shape, 0..last, &tensors);
    let side = outer.take(0, N);
    let abreast = side.size >= 4 && side.pitches[0].wrapping_sub(1) < along.pitches[0].wrapping_sub(1);

    let threads = team.threads_for(cycles);
    let wished = if abreast || threads == 1 { threads } else { threads * TASKS_PER_THREAD };
    // Threads that write beside each other should not share cache lines.
    let width = side.size.div_ceil(wished.div_ceil(outer.count())).next_multiple_of(if abreast { 16 } else { 1 });
    let pieces = side.size.div_ceil(width);
    let units = outer.count() * pieces;
    team.share(threads, units, scratch_bytes, &|scratch, runs| {
        for unit in runs.flatten() {
            let (mut starts, first) = (tensors.map(|tensor| tensor.start), unit % pieces * width);
            outer.advance(&mut starts, unit / pieces);
            side.advance(&mut starts, first);
            let grid = |n: usize| Grid { start: starts[n], row_pitch: side.pitches[n], column_pitch: along.pitches[n] };
            work(&Bundle { grids: std::array::from_fn(grid), lines: width.min(side.size - first), abreast, scratch });
        }
    })
}
