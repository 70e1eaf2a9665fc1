//! One pass of a reduction: runs the program over tiles, and folds each block of its results.

use smallvec::SmallVec;

use super::analysis::{Analysis, Streams};
use super::axes::{Axes, Axis};
use super::compile::{Compiler, TILE_ELEMENTS, Tiling};
use super::copy::{Copier, Grid, Transfer, copier};
use super::lanes::{BLOCK, LANES, Tree};
use super::machine::{Machine, Plan};
use super::map::{LONG_ROW, even_width};
use super::team::Team;
use super::tensor::{Pointer, Tensor};
use crate::contract::invalid;
use crate::{DeviceError, Fold, Instruction, Program, Slot};

/// Fewer values in a row than this do not repay folding 64 lanes for each output.
const SHORT_ROW: usize = 24;
/// The most outputs that are folded side by side. Their lanes stay in the second cache.
const MAX_GROUP: usize = 512;

/// The elements of a tile that needs no registers.
const IN_PLACE_ELEMENTS: usize = 2 * BLOCK;

/// Which of a tile's axes are folded. It changes the speed, and never the order.
#[derive(Clone, Copy, PartialEq)]
enum Course {
    /// Both: vectors run along the values of one output.
    Along,
    /// The columns: each row is all the values of an output.
    WholeRows,
    /// The rows: vectors run across outputs.
    Across,
    /// Neither: a tile has one value for each of many outputs.
    Layers,
}

struct Walk {
    course: Course,
    rows: Axis,
    columns: Axis,
    height: usize,
    width: usize,
    /// The axes of the outputs that are not the tile's.
    kept: Axes,
    /// All the folded axes.
    folded: Axes,
}

impl Walk {
    /// `in_place` if the values are folded where they lie, so that tiles need no registers.
    fn new(mut kept: Axes, folded: Axes, leader: usize, streams: usize, in_place: bool) -> Walk {
        let folded_axis = |position: usize| folded.0.get(position).cloned().unwrap_or_else(|| Axis::unit(streams));
        let inner = folded_axis(0);
        let across = kept.0.first().is_some_and(|outputs| {
            let closer = outputs.pitches[leader].wrapping_sub(1) < inner.pitches[leader].wrapping_sub(1);
            closer && outputs.size >= 4 || folded.count() < SHORT_ROW || inner.size < 4 && outputs.size >= 16
        });
        let (course, rows, columns) = if across {
            let columns = kept.take(0, streams);
            match kept.0.first() {
                Some(next) if columns.size < LANES && next.size > inner.size => {
                    (Course::Layers, kept.take(0, streams), columns)
                }
                _ => (Course::Across, inner, columns),
            }
        } else if folded.0.len() <= 1 && inner.size <= if in_place { BLOCK } else { TILE_ELEMENTS } {
            (Course::WholeRows, kept.take(0, streams), inner)
        } else {
            (Course::Along, folded_axis(1), inner)
        };
        let (height, width) = if in_place && !across {
            (rows.size.min(IN_PLACE_ELEMENTS / columns.size).max(1), columns.size.min(BLOCK))
        } else {
            let width = even_width(columns.size, if across { MAX_GROUP } else { TILE_ELEMENTS });
            let elements = if course == Course::Layers { MAX_GROUP } else { TILE_ELEMENTS };
            (if columns.size >= LONG_ROW { 1 } else { rows.size.min(elements / width) }, width)
        };
        Walk { course, rows, columns, height, width, kept, folded }
    }

    /// How many outputs there are down and across the tile's axes.
    fn outputs(&self) -> (usize, usize) {
        match self.course {
            Course::Along => (1, 1),
            Course::WholeRows => (self.rows.size, 1),
            Course::Across => (1, self.columns.size),
            Course::Layers => (self.rows.size, self.columns.size),
        }
    }

    /// The next tile of a group of outputs, as rows, columns and the number of positions that it covers.
    #[inline]
    fn tile(&self, (down, across): (usize, usize), position: usize, left: usize) -> (usize, usize, usize) {
        match self.course {
            Course::Along => {
                let size = self.columns.size;
                let (row, column) = (position / size, position % size);
                if column == 0 && self.height > 1 && left >= size {
                    let rows = self.height.min(left / size).min(self.rows.size - row % self.rows.size);
                    return (rows, size, rows * size);
                }
                let columns = self.width.min(size - column).min(left);
                (1, columns, columns)
            }
            Course::WholeRows => (down, left, left),
            Course::Across => {
                let rows = self.height.min(self.rows.size - position % self.rows.size).min(left);
                (rows, across, rows)
            }
            Course::Layers => (down, across, 1),
        }
    }
}

/// The total of block `b` goes `b * block_stride` elements past an output's element. All is checked, there are
/// elements, and each output has the dtype of its fold's class.
pub fn fold_blocks(
    team: &mut Team,
    (program, analysis): (&Program, &Analysis),
    shape: &[u64],
    inputs: &[Tensor],
    outputs: &[(Fold, Tensor)],
    block_stride: usize,
) -> Result<(), DeviceError> {
    let mut streams: Streams = inputs.iter().copied().chain(outputs.iter().map(|&(_, output)| output)).collect();
    analysis.add_counters(shape, &mut streams);
    let rank = outputs[0].1.shape.len();
    let leader = (0..inputs.len()).rev().max_by_key(|&number| inputs[number].span_bytes).unwrap_or(0);
    let kept = Axes::following(leader, shape, 0..rank, &streams);
    let folded = Axes::in_order(shape, rank..shape.len(), &streams);
    let (count, elements) = (folded.count(), kept.count() * folded.count());
    let is_plain = |(&result, (_, output)): (&Slot, &(Fold, Tensor))| match program.code[usize::from(result)].0 {
        Instruction::Input(number) => {
            let input = inputs[usize::from(number)];
            input.dtype == output.dtype && input.is_row_major()
        }
        _ => false,
    };
    let walk = Walk::new(kept, folded, leader, streams.len(), program.results.iter().zip(outputs).all(is_plain));
    let Walk { rows, columns, height, width, kept, folded, .. } = &walk;
    let tiling = Tiling { rows, columns, others: [kept, folded], height: *height, width: *width };
    let plan = Compiler::new(team.simd(), (program, analysis), (&streams, inputs.len()), &tiling)?.keeping()?;

    let mut trees = SmallVec::new();
    for (fold, output) in outputs {
        let unknown = || invalid(format_args!("there is no {fold:?} for {}", output.dtype));
        let tree = Tree::new(team.simd(), *fold, output.class()?).ok_or_else(unknown)?;
        trees.push((tree, copier(team.simd(), tree.size_bytes)));
    }
    let (down, across) = walk.outputs();
    let lanes_bytes = down.min(*height) * across.min(*width) * if walk.course == Course::WholeRows { 1 } else { LANES };
    let lanes_bytes = (lanes_bytes * 8).next_multiple_of(64) + 64;
    let starts = streams.iter().map(|stream| stream.start).collect();
    let pass = Pass { walk: &walk, plan: &plan, starts, trees, first_output: inputs.len(), lanes_bytes, block_stride };

    let (bands, pieces, blocks) = (down.div_ceil(*height), across.div_ceil(*width), count.div_ceil(BLOCK));
    let units = kept.count() * bands * pieces * blocks;
    let threads = team.threads_for(plan.cycles(elements).saturating_add(elements / 8));
    team.share(threads, units, plan.scratch_bytes() + outputs.len() * lanes_bytes, &|scratch, runs| {
        // SAFETY: the scratch memory is this thread's, and the plan was made for these streams.
        let mut machine = unsafe { Machine::new(&plan, scratch, &pass.starts) };
        let lanes = Pointer(scratch).add(plan.scratch_bytes());
        let mut corner = pass.starts.clone();
        for unit in runs.flatten() {
            let (group, block) = (unit / blocks, unit % blocks);
            let (band, left) = (group / pieces, group % pieces * width);
            let top = band % bands * height;
            corner.copy_from_slice(&pass.starts);
            kept.advance(&mut corner, band / bands);
            rows.advance(&mut corner, top);
            columns.advance(&mut corner, left);
            let group = ((down - top).min(*height), (across - left).min(*width));
            // SAFETY: the group is cut to the outputs, and this block of it belongs to this task alone.
            unsafe { pass.fold_block(&mut machine, lanes, &corner, group, block, (count - block * BLOCK).min(BLOCK)) };
        }
    })
}

struct Pass<'a> {
    walk: &'a Walk,
    plan: &'a Plan,
    starts: SmallVec<[Pointer; 8]>,
    trees: SmallVec<[(Tree, Copier); 4]>,
    first_output: usize,
    /// The scratch memory of each result.
    lanes_bytes: usize,
    block_stride: usize,
}

impl Pass<'_> {
    /// Folds one block of `count` values for a group of outputs, whose first values are at `corner`.
    #[inline]
    unsafe fn fold_block(
        &self,
        machine: &mut Machine,
        lanes: Pointer,
        corner: &[Pointer],
        group: (usize, usize),
        block: usize,
        count: usize,
    ) {
        let (whole_rows, outputs) = (self.walk.course == Course::WholeRows, group.0 * group.1);
        let mut done = 0;
        while done < count {
            let (rows, columns, positions) = self.walk.tile(group, block * BLOCK + done, count - done);
            machine.streams().copy_from_slice(corner);
            self.walk.folded.advance(machine.streams(), block * BLOCK + done);
            // SAFETY: the walk cuts tiles to the axes. Results are dense, and the lanes have room for the group.
            unsafe {
                machine.run(rows, columns);
                for (number, ((tree, _), &id)) in self.trees.iter().zip(&self.plan.results).enumerate() {
                    let (lanes, values) = (lanes.add(number * self.lanes_bytes), machine.start(id));
                    match whole_rows {
                        true => tree.fold_rows(lanes, values, rows, columns),
                        false => tree.feed(lanes, outputs, values, done, positions),
                    }
                }
            }
            done += positions;
        }
        for (number, (tree, copy)) in self.trees.iter().enumerate() {
            let (lanes, stream) = (lanes.add(number * self.lanes_bytes), self.first_output + number);
            let (row_pitch, column_pitch) = self.plan.pitches[stream];
            let to = Grid {
                start: corner[stream].add(block * self.block_stride * tree.size_bytes),
                row_pitch,
                column_pitch,
            };
            // SAFETY: the lanes have taken the block, and the group's outputs are this task's.
            unsafe {
                let start = if whole_rows { lanes } else { tree.finish(lanes, outputs, count) };
                let from = Grid { start, row_pitch: group.1 * tree.size_bytes, column_pitch: tree.size_bytes };
                copy(&Transfer { to, from, rows: group.0, columns: group.1 });
            }
        }
    }
}
