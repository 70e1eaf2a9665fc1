//! More reductions, running folds, order statistics and distances.

use super::math::logaddexp;
use super::operands::narrow;
use crate::dispatch::{Args, Op, Value, apply, ops};
use crate::error::ensure;
use crate::ops::extremes::{AMAX, AMIN};
use crate::ops::functions::sign;
use crate::ops::reductions::{
    ALL_TRUE, Folded, MEAN_DIMS, STD, SUM_DIMS, VAR, VECTOR_NORM, fold_all, fold_running, typed_input,
};
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::Fold;

/// Two ops on the same arguments.
fn both(schema: &'static str, ops: fn() -> [&'static Op; 2]) -> Op {
    Op::new(schema, move |args| ops().map(|op| args.call_with(op, [])).into_iter().collect::<Result<Vec<_>>>())
}

/// The running extreme, and the last place that had it.
fn running_extreme(args: &Args, fold: Fold) -> Result<[Tensor; 2]> {
    let (input, dim) = (args.input()?, args.dim_of("self")?);
    let values = launch::scan(fold, input, dim)?;
    let places = launch::compute([input, &values, &args.positions_along(input, dim)?], DType::I64, |[x, most, at]| {
        at.like(0.0).unless(x.eq(most) | x.is_nan(), at)
    })?;
    Ok([values, launch::scan(Fold::Max, &places, dim)?])
}

/// Each round adds what lies twice as far back.
fn logcumsumexp(args: &Args) -> Result<Tensor> {
    let (sums, dim) = (args.wide("self")?.copy()?, args.int("dim")?);
    let size = sums.size(dim)?;
    for reach in (0..62).map(|round| 1 << round).take_while(|&reach| reach < size) {
        let (earlier, later) = (narrow(&sums, dim, 0, size - reach)?, narrow(&sums, dim, reach, size - reach)?);
        launch::store([&later], [&later, &earlier], |[x, y]| [logaddexp(x, y)])?;
    }
    args.like("self", sums)
}

/// The value that sorting would put at a place, and where it is. `place` is given the sorted values and `dim`.
fn ranked(args: &Args, place: impl Fn(&Tensor, i64) -> Result<Tensor>) -> Result<Value> {
    let (given, is_along) = (args.input()?, args.has("dim"));
    let input = if is_along && given.rank() > 0 { given.clone() } else { given.reshape(&[given.numel()])? };
    let (dim, folded) = (args.int_or("dim", 0)?, Folded::of(args)?);
    if !is_along && given.numel() == 0 && given.dtype().is_float() {
        return Ok(Tensor::full(&[], f64::NAN, given.dtype(), &args.device)?.into());
    }
    folded.check_not_empty()?;
    let [sorted, order] = input.sort(dim, false)?;
    let places = order.gather(dim, &place(&sorted, dim)?)?;
    let values = input.gather(dim, &places)?;
    match (is_along, given.rank()) {
        (false, _) => Ok(values.view(&[])?.into()),
        (_, 0) => Ok([values.view(&[])?, places.view(&[])?].into()),
        _ => Ok([folded.finish(&values)?, folded.finish(&places)?].into()),
    }
}

/// How many values along `dim` are no NaN.
fn numbers(values: &Tensor, dim: i64) -> Result<Tensor> {
    values.eq(values)?.sum_dims(&[dim], true)
}

/// The first NaN, if there is one.
fn median(args: &Args) -> Result<Value> {
    ranked(args, |sorted, dim| {
        let (count, size) = (numbers(sorted, dim)?, sorted.size(dim)?);
        count.lt(size)?.choose(&count, (size - 1) / 2)
    })
}

fn nanmedian(args: &Args) -> Result<Value> {
    ranked(args, |sorted, dim| numbers(sorted, dim)?.sub(1)?.clamp_min(0)?.floor_divide(2))
}

/// The least of the most frequent values, and its last place.
fn mode(args: &Args) -> Result<Value> {
    ranked(args, |sorted, dim| {
        let (size, axis) = (sorted.size(dim)?, crate::shape::wrap_dim(dim, sorted.rank())?);
        let earlier = Tensor::cat(&[narrow(sorted, dim, 0, 1)?, narrow(sorted, dim, 0, size - 1)?], dim)?;
        let places = args.positions_along(sorted, axis)?;
        let run_starts = launch::scan(Fold::Max, &sorted.ne(earlier)?.choose(&places, 0)?, axis)?;
        places.sub(run_starts)?.argmax(dim, true)
    })
}

fn power_sum(args: &Args) -> Result<Value> {
    let (input, dtype) = typed_input(args)?;
    let powers = input.to_dtype(crate::ops::promotion::wide(dtype))?.abs()?.pow(args.float("ord")?)?;
    let sums = args.call_with(&SUM_DIMS, [("self", powers.into()), ("dtype", Value::None)])?;
    Ok(sums.into_tensor()?.to_dtype(dtype)?.into())
}

fn norm(args: &Args, input: Tensor) -> Result<Value> {
    args.call_with(&VECTOR_NORM, [("self", input.into()), ("ord", args.float_or("p", 2.0).into())])
}

fn renorm(args: &Args) -> Result<Tensor> {
    let (input, dim, bound) = (args.wide("self")?, args.dim_of("self")?, args.float("maxnorm")?);
    ensure!(
        input.rank() >= 2 && args.float("p")? > 0.0 && bound >= 0.0,
        "it takes a matrix, and p and maxnorm above 0"
    );
    let others: Vec<i64> = (0..input.rank() as i64).filter(|&other| other != dim as i64).collect();
    let norms = input.vector_norm(args.float("p")?, &others, true)?;
    launch::compute([&input, &norms], args.input()?.dtype(), |[x, norm]| {
        x.unless(norm.gt(bound), x * (bound / (norm + 1e-7)))
    })
}

/// `[.., rows of left, rows of right, features]`.
fn differences(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    ensure!(
        left.rank() >= 2 && right.rank() >= 2 && left.size(-1)? == right.size(-1)?,
        "the rows must have one length"
    );
    left.unsqueeze(-2)?.sub(right.unsqueeze(-3)?)
}

fn distances(args: &Args, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let (differences, order) = (differences(left, right)?, args.float("p")?);
    ensure!(order >= 0.0, "p must not be negative");
    if left.size(-1)? == 0 { differences.sum_dims(&[-1], false) } else { differences.vector_norm(order, &[-1], false) }
}

/// The gradient of `left`. A distance of 0 has none.
fn distances_backward(args: &Args, [grad, left, right, distances]: [&Tensor; 4]) -> Result<Tensor> {
    let (differences, order) = (differences(left, right)?, args.float("p")?);
    let (grad, distances) = (grad.unsqueeze(-1)?, distances.unsqueeze(-1)?);
    let terms = launch::compute([&grad, &differences, &distances], left.dtype(), |[grad, x, distance]| match order {
        0.0 => x.like(0.0),
        1.0 => grad * sign(x),
        f64::INFINITY => grad * sign(x).unless(x.abs().ne(distance), 0.0),
        2.0 => (grad * x / distance).unless(distance.eq(0.0), 0.0),
        _ => (grad * sign(x) * (x.abs() / distance).pow(order - 1.0)).unless(distance.eq(0.0) | x.eq(0.0), 0.0),
    })?;
    terms.sum_dims(&[-2], false)
}

/// The pairs of rows that `pdist` lists, as a mask.
fn pairs(args: &Args) -> Result<Tensor> {
    let [rows, _] = args.input()?.dims()?;
    Tensor::ones(&[rows, rows], DType::Bool, &args.device)?.triu(1)
}

fn pdist_backward(args: &Args) -> Result<Tensor> {
    let (input, pairs) = (args.wide("self")?, pairs(args)?);
    let [grad, distances] = ["grad_output", "pdist"].map(|name| {
        let zeros = Tensor::zeros(pairs.shape(), input.dtype(), &args.device)?;
        let upper = apply!(super::indexing::MASKED_SCATTER, zeros, &pairs, args.wide(name)?)?;
        upper.add(upper.t()?)
    });
    args.like("self", distances_backward(args, [&grad?, &input, &input, &distances?])?)
}

ops! {
    PROD = Op::new("prod(self, *, dtype=None)", |args| fold_all(args, Fold::Product));
    IS_ALL_TRUE = Op::new("_is_all_true(self)", |args| args.call_with(&ALL_TRUE, []));
    IS_ANY_TRUE = Op::new("_is_any_true(self)", |args| args.input()?.any());
    AMINMAX = both("aminmax(self, *, dim=None, keepdim=False)", || [&AMIN, &AMAX]);
    VAR_MEAN = both("var_mean.correction(self, dim=None, *, correction=None, keepdim=False)", || [&VAR, &MEAN_DIMS]);
    STD_MEAN = both("std_mean.correction(self, dim=None, *, correction=None, keepdim=False)", || [&STD, &MEAN_DIMS]);

    NANSUM = Op::new("nansum(self, dim=None, keepdim=False, *, dtype=None)", |args| {
        args.call_with(&SUM_DIMS, [("self", args.input()?.masked_fill(&args.input()?.isnan()?, 0)?.into())])
    });

    COUNT_NONZERO =
        Op::new("count_nonzero(self, dim=None)", |args| args.input()?.ne(0)?.sum_dims(&args.ints("dim")?, false));

    TRACE = Op::new("trace(self)", |args| {
        args.input()?.dims::<2>()?;
        args.input()?.diagonal(0, 0, 1)?.sum()
    });

    CUMPROD = Op::new("cumprod(self, dim, *, dtype=None)", |args| fold_running(args, Fold::Product));
    CUMMAX = Op::new("cummax(self, dim)", |args| running_extreme(args, Fold::Max));
    CUMMIN = Op::new("cummin(self, dim)", |args| running_extreme(args, Fold::Min));
    LOGCUMSUMEXP = Op::new("logcumsumexp(self, dim)", logcumsumexp);

    SORT = Op::new("sort(self, dim=-1, descending=False)", |args| {
        args.input()?.sort(args.int("dim")?, args.flag("descending"))
    });
    MEDIAN = Op::new("median(self)", median);
    MEDIAN_DIM = Op::new("median.dim(self, dim, keepdim=False)", median);
    NANMEDIAN = Op::new("nanmedian(self)", nanmedian);
    NANMEDIAN_DIM = Op::new("nanmedian.dim(self, dim, keepdim=False)", nanmedian);
    MODE = Op::new("mode(self, dim=-1, keepdim=False)", mode);

    KTHVALUE = Op::new("kthvalue(self, k, dim=-1, keepdim=False)", |args| {
        ranked(args, |sorted, dim| numbers(sorted, dim)?.full_like(args.int("k")?.saturating_sub(1)))
    });

    NORM = Op::new("norm.Scalar(self, p=2)", |args| norm(args, args.input()?.clone()));
    NORM_DIMS = Op::new("norm.ScalarOpt_dim(self, p, dim, keepdim=False)", |args| norm(args, args.input()?.clone()));
    NORM_AS = Op::new("norm.ScalarOpt_dtype(self, p, *, dtype)", |args| norm(args, args.input()?.clone()));

    NORM_DIMS_AS =
        Op::new("norm.ScalarOpt_dim_dtype(self, p, dim, keepdim, *, dtype)", |args| norm(args, args.input()?.clone()));

    POWER_SUM = Op::new("linalg__powsum(self, ord=2, dim=None, keepdim=False, *, dtype=None)", power_sum);
    RENORM = Op::new("renorm(self, p, dim, maxnorm)", renorm);

    DIST = Op::new("dist(self, other, p=2)", |args| norm(args, args.input()?.sub(args.tensor("other")?)?));

    CDIST = Op::new("_cdist_forward(x1, x2, p, compute_mode)", |args| {
        args.like("x1", distances(args, &args.wide("x1")?, &args.wide("x2")?)?)
    });

    CDIST_BACKWARD = Op::new("_cdist_backward(grad_output, x1, x2, p, cdist)", |args| {
        let [grad, left, right, distances] = ["grad_output", "x1", "x2", "cdist"].map(|name| args.wide(name));
        args.like("x1", distances_backward(args, [&grad?, &left?, &right?, &distances?])?)
    });

    PDIST = Op::new("_pdist_forward(self, p=2)", |args| {
        let input = args.wide("self")?;
        args.like("self", apply!(super::indexing::MASKED_SELECT, distances(args, &input, &input)?, pairs(args)?)?)
    });

    PDIST_BACKWARD = Op::new("_pdist_backward(grad_output, self, p, pdist)", pdist_backward);

    /// As `torch.cdist` is for many rows, with the cancellation that it is known for.
    EUCLIDEAN_DIST = Op::new("_euclidean_dist(x1, x2)", |args| {
        let (left, right) = (args.float_tensor("x1")?, args.float_tensor("x2")?);
        let [left_squares, right_squares] = [left, right].map(|rows| rows.pow(2)?.sum_dims(&[-1], true));
        let (left_squares, right_squares) = (left_squares?, right_squares?);
        let left = Tensor::cat(&[left.mul(-2)?, left_squares.clone(), left_squares.ones_like()?], -1)?;
        let right = Tensor::cat(&[right.clone(), right_squares.ones_like()?, right_squares], -1)?;
        left.matmul(&right.transpose(-2, -1)?)?.clamp_min(0)?.sqrt()
    });
}
