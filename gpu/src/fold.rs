//! Reductions, a level of their tree at a time.

use crate::Gpu;
use crate::driver::{GROUP, Kernel, Result};
use crate::job::{Job, Order, View, product};
use crate::program::{Sink, compile, constant_bits};
use gradtape_kernels::{Binary, Builder, Class, DType, Dims, Fold, Program, Slot};

const BLOCK: u64 = 4096;
const LANES: u64 = 64;
/// The streams before these take the totals and their positions, and give the values' positions.
const FIRST_INPUT: usize = 3;

#[derive(Clone, Copy)]
pub enum Flag {
    /// Neighbouring threads take neighbouring lines.
    Across = 1,
    HasPositions = 2,
    ByPosition = 4,
    StoresValues = 8,
}

/// The op that joins two totals, and the bits of the total of no values.
pub fn op_and_identity(fold: Fold, class: Class) -> (u64, u64) {
    let (op, identity) = match fold {
        Fold::Sum => (Binary::Add, 0.0),
        Fold::Product => (Binary::Mul, 1.0),
        Fold::Min | Fold::ArgMin => (Binary::Min, f64::INFINITY),
        Fold::Max | Fold::ArgMax => (Binary::Max, f64::NEG_INFINITY),
    };
    (op as u64, constant_bits(identity, class))
}

/// Whether the first input's memory runs across the lines, as in a sum over rows.
fn runs_across(inputs: &[View], kept: usize) -> bool {
    let least = |input: &View, dims: std::ops::Range<usize>| {
        dims.filter(|&dim| input.shape[dim] > 1 && input.strides[dim] > 0)
            .map(|dim| input.strides[dim])
            .min()
            .unwrap_or(u64::MAX)
    };
    inputs.first().is_some_and(|input| least(input, 0..kept) < least(input, kept..input.shape.len()))
}

impl Gpu {
    /// Folds one result of a program over the dimensions of `shape` that the output lacks.
    pub(crate) fn fold(
        &mut self,
        value: (&Program, Slot),
        shape: &[u64],
        inputs: &[View],
        fold: Fold,
        output: View,
    ) -> Result {
        let (kept, lines) = (output.shape.clone(), output.elements());
        if lines == 0 {
            return Ok(());
        }
        let class = value.0.code()[usize::from(value.1)].1.max(Class::I64);
        let ((op, identity), by_position) = (op_and_identity(fold, class), matches!(fold, Fold::ArgMin | Fold::ArgMax));
        let builder = Builder::default();
        let reloading = builder.finish(&[builder.input(0, class)]);

        let mut length = product(&shape[kept.len()..]);
        // Each level is at most half of the one before, and has 8 bytes for a value and 8 for a position.
        let (scratch, mut free) =
            (self.scratch(if length > BLOCK { 32 * lines * length.div_ceil(BLOCK) } else { 0 })?, 0);
        let mut shape: Dims = if length == 0 { kept.clone() } else { shape.into() };
        let (mut value, mut inputs, mut positions) = (value, inputs.to_vec(), None);
        loop {
            let (blocks, lanes) = (length.div_ceil(BLOCK).max(1), length.clamp(1, LANES).next_power_of_two());
            let next_shape: Dims = kept.iter().copied().chain([blocks]).collect();
            let totals = [(class.dtype(), free), (DType::I64, free + 8 * lines * blocks)]
                .map(|(dtype, at)| View::dense(scratch, at, dtype, &next_shape));
            let targets = match blocks {
                1 => [output.clone(), output.clone()],
                _ => [totals[0].lines(), totals[1].lines()],
            };
            let flags = [
                (Flag::Across, runs_across(&inputs, kept.len())),
                (Flag::HasPositions, positions.is_some()),
                (Flag::ByPosition, by_position),
                (Flag::StoresValues, !by_position || blocks > 1),
            ];
            let flags = flags.into_iter().filter(|&(_, is_set)| is_set).map(|(flag, _)| flag as u64).sum();
            let streams = targets.into_iter().chain([positions.unwrap_or_else(View::absent)]).chain(inputs).collect();
            let mut job = Job::new(
                &shape,
                Order::RowMajor,
                streams,
                &[lines, length, blocks, identity, op, class as u64, lanes, flags],
            );
            compile(&mut job, value.0, FIRST_INPUT, &[(value.1, Sink::Kernel(class))])?;
            self.run(Kernel::Reduce, (lines * blocks).div_ceil(GROUP / lanes), &job)?;
            if blocks == 1 {
                return Ok(());
            }
            let [values, their_positions] = totals;
            (value, inputs, positions) = ((&reloading, 0), vec![values], by_position.then_some(their_positions));
            (shape, length, free) = (next_shape, blocks, free + 16 * lines * blocks);
        }
    }
}
