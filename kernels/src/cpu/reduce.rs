//! Reductions, as passes that each fold blocks of values.

use smallvec::{SmallVec, smallvec};

use super::analysis::Analysis;
use super::blocks::fold_blocks;
use super::lanes::BLOCK;
use super::map::{cast, map};
use super::team::Team;
use super::tensor::{Temporary, Tensor};
use crate::{Builder, Class, DType, DeviceError, Dims, Fold, Layout, Program};

pub fn reduce(
    team: &mut Team,
    program: &Program,
    shape: &[u64],
    inputs: &[Tensor],
    outputs: &[(Fold, Tensor)],
) -> Result<(), DeviceError> {
    let elements = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size));
    let analysis = Analysis::new(program, shape);
    let Some(&(_, first)) = outputs.first() else { return Ok(()) };
    let kept = &shape[..first.shape.len()];
    if first.numel() == 0 {
        return Ok(());
    }
    let is_position = |fold| matches!(fold, Fold::ArgMin | Fold::ArgMax);
    if elements == 0 {
        return fill_with_identities(team, program, outputs);
    }

    // A result goes straight to its output if it needs no cast.
    let mut temporaries: SmallVec<[Option<Temporary>; 2]> = SmallVec::new();
    for (number, &(fold, output)) in outputs.iter().enumerate() {
        let dtype = folding_class(program, number).dtype();
        temporaries
            .push((is_position(fold) || output.dtype != dtype).then(|| Temporary::new(dtype, kept)).transpose()?);
    }
    let totals = outputs.iter().zip(&temporaries).map(|(&(fold, output), temporary)| {
        let fold = match fold {
            Fold::ArgMin => Fold::Min,
            Fold::ArgMax => Fold::Max,
            other => other,
        };
        (fold, temporary.as_ref().map_or(output, Temporary::tensor))
    });
    let totals: SmallVec<[(Fold, Tensor); 4]> = totals.collect();
    fold_all(team, (program, &analysis), shape, inputs, &totals)?;
    for (number, (&(fold, output), temporary)) in outputs.iter().zip(&temporaries).enumerate() {
        match temporary {
            Some(extremes) if is_position(fold) => {
                locate(team, (program, number), shape, inputs, extremes.tensor(), output)?
            }
            Some(totals) => cast(team, totals.tensor(), output)?,
            None => {}
        }
    }
    Ok(())
}

fn folding_class(program: &Program, result: usize) -> Class {
    program.code[usize::from(program.results[result])].1.max(Class::I64)
}

fn fill_with_identities(team: &mut Team, program: &Program, outputs: &[(Fold, Tensor)]) -> Result<(), DeviceError> {
    outputs.iter().enumerate().try_for_each(|(number, &(fold, output))| {
        let identity = match fold {
            Fold::Product => 1.0,
            Fold::Min => f64::INFINITY,
            Fold::Max => f64::NEG_INFINITY,
            _ => 0.0,
        };
        let builder = Builder::default();
        map(team, &builder.finish(&[builder.float(identity, folding_class(program, number))]), &[], &[output])
    })
}

/// Folds the blocks, and then their totals, until one is left. Each output has the dtype of its fold's class.
fn fold_all(
    team: &mut Team,
    program: (&Program, &Analysis),
    shape: &[u64],
    inputs: &[Tensor],
    outputs: &[(Fold, Tensor)],
) -> Result<(), DeviceError> {
    let kept = outputs[0].1.shape;
    let blocks = shape[kept.len()..].iter().product::<u64>().div_ceil(BLOCK as u64);
    if blocks == 1 {
        return fold_blocks(team, program, shape, inputs, outputs, 0);
    }
    let mut next_shape = Dims::from_slice(kept);
    next_shape.push(blocks);
    let temporaries = outputs.iter().map(|(_, output)| Temporary::new(output.dtype, &next_shape));
    let temporaries = temporaries.collect::<Result<Vec<_>, _>>()?;
    let totals: Vec<Tensor> = temporaries.iter().map(Temporary::tensor).collect();
    let first_totals = outputs
        .iter()
        .zip(&totals)
        .map(|(&(fold, _), &totals)| (fold, Tensor { shape: kept, strides: &totals.strides[..kept.len()], ..totals }));
    fold_blocks(team, program, shape, inputs, &first_totals.collect::<Vec<_>>(), 1)?;

    let builder = Builder::default();
    let values = totals.iter().zip(0..).map(|(totals, number)| Ok(builder.input(number, totals.class()?)));
    let identity = builder.finish(&values.collect::<Result<Vec<_>, _>>()?);
    let analysis = Analysis::new(&identity, &next_shape);
    fold_all(team, (&identity, &analysis), &next_shape, &totals, outputs)
}

/// The least position at which a result is NaN or equals its extreme. If any value is NaN, no other equals it.
fn locate(
    team: &mut Team,
    (program, result): (&Program, usize),
    shape: &[u64],
    inputs: &[Tensor],
    extremes: Tensor,
    output: Tensor,
) -> Result<(), DeviceError> {
    let kept = extremes.shape.len();
    let mut broadcast = Dims::from_slice(extremes.strides);
    broadcast.resize(shape.len(), 0);
    let mut positions: Dims = smallvec![0; kept];
    positions.extend(Layout::contiguous(DType::I64, &shape[kept..]).strides);
    let mut all_inputs = inputs.to_vec();
    all_inputs.extend([Tensor { shape, strides: &broadcast, ..extremes }, Tensor::counter(shape, &positions)]);

    let builder = Builder::default();
    let value = builder.resume(program, result);
    let extreme = builder.input(inputs.len() as u8, extremes.class()?);
    let position = builder.input(inputs.len() as u8 + 1, Class::I64);
    // Floats are faster to fold, and hold small positions exactly.
    let position = if shape[kept..].iter().product::<u64>() <= 1 << 24 { position.cast(Class::F32) } else { position };
    let found = position.like(f64::INFINITY).unless(value.eq(extreme) | value.is_nan(), position);
    reduce(team, &builder.finish(&[found]), shape, &all_inputs, &[(Fold::Min, output)])
}
