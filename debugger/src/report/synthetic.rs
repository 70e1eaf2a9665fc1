//! Values that are made up from a tensor's rounded statistics, and tell no more than those do.

use super::array::Array;
use super::piece::Piece;
use super::reproducer::{Bench, Ending};
use super::rounding::{round_numbers, widened};
use crate::Error;
use gradtape_kernels::{Layout, Stats};
use gradtape_recorder::semantics::Kind;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const MOST_TRIES: usize = 400;
/// Larger tensors are filled with one value, which takes no room.
const MOST_VARIED: u64 = 1 << 14;

/// Evenly spread, with about the recorded mean and RMS, and within the recorded range.
fn ordinary(stats: &Stats, seed: u64, flat: u64) -> f64 {
    let uniform = (xxh3_64_with_seed(&flat.to_le_bytes(), seed) >> 11) as f64 / (1u64 << 53) as f64;
    let spread = ((stats.rms - stats.mean) * (stats.rms + stats.mean)).max(0.0).sqrt() * 12f64.sqrt();
    (stats.mean + (uniform - 0.5) * spread).max(stats.min).min(stats.max)
}

/// The mildest first. A tensor that held a NaN or an Inf is given one.
fn choices(layout: &Layout, stats: &Stats, seed: u64) -> Vec<Array> {
    let non_finite = Kind::among(Some(stats)).map(|kind| match kind {
        Kind::Nan => f64::NAN,
        Kind::PosInf => f64::INFINITY,
        Kind::NegInf => f64::NEG_INFINITY,
    });
    let Layout { dtype, shape, .. } = layout;
    let varied = (layout.numel() <= MOST_VARIED).then(|| Array::from_fn(*dtype, shape, |at| ordinary(stats, seed, at)));
    // Many functions have a pole at 1 or -1.
    let poles = [1.0, -1.0].into_iter().filter(|pole| (stats.min..=stats.max).contains(pole));
    let finite = (stats.zeros > 0).then_some(0.0).into_iter().chain([stats.mean, stats.max, stats.min]).chain(poles);
    let finite = finite.unique_by(|value| value.to_bits());
    let mut all: Vec<_> = varied.into_iter().chain(finite.map(|value| Array::filled(*dtype, shape, value))).collect();
    all.splice(..0, non_finite.map(|value| Array::filled(*dtype, shape, value)));
    all
}

/// Every way to pick one of each list so that the places add up to `total`.
fn picks(lengths: &[usize], total: usize) -> Box<dyn Iterator<Item = Vec<usize>> + '_> {
    let Some((&length, rest)) = lengths.split_last() else { return Box::new((total == 0).then(Vec::new).into_iter()) };
    let own = 0..length.min(total + 1);
    Box::new(own.flat_map(move |own| picks(rest, total - own).update(move |picked| picked.push(own))))
}

/// `stats` are those of each whole input. Returns whether the piece still fails.
pub(super) fn make_up(
    bench: &mut Bench,
    piece: &mut Piece,
    stats: &[Option<Stats>],
    fails: &dyn Fn(&Ending) -> bool,
) -> Result<bool, Error> {
    let unknown = Stats { min: 0.0, max: 1.0, mean: 0.5, rms: 0.6, ..Stats::default() };
    round_numbers(&mut piece.op, &bench.rank.names);
    let options = (0..).zip(piece.op.inputs.iter().zip(stats)).map(|(seed, (input, stats))| {
        let layout = &input.tensor.layout;
        match input.access.reads() {
            true => {
                choices(layout, &widened(stats.unwrap_or(unknown), layout.dtype), seed).into_iter().map(Some).collect()
            }
            false => vec![None],
        }
    });
    let options: Vec<Vec<Option<Array>>> = options.collect();
    // `picks` recurses once for each input, and the tries run out before they come to later ones.
    let lengths: Vec<_> = options.iter().map(Vec::len).take(MOST_TRIES).collect();
    let values = |picked: &[usize]| {
        let places = picked.iter().copied().chain(std::iter::repeat(0));
        places.zip(&options).map(|(at, all)| all[at].clone()).collect()
    };
    for picked in (0..=lengths.iter().sum()).flat_map(|total| picks(&lengths, total)).take(MOST_TRIES) {
        piece.values = values(&picked);
        if fails(&bench.try_out(piece)?) {
            return Ok(true);
        }
    }
    Ok(false)
}
