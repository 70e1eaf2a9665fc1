//! Batches of matrices, on their way between a device and the host.

use super::matrix::{Matrix, Real};
use crate::dispatch::Args;
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{Result, Tensor};

/// An op holds no more than this many matrices on the host for each that it reads.
const COPIES: i64 = 4;

/// The leading dimensions of a tensor of matrices, and their rows and columns.
pub fn split(tensor: &Tensor) -> Result<(&[i64], [i64; 2])> {
    ensure!(tensor.rank() >= 2, "{tensor:?} is no matrix or batch of them");
    let (batch, sides) = tensor.shape().split_at(tensor.rank() - 2);
    Ok((batch, [sides[0], sides[1]]))
}

/// Likewise, for square ones.
pub fn split_square(tensor: &Tensor) -> Result<(&[i64], i64)> {
    let (batch, [rows, columns]) = split(tensor)?;
    ensure!(rows == columns, "the matrices of {tensor:?} are not square");
    Ok((batch, rows))
}

/// The batch to which systems broadcast. `sides` has a row for each equation if `left`, and otherwise a column.
pub fn common(matrices: &Tensor, sides: &Tensor, left: bool) -> Result<Shape> {
    let ((batch, size), (other, [rows, columns])) = (split_square(matrices)?, split(sides)?);
    ensure!(size == if left { rows } else { columns }, "{matrices:?} and {sides:?} make no system of equations");
    shape::broadcast([batch, other])
}

/// Empty matrices take room too, and their rows take time.
pub fn check_room<T: Real>(args: &Args, batch: &[i64], [rows, columns]: [i64; 2]) -> Result<()> {
    let bytes = rows.max(1).saturating_mul(columns.max(1)).saturating_mul(size_of::<T>() as i64);
    args.check_room(&[batch, &[COPIES, bytes.saturating_add(size_of::<Matrix<T>>() as i64)]].concat())
}

/// The matrices of a tensor, broadcast to `batch`.
pub fn read<T: Real>(args: &Args, tensor: &Tensor, batch: &[i64]) -> Result<Vec<Matrix<T>>> {
    ensure!(tensor.dtype() == T::DTYPE, "all matrices must be f32, or all f64");
    let (_, sides) = split(tensor)?;
    check_room::<T>(args, batch, sides)?;
    let (values, [rows, columns]) = (tensor.expand(&[batch, &sides].concat())?.to_vec()?, sides.map(|it| it as usize));
    let nth = |at: usize| Matrix { rows, columns, values: values[at * rows * columns..][..rows * columns].to_vec() };
    Ok((0..batch.iter().product::<i64>() as usize).map(nth).collect())
}

pub fn write<T: Real>(args: &Args, matrices: &[Matrix<T>], batch: &[i64], sides: [i64; 2]) -> Result<Tensor> {
    let values: Vec<T> = matrices.iter().flat_map(|matrix| &matrix.values).copied().collect();
    Tensor::from_slice(&values, &[batch, &sides].concat(), &args.device)
}

/// For each of the matrices that `factors` broadcasts to, the rows that its LU factorisation swapped in, from 0.
pub fn read_swaps(args: &Args, pivots: &Tensor, factors: &Tensor, batch: &[i64]) -> Result<Vec<Vec<usize>>> {
    let (own, [rows, columns]) = split(factors)?;
    let steps = rows.min(columns);
    ensure!(
        !pivots.dtype().is_float() && pivots.shape() == [own, &[steps]].concat(),
        "the pivots do not fit {factors:?}"
    );
    check_room::<f64>(args, batch, [1, steps])?;
    let all = pivots.expand(&[batch, &[steps]].concat())?.to_vec::<i64>()?;
    ensure!(all.iter().all(|row| (1..=rows).contains(row)), Index: "a pivot must lie between 1 and {rows}");
    let nth = |at: i64| all[(at * steps) as usize..][..steps as usize].iter().map(|&row| row as usize - 1).collect();
    Ok((0..batch.iter().product()).map(nth).collect())
}
