//! Sums, products and norms over dimensions.

use super::methods::methods;
use super::promotion::wide;
use crate::dispatch::{Args, Derivative, Op, Precision::Full, Value, apply, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::{Class, Expr, Fold};
use smallvec::{SmallVec, smallvec};

/// The dimensions of `self` that an op folds, by its `dim` and `keepdim`. With none listed, it folds all.
pub(super) struct Folded {
    pub mask: SmallVec<[bool; 8]>,
    shape: Shape,
    keeps_dims: bool,
}

impl Folded {
    pub fn of(args: &Args) -> Result<Folded> {
        let (shape, dims) = (args.shape("self")?, args.ints("dim")?);
        let mask = if dims.is_empty() { smallvec![true; shape.len()] } else { shape::dim_mask(&dims, shape.len())? };
        Ok(Folded { mask, shape: shape.into(), keeps_dims: args.flag("keepdim") })
    }

    /// How many values make one result.
    pub fn count(&self) -> i64 {
        shape::marked_count(&self.shape, &self.mask)
    }

    pub fn dims(&self) -> Shape {
        shape::marked_dims(&self.mask)
    }

    /// From a kernel's result to the op's.
    pub fn finish(&self, kept: &Tensor) -> Result<Tensor> {
        let remaining = self.shape.iter().zip(&self.mask).filter(|(_, is_folded)| !**is_folded).map(|(&size, _)| size);
        if self.keeps_dims { Ok(kept.clone()) } else { kept.view(&remaining.collect::<Shape>()) }
    }

    /// The reverse: something of the result's shape, made to broadcast with the input.
    pub fn restore(&self, result: &Tensor) -> Result<Tensor> {
        let kept = shape::collapsed(&self.shape, &self.mask);
        if self.keeps_dims || result.rank() == 0 { Ok(result.clone()) } else { result.reshape(&kept) }
    }

    pub fn check_not_empty(&self) -> Result<()> {
        ensure!(self.count() > 0, Index: "a dimension of size 0 has no greatest or least value");
        Ok(())
    }
}

/// `self` as the `dtype` argument asks, and the result's dtype. A program widens without a copy.
pub(super) fn typed_input(args: &Args) -> Result<(Tensor, DType)> {
    let input = args.input()?;
    let dtype = args.dtype_or(if input.dtype().is_float() { input.dtype() } else { DType::I64 });
    Ok((if dtype == wide(dtype) { input.clone() } else { input.to_dtype(dtype)? }, dtype))
}

pub(super) fn fold_all(args: &Args, fold: Fold) -> Result<Tensor> {
    let (folded, (input, dtype)) = (Folded::of(args)?, typed_input(args)?);
    let [kept] = launch::fold([&input], &folded.mask, [(fold, dtype)], |[x]| [x.cast(class_of(dtype))])?;
    folded.finish(&kept)
}

pub(super) fn fold_running(args: &Args, fold: Fold) -> Result<Tensor> {
    let (input, dtype) = typed_input(args)?;
    launch::scan(fold, &input.to_dtype(dtype)?, args.dim_of("self")?)
}

/// The mean over the marked dimensions, which stay with size 1.
pub(super) fn mean_over(input: &Tensor, mask: &[bool], dtype: DType) -> Result<Tensor> {
    let count = shape::marked_count(input.shape(), mask);
    let sum = launch::total([input], mask, wide(dtype), |[x]| x.cast(class_of(dtype)))?;
    launch::compute([&sum], dtype, |[sum]| sum / count as f64)
}

pub(super) fn squared_deviations(input: &Tensor, mean: &Tensor, mask: &[bool]) -> Result<Tensor> {
    launch::total([input, mean], mask, mean.dtype(), |[x, mean]| {
        let deviation = x - mean;
        deviation * deviation
    })
}

fn spread_evenly(d: &Derivative) -> Result<Tensor> {
    Folded::of(d)?.restore(d.grad)?.expand(d.shape("self")?)
}

fn sum(schema: &'static str) -> Op {
    Op::new(schema, |args| fold_all(args, Fold::Sum)).grad("self", "", spread_evenly).precision(Full)
}

fn mean(schema: &'static str) -> Op {
    let forward = |args: &Args| {
        let (folded, (input, dtype)) = (Folded::of(args)?, typed_input(args)?);
        ensure!(dtype.is_float(), "a mean needs a float dtype");
        folded.finish(&mean_over(&input, &folded.mask, dtype)?)
    };
    Op::new(schema, forward).grad("self", "", |d| spread_evenly(d)?.div(Folded::of(d)?.count()))
}

/// A product as a tree of multiplications, whose derivative never divides by an element.
fn product_of_pairs(args: &Args) -> Result<Tensor> {
    let (input, dim) = (args.input()?, args.int("dim")?);
    let mut factors = if input.rank() == 0 { input.unsqueeze(0)? } else { input.transpose(dim, -1)? }.widened()?;
    while factors.size(-1)? != 1 {
        let length = factors.size(-1)?;
        let even = factors.pad(&[0, if length == 0 { 2 } else { length % 2 }], 1)?;
        factors = even.slice_by(-1, 0.., 2)?.mul(even.slice_by(-1, 1.., 2)?)?;
    }
    Folded::of(args)?.finish(&if input.rank() == 0 { factors.squeeze(0)? } else { factors.transpose(dim, -1)? })
}

fn degrees_of_freedom(args: &Args) -> Result<f64> {
    Ok((Folded::of(args)?.count() as f64 - args.float_or("correction", 1.0)).max(0.0))
}

fn variance(args: &Args, finish: fn(Expr) -> Expr) -> Result<Tensor> {
    let (folded, input, divisor) = (Folded::of(args)?, args.float_tensor("self")?, degrees_of_freedom(args)?);
    let mean = mean_over(input, &folded.mask, wide(input.dtype()))?;
    let [squares, drift] = launch::fold([input, &mean], &folded.mask, [(Fold::Sum, mean.dtype()); 2], |[x, mean]| {
        let deviation = x - mean;
        [deviation * deviation, deviation]
    })?;
    folded.finish(&launch::compute([&squares, &drift], input.dtype(), |[squares, drift]| {
        // Taking out the mean's rounding error gives equal values a variance of exactly 0.
        let corrected = (squares - drift * (drift / folded.count() as f64)).max(0.0);
        finish(corrected.unless(squares.eq(f64::INFINITY), squares) / divisor)
    })?)
}

fn variance_backward(d: &Derivative, grad: &Tensor) -> Result<Tensor> {
    let (folded, input) = (Folded::of(d)?, d.input()?);
    if input.numel() == 0 {
        return input.zeros_like();
    }
    let deviations = input.sub(input.mean_dims(&folded.dims(), true)?)?;
    folded.restore(grad)?.mul(2.0 / degrees_of_freedom(d)?)?.mul(deviations)
}

fn vector_norm(args: &Args) -> Result<Tensor> {
    args.float_tensor("self")?;
    let (folded, (input, dtype), order) = (Folded::of(args)?, typed_input(args)?, args.float("ord")?);
    ensure!(dtype.is_float(), "a norm needs a float dtype");
    let fold = match order {
        f64::INFINITY => Fold::Max,
        f64::NEG_INFINITY => Fold::Min,
        _ => Fold::Sum,
    };
    if order < 0.0 || order.is_infinite() {
        folded.check_not_empty()?;
    }
    let has_root = fold == Fold::Sum && order != 0.0 && order != 1.0;
    let [total] = launch::fold([&input], &folded.mask, [(fold, wide(dtype))], |[x]| {
        let x = x.cast(class_of(dtype));
        [match order {
            0.0 => x.ne(0.0).cast(x.class()),
            2.0 => x * x,
            _ if has_root => x.abs().pow(order),
            _ => x.abs(),
        }]
    })?;
    folded.finish(&launch::compute([&total], dtype, |[total]| match order {
        2.0 => total.sqrt(),
        _ if has_root => total.pow(1.0 / order),
        _ => total,
    })?)
}

/// A norm of 0 has the gradient 0, as in PyTorch.
fn vector_norm_backward(d: &Derivative) -> Result<Tensor> {
    let (folded, x, order) = (Folded::of(d)?, d.input()?, d.float("ord")?);
    let (grad, norm) = (folded.restore(d.grad)?, folded.restore(d.result(0)?)?);
    match order {
        0.0 => x.zeros_like(),
        1.0 => x.sign()?.mul(grad),
        2.0 => grad.mul(x.div(&norm)?.masked_fill(&norm.eq(0)?, 0)?),
        _ if order.is_infinite() => {
            let is_extreme = x.abs()?.eq(&norm)?.logical_or(x.isnan()?)?;
            x.sign()?.mul(grad.div(is_extreme.sum_dims(&folded.dims(), true)?)?.mul(is_extreme)?)
        }
        ..1.0 => {
            x.sign()?.mul(x.abs()?.pow(order - 1.0)?)?.masked_fill(&x.eq(0)?, 0)?.mul(grad)?.mul(norm.pow(1.0 - order)?)
        }
        _ => {
            let signed_power =
                if order < 2.0 { x.sign()?.mul(x.abs()?.pow(order - 1.0)?) } else { x.mul(x.abs()?.pow(order - 2.0)?) };
            signed_power?.mul(grad.div(norm.pow(order - 1.0)?)?.masked_fill(&norm.eq(0)?, 0)?)
        }
    }
}

fn logsumexp(args: &Args) -> Result<Tensor> {
    let (folded, input) = (Folded::of(args)?, args.input()?);
    let dtype = if input.dtype().is_float() { input.dtype() } else { DType::F32 };
    let [most] = launch::fold([input], &folded.mask, [(Fold::Max, wide(dtype))], |[x]| [x.cast(class_of(dtype))])?;
    launch::store([&most], [&most], |[most]| [most.unless(most.abs().eq(f64::INFINITY), 0.0)])?;
    let sum = launch::total([input, &most], &folded.mask, wide(dtype), |[x, most]| (x - most).exp())?;
    folded.finish(&launch::compute([&sum, &most], dtype, |[sum, most]| sum.log() + most)?)
}

fn truth_test(schema: &'static str, fold: Fold) -> Op {
    let forward = move |args: &Args| {
        let (mut folded, input) = (Folded::of(args)?, args.input()?);
        if args.has("dim") && args.ints("dim")?.is_empty() {
            folded.mask.fill(false);
        }
        let [kept] = launch::fold([input], &folded.mask, [(fold, DType::Bool)], |[x]| [x.cast(Class::Bool)])?;
        // PyTorch still answers bytes with bytes.
        folded.finish(&kept)?.to_dtype(if input.dtype() == DType::U8 { DType::U8 } else { DType::Bool })
    };
    Op::new(schema, forward).constant()
}

ops! {
    SUM = sum("sum(self, *, dtype=None)");
    SUM_DIMS = sum("sum.dim_IntList(self, dim, keepdim=False, *, dtype=None)");
    MEAN = mean("mean(self, *, dtype=None)");
    MEAN_DIMS = mean("mean.dim(self, dim, keepdim=False, *, dtype=None)");

    PROD = Op::new("prod.dim_int(self, dim, keepdim=False, *, dtype=None)", |args| fold_all(args, Fold::Product))
        .grad("self", "self", |d| d.through(product_of_pairs))
        .precision(Full);

    VAR = Op::new("var.correction(self, dim=None, *, correction=None, keepdim=False)", |args| variance(args, |x| x))
        .grad("self", "self", |d| variance_backward(d, d.grad));

    STD = Op::new("std.correction(self, dim=None, *, correction=None, keepdim=False)", |args| {
        variance(args, |x| x.sqrt())
    })
    .grad("self", "self result", |d| {
        variance_backward(d, &d.grad.div(d.result(0)?.mul(2)?)?.masked_fill(&d.result(0)?.eq(0)?, 0)?)
    });

    VECTOR_NORM = Op::new("linalg_vector_norm(self, ord=2, dim=None, keepdim=False, *, dtype=None)", vector_norm)
        .grad("self", "self result", vector_norm_backward)
        .precision(Full);

    LOGSUMEXP = Op::new("logsumexp(self, dim, keepdim=False)", logsumexp)
        .grad("self", "self result", |d| {
            let folded = Folded::of(d)?;
            folded.restore(d.grad)?.mul(d.input()?.sub(folded.restore(d.result(0)?)?)?.exp()?)
        })
        .precision(Full);

    CUMSUM = Op::new("cumsum(self, dim, *, dtype=None)", |args| fold_running(args, Fold::Sum))
        .grad("self", "", |d| {
            let dim = d.int("dim")?;
            d.grad.flip(&[dim])?.cumsum(dim)?.flip(&[dim])
        })
        .precision(Full);

    ANY = truth_test("any.dims(self, dim=None, keepdim=False)", Fold::Sum);
    ALL_TRUE = truth_test("all.dims(self, dim=None, keepdim=False)", Fold::Product);
}

methods! {
    /// The sum of all elements. That of integers is an `i64`.
    fn sum() = SUM;
    /// The sum over these dimensions, or over all if none are given. With `keepdim` they stay, with size 1.
    fn sum_dims(dims: &[i64], keepdim: bool) = SUM_DIMS;
    /// The mean of all elements.
    fn mean() = MEAN;
    /// The mean over these dimensions, or over all if none are given.
    fn mean_dims(dims: &[i64], keepdim: bool) = MEAN_DIMS;
    /// The product along a dimension.
    fn prod(dim: i64, keepdim: bool) = PROD;
    /// The variance over these dimensions, or over all if none are given. The divisor is their size less `correction`.
    fn var(dims: &[i64], correction: i64, keepdim: bool) = VAR;
    /// The square root of [`var`](Tensor::var).
    fn std(dims: &[i64], correction: i64, keepdim: bool) = STD;
    /// The Euclidean norm of all elements.
    fn norm() = VECTOR_NORM;
    /// The norm of an order, which may be infinite, over these dimensions, or over all if none are given.
    fn vector_norm(order: f64, dims: &[i64], keepdim: bool) = VECTOR_NORM;
    /// `log(sum(exp(self)))` over these dimensions, without overflow.
    fn logsumexp(dims: &[i64], keepdim: bool) = LOGSUMEXP;
    /// The running sum along a dimension.
    fn cumsum(dim: i64) = CUMSUM;
    /// Whether any element is other than zero.
    fn any() = ANY;
    /// [`any`](Tensor::any) over these dimensions.
    fn any_dims(dims: &[i64], keepdim: bool) = ANY;
    /// Whether all elements are other than zero.
    fn all() = ALL_TRUE;
    /// [`all`](Tensor::all) over these dimensions.
    fn all_dims(dims: &[i64], keepdim: bool) = ALL_TRUE;
}

impl Tensor {
    /// Undoes a broadcast from `shape`, by summing.
    #[track_caller]
    pub(crate) fn sum_to(&self, shape: &[i64]) -> Result<Tensor> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let fits = shape::broadcast([shape, self.shape()]).is_ok_and(|common| common[..] == *self.shape());
        ensure!(fits, Autograd: "{self:?} cannot be the gradient of a tensor of shape {shape:?}");
        let added = self.rank() - shape.len();
        let is_broadcast = |&dim: &usize| dim < added || shape[dim - added] != self.shape()[dim];
        let dims: Shape = (0..self.rank()).filter(is_broadcast).map(|dim| dim as i64).collect();
        let only_leading = dims.len() == added;
        let sum = self.sum_dims(&dims, !only_leading)?;
        if sum.shape() == shape { Ok(sum) } else { sum.view(shape) }
    }

    /// The Euclidean norm, in `f32` at least.
    #[track_caller]
    pub(crate) fn wide_norm(&self) -> Result<Tensor> {
        apply!(VECTOR_NORM, self, 2, Value::None, false, wide(self.dtype()))
    }
}
