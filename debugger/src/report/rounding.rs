//! Keeping a run's numbers out of a report. The statistics of a small tensor are its values, and a digest can be
//! matched against guesses.

use super::piece::argument_spans;
use crate::words::{SHARED_DIGITS, nearest, round_up, to_digits};
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{Arg, Names, Op, Pass};
use rustc_hash::FxHashMap;

/// Enough for the constants that people type, such as 0.999.
const ARGUMENT_DIGITS: u32 = 3;
/// Parameters whose whole numbers are computed with, and are no sizes or positions.
const OPERANDS: [&str; 9] = ["self", "other", "value", "fill_value", "s", "min", "max", "scalar", "scalars"];

/// The least round number that is no less, or the end of the dtype's range.
fn up(value: f64, dtype: DType) -> f64 {
    let bound = round_up(value);
    if dtype.is_float() && value.is_finite() { bound.clamp(-dtype.largest(), dtype.largest()) } else { bound }
}

fn outwards(value: f64, dtype: DType) -> f64 {
    up(value.abs(), dtype).copysign(value)
}

/// The range grows, so that whatever was too large for an op still is.
pub(super) fn widened(stats: Stats, dtype: DType) -> Stats {
    let (min, max) = (-up(-stats.min, dtype), up(stats.max, dtype));
    Stats { min, max, mean: nearest(stats.mean), rms: nearest(stats.rms), digest: 0, ..stats }
}

/// The range shrinks, so that no index seems out of range that was not.
fn narrowed(stats: Stats, dtype: DType) -> Stats {
    let (min, max) = (up(stats.min, dtype), -up(-stats.max, dtype));
    Stats { min: min.min(max), max, ..widened(stats, dtype) }
}

fn round_number(token: &mut Arg, digits: u32, is_operand: bool) {
    match token {
        // A mask's constant is known by being the end of a range.
        Arg::Float(value) if [DType::F16, DType::BF16, DType::F32].iter().any(|it| it.largest() == value.abs()) => {}
        Arg::Float(value) => *value = to_digits(*value, digits),
        Arg::Complex(real, imaginary) => [real, imaginary].into_iter().for_each(|it| *it = to_digits(*it, digits)),
        Arg::Int(value) if is_operand => *value = to_digits(*value as f64, digits) as i64,
        _ => {}
    }
}

/// The Python numbers that an op was given or returned, which may be data too.
pub(super) fn round_numbers(op: &mut Op, names: &Names) {
    for (name, span) in argument_spans(op, names) {
        let is_operand = OPERANDS.contains(&name);
        op.args[span].iter_mut().for_each(|token| round_number(token, ARGUMENT_DIGITS, is_operand));
    }
    op.result.iter_mut().for_each(|result| round_number(result, SHARED_DIGITS, true));
}

pub(super) fn round_pass(pass: &mut Pass) {
    pass.loss.iter_mut().chain(&mut pass.gradient_norm).for_each(|value| *value = nearest(*value));
}

/// Numbers the digests as they come. A diagnosis asks only which of them are equal.
#[derive(Default)]
pub(super) struct Rounding(FxHashMap<u64, u64>);

impl Rounding {
    pub fn digest(&mut self, digest: u64) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(digest).or_insert(next)
    }

    pub fn op(&mut self, op: &mut Op, names: &Names, is_guilty: bool) {
        let round = |stats, dtype: DType| match dtype.is_float() || is_guilty {
            true => widened(stats, dtype),
            false => narrowed(stats, dtype),
        };
        for input in &mut op.inputs {
            let dtype = input.tensor.layout.dtype;
            input.stats = input.stats.map(|stats| round(stats, dtype));
            input.sample = input.sample.map(|sample| outwards(sample, dtype));
        }
        for output in &mut op.outputs {
            let dtype = output.tensor.layout.dtype;
            output.stats = output.stats.map(|stats| Stats { digest: self.digest(stats.digest), ..round(stats, dtype) });
        }
        round_numbers(op, names);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_round_and_never_inside_the_range() {
        let values = [1234.5678, -1234.5678, 1.000_000_1, 1.0, 0.0, 99.5, -9.96, 1e-30, 65300.0, f64::INFINITY];
        let bounds = [1300.0, -1200.0, 1.1, 1.0, 0.0, 100.0, -9.9, 1e-30, 65504.0, f64::INFINITY];
        assert_eq!(values.map(|value| up(value, DType::F16)), bounds);
    }

    #[test]
    fn an_index_in_range_stays_in_range() {
        let tokens = Stats { min: -100.0, max: 50256.0, ..Stats::default() };
        let Stats { min, max, .. } = narrowed(tokens, DType::I64);
        assert_eq!((min, max, widened(tokens, DType::I64).max), (-100.0, 50000.0, 51000.0));
    }
}
