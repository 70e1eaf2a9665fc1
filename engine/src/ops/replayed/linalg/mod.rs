//! Factorisations and solvers. Each of their steps depends on the last, so they run on the host, in a fixed order.

mod batch;
mod matrix;

use crate::dispatch::{Args, Op, Value, ops};
use crate::error::{ensure, error};
use crate::{DType, Result, Tensor};
use batch::{read, read_swaps, split, split_square, write};
use matrix::{Diagonal, Matrix, Real, Status, Triangle};

/// An op that computes in the dtype of its first argument.
macro_rules! solver {
    ($schema:expr, $function:ident) => {
        Op::new($schema, |args| match args.values[0].as_tensor().map(Tensor::dtype) {
            Some(DType::F64) => $function::<f64>(args),
            _ => $function::<f32>(args),
        })
    };
}

fn check_statuses(statuses: &[Status], name: &str) -> Result<()> {
    let Some((matrix, step)) = statuses.iter().enumerate().find(|(_, status)| **status != 0) else { return Ok(()) };
    Err(match name.contains("cholesky") {
        true => error!("matrix {matrix} is not positive-definite, from its leading minor of order {step} on"),
        false => error!("matrix {matrix} is singular, since its pivot {step} is 0"),
    })
}

/// The result that PyTorch calls `info`.
fn reported(args: &Args, statuses: &[Status], batch: &[i64]) -> Result<Tensor> {
    if args.flag("check_errors") {
        check_statuses(statuses, args.op.name())?;
    }
    Tensor::from_slice(statuses, batch, &args.device)
}

/// In place of a result that was not asked for.
fn absent<T: Real>(args: &Args) -> Result<Tensor> {
    Tensor::zeros(&[0], T::DTYPE, &args.device)
}

fn identity_like(matrices: &Tensor) -> Result<Tensor> {
    Tensor::eye(split_square(matrices)?.1, matrices.dtype(), matrices.device())
}

/// Solves `matrices @ X = sides`, or without `left`, `X @ matrices = sides`, whose sides `solve` gets transposed.
fn solve_each<T: Real>(
    args: &Args,
    [matrices, sides]: [&Tensor; 2],
    left: bool,
    solve: impl Fn(usize, Matrix<T>, &mut Matrix<T>),
) -> Result<Tensor> {
    let batch = batch::common(matrices, sides, left)?;
    let systems = read(args, matrices, &batch)?.into_iter().zip(read(args, sides, &batch)?);
    let solutions = systems.enumerate().map(|(at, (matrix, sides))| {
        let mut sides = sides.transposed_if(!left);
        solve(at, matrix, &mut sides);
        sides.transposed_if(!left)
    });
    write(args, &solutions.collect::<Vec<_>>(), &batch, split(sides)?.1)
}

fn substitute<T: Real>(args: &Args, system: [&Tensor; 2], left: bool, is_transposed: bool) -> Result<Tensor> {
    let triangle = if args.flag("upper") != is_transposed { Triangle::Upper } else { Triangle::Lower };
    let diagonal = if args.flag("unitriangular") { Diagonal::Ones } else { Diagonal::Stored };
    solve_each::<T>(args, system, left, |_, matrix, sides| {
        matrix.transposed_if(is_transposed).substitute(triangle, diagonal, sides)
    })
}

fn solve_triangular<T: Real>(args: &Args) -> Result<Tensor> {
    substitute::<T>(args, [args.input()?, args.tensor("B")?], args.flag("left"), !args.flag("left"))
}

/// The older op, which also gives the matrices back.
fn triangular_solve<T: Real>(args: &Args) -> Result<[Tensor; 2]> {
    let matrices = args.tensor("A")?;
    let solution = substitute::<T>(args, [matrices, args.input()?], true, args.flag("transpose"))?;
    let shape = [split(&solution)?.0, &split(matrices)?.1].concat();
    Ok([solution, matrices.expand(&shape)?])
}

fn cholesky<T: Real>(args: &Args) -> Result<[Tensor; 2]> {
    let turned = |it: &Tensor| if args.flag("upper") { Ok(it.clone()) } else { it.transpose(-2, -1) };
    let (batch, size) = split_square(args.input()?)?;
    let mut factors = read::<T>(args, &turned(args.input()?)?, batch)?;
    let statuses: Vec<Status> = factors.iter_mut().map(Matrix::cholesky).collect();
    Ok([turned(&write(args, &factors, batch, [size; 2])?.triu(0)?)?, reported(args, &statuses, batch)?])
}

fn solve_by_cholesky<T: Real>(args: &Args, system: [&Tensor; 2]) -> Result<Tensor> {
    solve_each::<T>(args, system, true, |_, factor, sides| {
        let lower = factor.transposed_if(args.flag("upper"));
        lower.substitute(Triangle::Lower, Diagonal::Stored, sides);
        lower.transposed().substitute(Triangle::Upper, Diagonal::Stored, sides);
    })
}

fn cholesky_solve<T: Real>(args: &Args) -> Result<Tensor> {
    solve_by_cholesky::<T>(args, [args.tensor("input2")?, args.input()?])
}

fn cholesky_inverse<T: Real>(args: &Args) -> Result<Tensor> {
    let (factor, identity) = (args.input()?, identity_like(args.input()?)?);
    ensure!(factor.diagonal(0, -2, -1)?.all()?.item()? != 0.0, "a factor is singular, since its diagonal has a 0");
    solve_by_cholesky::<T>(args, [factor, &identity])
}

/// Both factors in one matrix, the pivots, and the statuses.
fn lu_of<T: Real>(args: &Args, matrices: &Tensor) -> Result<[Tensor; 3]> {
    let ((batch, [rows, columns]), pivots) = (split(matrices)?, args.flag("pivot") || !args.has("pivot"));
    let mut factors = read::<T>(args, matrices, batch)?;
    let (swaps, statuses): (Vec<_>, Vec<_>) = factors.iter_mut().map(|matrix| matrix.lu(pivots)).unzip();
    let swaps: Vec<i32> = swaps.into_iter().flatten().map(|row| row as i32 + 1).collect();
    Ok([
        write(args, &factors, batch, [rows, columns])?,
        Tensor::from_slice(&swaps, &[batch, &[rows.min(columns)]].concat(), &args.device)?,
        reported(args, &statuses, batch)?,
    ])
}

fn lu_factor<T: Real>(args: &Args) -> Result<[Tensor; 3]> {
    lu_of::<T>(args, args.tensor("A")?)
}

fn unpacked<T: Real>(args: &Args, [factors, pivots]: [&Tensor; 2], wants: [bool; 2]) -> Result<[Tensor; 3]> {
    let ((batch, [rows, columns]), [wants_permutation, wants_factors]) = (split(factors)?, wants);
    let mut results = [absent::<T>(args)?, absent::<T>(args)?, absent::<T>(args)?];
    if wants_permutation {
        batch::check_room::<T>(args, batch, [rows; 2])?;
        let permutations = read_swaps(args, pivots, factors, batch)?.into_iter().map(|swaps| {
            let mut permutation = Matrix::<T>::identity(rows as usize, rows as usize);
            swaps.into_iter().enumerate().rev().for_each(|(step, row)| permutation.swap_rows(step, row));
            permutation
        });
        results[0] = write(args, &permutations.collect::<Vec<_>>(), batch, [rows; 2])?;
    }
    if wants_factors {
        results[1] = factors.slice(-1, ..rows.min(columns))?.tril(-1)?;
        results[1].diagonal(0, -2, -1)?.fill_(1)?;
        results[2] = factors.slice(-2, ..rows.min(columns))?.triu(0)?;
    }
    Ok(results)
}

fn lu_unpack<T: Real>(args: &Args) -> Result<[Tensor; 3]> {
    let wants = ["unpack_pivots", "unpack_data"].map(|name| args.flag(name));
    unpacked::<T>(args, [args.tensor("LU_data")?, args.tensor("LU_pivots")?], wants)
}

fn lu<T: Real>(args: &Args) -> Result<[Tensor; 3]> {
    let [factors, pivots, _] = lu_factor::<T>(args)?;
    unpacked::<T>(args, [&factors, &pivots], [args.flag("pivot"), true])
}

/// With `adjoint`, the system is that of the transpose of what was factorised.
fn solve_by_lu<T: Real>(
    args: &Args,
    [factors, pivots, sides]: [&Tensor; 3],
    left: bool,
    adjoint: bool,
) -> Result<Tensor> {
    let swaps = read_swaps(args, pivots, factors, &batch::common(factors, sides, left)?)?;
    solve_each::<T>(args, [factors, sides], left, |at, factors, sides| {
        let swaps = swaps[at].iter().enumerate();
        if left != adjoint {
            swaps.for_each(|(step, &row)| sides.swap_rows(step, row));
            factors.substitute(Triangle::Lower, Diagonal::Ones, sides);
            factors.substitute(Triangle::Upper, Diagonal::Stored, sides);
        } else {
            let factors = factors.transposed();
            factors.substitute(Triangle::Lower, Diagonal::Stored, sides);
            factors.substitute(Triangle::Upper, Diagonal::Ones, sides);
            swaps.rev().for_each(|(step, &row)| sides.swap_rows(step, row));
        }
    })
}

fn lu_solve<T: Real>(args: &Args) -> Result<Tensor> {
    let system = [args.tensor("LU")?, args.tensor("pivots")?, args.tensor("B")?];
    solve_by_lu::<T>(args, system, args.flag("left"), args.flag("adjoint"))
}

/// As [`lu_of`], for `A` or its transpose. A backward pass reads the factors, so this has to be PyTorch's choice.
fn lu_of_square<T: Real>(args: &Args, transposes: bool) -> Result<[Tensor; 3]> {
    let matrices = args.tensor("A")?;
    split_square(matrices)?;
    lu_of::<T>(args, &if transposes { matrices.transpose(-2, -1)? } else { matrices.clone() })
}

fn solve<T: Real>(args: &Args) -> Result<[Tensor; 4]> {
    let (matrices, sides) = (args.tensor("A")?, args.tensor("B")?);
    let transposes = args.device.conventions().solves_by_transpose && matrices.is_contiguous();
    let [factors, pivots, statuses] = lu_of_square::<T>(args, transposes)?;
    let are_vectors = sides.rank() == 1 || sides.shape() == pivots.shape();
    let sides = if are_vectors { sides.unsqueeze(-1)? } else { sides.clone() };
    let solution = solve_by_lu::<T>(args, [&factors, &pivots, &sides], args.flag("left"), transposes)?;
    Ok([if are_vectors { solution.squeeze(-1)? } else { solution }, factors, pivots, statuses])
}

fn inverse<T: Real>(args: &Args) -> Result<[Tensor; 2]> {
    let [factors, pivots, statuses] = lu_of_square::<T>(args, false)?;
    Ok([solve_by_lu::<T>(args, [&factors, &pivots, &identity_like(&factors)?], true, false)?, statuses])
}

/// For each matrix, `N` functions of the numbers whose product is its determinant. Then its factors and pivots.
fn of_determinant<T: Real, const N: usize>(args: &Args, functions: [fn(&[T]) -> T; N]) -> Result<Vec<Tensor>> {
    let [factors, pivots, _] = lu_of_square::<T>(args, args.tensor("A")?.is_contiguous())?;
    let (batch, _) = split(&factors)?;
    let signed = |(matrix, swaps): (Matrix<T>, Vec<usize>)| -> Vec<T> {
        let pivots = matrix.diagonal().zip(swaps).enumerate();
        pivots.map(|(step, (pivot, row))| if step == row { pivot } else { -pivot }).collect()
    };
    let all = read(args, &factors, batch)?.into_iter().zip(read_swaps(args, &pivots, &factors, batch)?);
    let all: Vec<Vec<T>> = all.map(signed).collect();
    let results = functions.map(|function| {
        Tensor::from_slice(&all.iter().map(|numbers| function(numbers)).collect::<Vec<T>>(), batch, &args.device)
    });
    results.into_iter().chain([Ok(factors), Ok(pivots)]).collect()
}

fn determinant<T: Real>(args: &Args) -> Result<Vec<Tensor>> {
    of_determinant::<T, 1>(args, [|numbers| numbers.iter().fold(T::ONE, |product, &number| product * number)])
}

fn log_determinant<T: Real>(args: &Args) -> Result<Vec<Tensor>> {
    let sign = |numbers: &[T]| {
        let sign_of = |&number: &T| f64::from(i8::from(number > T::ZERO) - i8::from(number < T::ZERO));
        T::rounded(numbers.iter().map(sign_of).product())
    };
    let log = |numbers: &[T]| T::rounded(numbers.iter().fold(0.0, |sum, number| sum + libm::log(number.size())));
    of_determinant::<T, 2>(args, [sign, log])
}

fn qr<T: Real>(args: &Args) -> Result<[Tensor; 2]> {
    let (matrices, mode) = (args.tensor("A")?, args.text("mode"));
    let (batch, [rows, columns]) = split(matrices)?;
    let [width, height] = match mode {
        "reduced" => [rows.min(columns); 2],
        "complete" => [rows; 2],
        "r" => [0, rows.min(columns)],
        _ => return Err(error!("there is no mode {mode}")),
    };
    batch::check_room::<T>(args, batch, [rows, width])?;
    let mut rights = read::<T>(args, matrices, batch)?;
    let lefts: Vec<_> = rights.iter_mut().map(|matrix| matrix.qr(width as usize)).collect();
    let q = if mode == "r" { absent::<T>(args)? } else { write(args, &lefts, batch, [rows, width])? };
    Ok([q, write(args, &rights, batch, [rows, columns])?.slice(-2, ..height)?.triu(0)?])
}

ops! {
    CHOLESKY = solver!("linalg_cholesky_ex(self, *, upper=False, check_errors=False)", cholesky);
    CHOLESKY_SOLVE = solver!("cholesky_solve(self, input2, upper=False)", cholesky_solve);
    CHOLESKY_INVERSE = solver!("cholesky_inverse(self, upper=False)", cholesky_inverse);
    LU_FACTOR = solver!("linalg_lu_factor_ex(A, *, pivot=True, check_errors=False)", lu_factor);
    LU = solver!("linalg_lu(A, *, pivot=True)", lu);
    LU_UNPACK = solver!("lu_unpack(LU_data, LU_pivots, unpack_data=True, unpack_pivots=True)", lu_unpack);
    LU_SOLVE = solver!("linalg_lu_solve(LU, pivots, B, *, left=True, adjoint=False)", lu_solve);
    SOLVE = solver!("_linalg_solve_ex(A, B, *, left=True, check_errors=False)", solve);
    INVERSE = solver!("linalg_inv_ex(A, *, check_errors=False)", inverse);
    DETERMINANT = solver!("_linalg_det(A)", determinant);
    LOG_DETERMINANT = solver!("_linalg_slogdet(A)", log_determinant);
    QR = solver!("linalg_qr(A, mode=reduced)", qr);

    SOLVE_TRIANGULAR =
        solver!("linalg_solve_triangular(self, B, *, upper, left=True, unitriangular=False)", solve_triangular);

    TRIANGULAR_SOLVE =
        solver!("triangular_solve(self, A, upper=True, transpose=False, unitriangular=False)", triangular_solve);

    CHECK_ERRORS = Op::new("_linalg_check_errors(info, api_name, *, is_matrix)", |args| {
        check_statuses(&args.tensor("info")?.to_vec()?, args.text("api_name")).map(|()| Value::None)
    });
}
