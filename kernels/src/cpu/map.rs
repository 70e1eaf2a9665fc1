//! Runs a program for each element.

use smallvec::SmallVec;

use super::analysis::{Analysis, Streams};
use super::axes::{Axes, Axis};
use super::compile::{Compiler, TILE_ELEMENTS, Tiling};
use super::machine::Machine;
use super::team::Team;
use super::tensor::{Pointer, Tensor};
use crate::{Builder, DeviceError, Program};

/// Rows of this length repay a tile's fixed cost, and are read where they are.
pub const LONG_ROW: usize = 384;
/// The side of a tile in which some tensor is transposed.
const SQUARE_SIDE: usize = 32;

/// Copies with a cast.
pub fn cast(team: &mut Team, from: Tensor, to: Tensor) -> Result<(), DeviceError> {
    let builder = Builder::default();
    map(team, &builder.finish(&[builder.input(0, from.class()?)]), &[from], &[to])
}

pub fn map(team: &mut Team, program: &Program, inputs: &[Tensor], outputs: &[Tensor]) -> Result<(), DeviceError> {
    let Some(&Tensor { shape, .. }) = outputs.first() else { return Ok(()) };
    let analysis = Analysis::new(program, shape);
    let elements = outputs[0].numel();
    if elements == 0 {
        return Ok(());
    }

    let mut streams: Streams = inputs.iter().chain(outputs).copied().collect();
    analysis.add_counters(shape, &mut streams);
    // The generator is fast only along the row-major order.
    let leader = if analysis.is_random() { streams.len() - 1 } else { inputs.len() };
    let mut outer = Axes::following(leader, shape, 0..shape.len(), &streams);
    let columns = outer.take(0, streams.len());
    let (rows, height, width) = choose_tile(&mut outer, &columns, &streams);
    let tiling = Tiling { rows: &rows, columns: &columns, others: [&outer, &Axes::default()], height, width };
    let plan = Compiler::new(team.simd(), (program, &analysis), (&streams, inputs.len()), &tiling)?.storing()?;

    let starts: SmallVec<[Pointer; 8]> = streams.iter().map(|stream| stream.start).collect();
    let (down, across) = (rows.size.div_ceil(height), columns.size.div_ceil(width));
    let tiles = outer.count() * down * across;
    let threads = team.threads_for(plan.cycles(elements));
    team.share(threads, tiles, plan.scratch_bytes(), &|scratch, runs| {
        // SAFETY: the scratch memory is this thread's, and the plan was made for these streams.
        let mut machine = unsafe { Machine::new(&plan, scratch, &starts) };
        for run in runs {
            let (mut tile, end) = (run.start, run.end);
            while tile < end {
                let (band, first) = (tile / across, tile % across);
                let (top, count) = (band % down * height, (across - first).min(end - tile));
                machine.streams().copy_from_slice(&starts);
                outer.advance(machine.streams(), band / down);
                rows.advance(machine.streams(), top);
                columns.advance(machine.streams(), first * width);
                for left in (first..first + count).map(|number| number * width) {
                    // SAFETY: the tile is cut to the axes, and belongs to this task alone.
                    unsafe { machine.run(height.min(rows.size - top), width.min(columns.size - left)) };
                    columns.advance(machine.streams(), width);
                }
                tile += count;
            }
        }
    })
}

/// Takes the axis of a tile's rows from `outer`, and gives the tile's height and width.
fn choose_tile(outer: &mut Axes, columns: &Axis, streams: &[Tensor]) -> (Axis, usize, usize) {
    let transposed_along = |axis: &Axis| {
        let mut pitches = streams.iter().zip(axis.pitches.iter().zip(&columns.pitches));
        pitches
            .any(|(stream, (&down, &across))| down == stream.dtype.size_bytes() && across >= 64 && !stream.is_counter())
    };
    if let Some(position) = outer.0.iter().position(|axis| axis.size * columns.size >= 64 && transposed_along(axis)) {
        let rows = outer.take(position, streams.len());
        let width = columns.size.min(TILE_ELEMENTS / rows.size.min(SQUARE_SIDE));
        let height = rows.size.min(TILE_ELEMENTS / width);
        return (rows, height, width);
    }
    if columns.size >= LONG_ROW {
        return (outer.take(0, streams.len()), 1, even_width(columns.size, TILE_ELEMENTS));
    }
    let longest = || (0..outer.0.len()).max_by_key(|&position| outer.0[position].size);
    let position = outer.0.iter().position(|axis| axis.size * columns.size >= 128).or_else(longest).unwrap_or(0);
    let rows = outer.take(position, streams.len());
    let height = rows.size.min(TILE_ELEMENTS / columns.size);
    (rows, height, columns.size)
}

/// Cuts a row into similar pieces of whole vectors. `most` is a multiple of 64.
pub fn even_width(size: usize, most: usize) -> usize {
    if size <= most { size } else { size.div_ceil(size.div_ceil(most)).next_multiple_of(64) }
}
