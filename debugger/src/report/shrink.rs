//! Shrinking an op, with no knowledge of what it does.
//!
//! Dimensions that must stay equal have equal sizes. So sets of those are cut alike, and the op is run to see whether
//! the cut holds.

use super::array::{Array, narrow};
use super::piece::{Axis, Piece};
use super::reproducer::{Bench, Ending};
use crate::Error;
use itertools::Itertools;
use std::ops::Range;

const MOST_SETS_TRIED: usize = 300;
/// A reduction over fewer values may fail for a new reason, as a variance does.
const SHORTEST_SQUEEZED: u64 = 2;

fn of_size(piece: &Piece, size: u64) -> Vec<Axis> {
    piece.axes().into_iter().filter(|&(_, own)| own == size).map(|(axis, _)| axis).collect()
}

/// Cuts an output down to a box, as far as the elements in it keep their very bits. `result` is cut with it.
pub(super) fn restrict<'r>(
    bench: &mut Bench,
    mut piece: Piece<'r>,
    output: usize,
    result: &mut Array,
    wanted: &[Range<u64>],
) -> Result<Piece<'r>, Error> {
    let shape = result.layout.shape.clone();
    let longest_first = (0..shape.len()).sorted_by_key(|&dimension| std::cmp::Reverse(shape[dimension]));
    for dimension in longest_first.filter(|&dimension| wanted[dimension] != (0..shape[dimension])) {
        let (own, part, mut expected) = (piece.axis_of(output, dimension), &wanted[dimension], result.clone());
        narrow(&mut expected.layout, dimension, part);
        let digest = expected.stats().digest;
        let others: Vec<_> = of_size(&piece, shape[dimension]).into_iter().filter(|&axis| axis != own).collect();
        // Fewest first, or a dimension that is summed over could go too: one Inf is like another.
        for mut axes in others.iter().copied().powerset().take(MOST_SETS_TRIED).chain([others.clone()]) {
            axes.push(own);
            let smaller = piece.narrowed(&axes, part);
            let stats = bench.try_out(&smaller)?.and_then(|ending| *ending.ok()?.get(output)?);
            if stats.is_some_and(|stats| stats.digest == digest) {
                (piece, *result) = (smaller, expected);
                break;
            }
        }
    }
    Ok(piece)
}

fn halved<'r>(
    bench: &mut Bench,
    piece: &Piece<'r>,
    fails: &dyn Fn(&Ending) -> bool,
) -> Result<Option<Piece<'r>>, Error> {
    let sizes = piece.axes().into_iter().filter(|(axis, _)| matches!(axis, Axis::Input(..))).map(|(_, size)| size);
    for size in sizes.filter(|&size| size >= 2 * SHORTEST_SQUEEZED).sorted().dedup().collect_vec().into_iter().rev() {
        let all = of_size(piece, size);
        for spared in all.iter().copied().powerset().take(MOST_SETS_TRIED / 2) {
            let axes: Vec<_> = all.iter().copied().filter(|axis| !spared.contains(axis)).collect();
            for half in [0..size / 2, size / 2..size] {
                let smaller = piece.narrowed(&axes, &half);
                if smaller.bytes() < piece.bytes() && fails(&bench.try_out(&smaller)?) {
                    return Ok(Some(smaller));
                }
            }
        }
    }
    Ok(None)
}

/// Halves any dimensions while the op still fails, until its values fit. This changes what it computes.
pub(super) fn squeeze<'r>(
    bench: &mut Bench,
    mut piece: Piece<'r>,
    most_bytes: u64,
    fails: &dyn Fn(&Ending) -> bool,
) -> Result<Piece<'r>, Error> {
    while piece.bytes() > most_bytes
        && let Some(smaller) = halved(bench, &piece, fails)?
    {
        piece = smaller;
    }
    Ok(piece)
}

/// Puts zeros in the place of each input whose values the failure does not depend on.
pub(super) fn blank<'r>(
    bench: &mut Bench,
    mut piece: Piece<'r>,
    fails: &dyn Fn(&Ending) -> bool,
) -> Result<Piece<'r>, Error> {
    for index in 0..piece.values.len() {
        let mut blanked = piece.clone();
        let Some(values) = &mut blanked.values[index] else { continue };
        *values = Array::filled(values.layout.dtype, &values.layout.shape, 0.0);
        if fails(&bench.try_out(&blanked)?) {
            piece = blanked;
        }
    }
    Ok(piece)
}
