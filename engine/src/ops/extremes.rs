//! The greatest and least values, and order.

use super::copies::part;
use super::methods::methods;
use super::reductions::Folded;
use crate::dispatch::{Args, Derivative, Op, Value, call, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::Fold;

fn fold(args: &Args, fold: Fold, dtype: DType) -> Result<Tensor> {
    let folded = Folded::of(args)?;
    folded.check_not_empty()?;
    let [kept] = launch::fold([args.input()?], &folded.mask, [(fold, dtype)], |x| x)?;
    folded.finish(&kept)
}

fn extreme(schema: &'static str, which: Fold) -> Op {
    Op::new(schema, move |args| fold(args, which, args.input()?.dtype()))
}

/// Equal extremes share the gradient.
fn shared_along_dims(d: &Derivative) -> Result<Tensor> {
    let folded = Folded::of(d)?;
    let is_extreme = d.input()?.eq(folded.restore(d.result(0)?)?)?;
    folded.restore(d.grad)?.div(is_extreme.sum_dims(&folded.dims(), true)?)?.mul(is_extreme)
}

/// Here the NaNs that won count as equal too.
fn shared_overall(d: &Derivative) -> Result<Tensor> {
    let is_extreme = d.input()?.eq(d.result(0)?)?.logical_or(d.input()?.isnan()?)?;
    is_extreme.choose(d.grad.div(is_extreme.sum()?)?, 0)
}

fn position(schema: &'static str, which: Fold) -> Op {
    Op::new(schema, move |args| fold(args, which, DType::I64)).constant()
}

/// An op that gives some of its input's values, and where along `dim` each came from.
fn picking(op: Op) -> Op {
    op.differentiable_results(1).grad("self", "result1", |d| {
        let (shape, dim) = (d.shape("self")?, d.int("dim")?);
        let in_full =
            |tensor: &Tensor| if tensor.rank() < shape.len() { tensor.unsqueeze(dim) } else { Ok(tensor.clone()) };
        Tensor::zeros(shape, d.grad.dtype(), &d.device)?.scatter(dim, &in_full(d.result(1)?)?, in_full(d.grad)?)
    })
}

fn with_position(schema: &'static str, value: Fold, position: Fold) -> Op {
    picking(Op::new(schema, move |args| {
        args.int("dim")?;
        Ok([fold(args, value, args.input()?.dtype())?, fold(args, position, DType::I64)?])
    }))
}

fn sorted(args: &Args, descending: bool, count: Option<i64>) -> Result<[Tensor; 2]> {
    let (input, dim) = (args.input()?, args.dim_of("self")?);
    let size = input.size(dim as i64)?;
    ensure!(count.is_none_or(|count| (0..=size).contains(&count)), Index: "k must lie between 0 and {size}");
    let all = launch::sorting_positions(input, dim, descending)?;
    let positions = count.filter(|_| input.rank() > 0).map_or(all.clone(), |count| part(&all, dim, 0, count));
    Ok([launch::gather(input, dim, &positions)?, positions])
}

ops! {
    MAX = extreme("max(self)", Fold::Max).grad("self", "self result", shared_overall);
    MIN = extreme("min(self)", Fold::Min).grad("self", "self result", shared_overall);
    AMAX = extreme("amax(self, dim=[], keepdim=False)", Fold::Max).grad("self", "self result", shared_along_dims);
    AMIN = extreme("amin(self, dim=[], keepdim=False)", Fold::Min).grad("self", "self result", shared_along_dims);
    ARGMAX = position("argmax(self, dim=None, keepdim=False)", Fold::ArgMax);
    ARGMIN = position("argmin(self, dim=None, keepdim=False)", Fold::ArgMin);
    MAX_DIM = with_position("max.dim(self, dim, keepdim=False)", Fold::Max, Fold::ArgMax);
    MIN_DIM = with_position("min.dim(self, dim, keepdim=False)", Fold::Min, Fold::ArgMin);

    SORT = picking(Op::new("sort.stable(self, *, stable, dim=-1, descending=False)", |args| {
        sorted(args, args.flag("descending"), None)
    }));

    TOPK = picking(Op::new("topk(self, k, dim=-1, largest=True, sorted=True)", |args| {
        sorted(args, args.flag("largest"), Some(args.int("k")?))
    }));
}

methods! {
    /// The greatest element, or NaN if there is one.
    fn max() = MAX;
    /// The least element, or NaN if there is one.
    fn min() = MIN;
    /// The greatest values over these dimensions.
    fn amax(dims: &[i64], keepdim: bool) = AMAX;
    /// The least values over these dimensions.
    fn amin(dims: &[i64], keepdim: bool) = AMIN;
    /// Where along a dimension the first greatest value is.
    fn argmax(dim: i64, keepdim: bool) = ARGMAX;
    /// Where along a dimension the first least value is.
    fn argmin(dim: i64, keepdim: bool) = ARGMIN;
    /// The greatest values along a dimension, and where they are: PyTorch's `max(dim)`.
    fn max_dim(dim: i64, keepdim: bool) -> [Tensor; 2] = MAX_DIM;
    /// The least values along a dimension, and where they are: PyTorch's `min(dim)`.
    fn min_dim(dim: i64, keepdim: bool) -> [Tensor; 2] = MIN_DIM;
    /// The `count` greatest values along a dimension, from the greatest, and where they are.
    fn topk(count: i64, dim: i64) -> [Tensor; 2] = TOPK;
}

impl Tensor {
    /// The values in order along a dimension, and where each was. Equal ones keep their order, and NaN is greatest.
    #[track_caller]
    pub fn sort(&self, dim: i64, descending: bool) -> Result<[Tensor; 2]> {
        call!(SORT, self, Value::Bool(true), dim, descending)
    }
}
