//! Losses. Each is computed and summed in `f32` at least, and rounded once.

use super::functions::sign;
use super::indexing::positions;
use super::promotion::{promote, wide};
use crate::dispatch::{Args, Derivative, Op, Precision::Full, Value, apply, call, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch, shape};
use gradtape_kernels::{Class, Combine, Expr, Fold};
use gradtape_recorder::format::Access;

/// The label that [`Tensor::cross_entropy`] skips.
const IGNORED_LABEL: i64 = -100;
/// PyTorch's bounds in binary cross entropy: on a logarithm, and on the divisor of its derivative.
const LEAST_LOG: f64 = -100.0;
const LEAST_DIVISOR: f64 = 1e-12f32 as f64;

/// What a loss gives for a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The loss of each element.
    None,
    /// Their mean.
    Mean,
    /// Their sum.
    Sum,
}

impl From<Reduction> for Value {
    fn from(reduction: Reduction) -> Value {
        Value::Int(reduction as i64)
    }
}

impl Reduction {
    pub(super) fn of(args: &Args) -> Result<Reduction> {
        let known = [Reduction::None, Reduction::Mean, Reduction::Sum].get(args.int("reduction")? as usize).copied();
        known.ok_or_else(|| crate::error::error!("reduction must be 0, 1 or 2"))
    }

    #[track_caller]
    pub(super) fn apply(self, losses: Tensor) -> Result<Tensor> {
        match self {
            Reduction::None => Ok(losses),
            Reduction::Mean => losses.mean(),
            Reduction::Sum => losses.sum(),
        }
    }
}

/// An optional factor, as a tensor.
fn weight_or_one(args: &Args, name: &str) -> Result<Tensor> {
    args.optional(name)?.cloned().map_or_else(|| Tensor::ones(&[], DType::F32, &args.device), Ok)
}

fn dtype_of(args: &Args) -> Result<DType> {
    Ok(promote(args.float_tensor("self")?.dtype(), args.tensor("target")?.dtype()))
}

/// What the sum of the elements' losses is divided by.
fn divisor(args: &Args) -> Result<f64> {
    let count =
        shape::broadcast([args.shape("self")?, args.shape("target")?])?.iter().map(|&size| size as f64).product();
    Ok(if Reduction::of(args)? == Reduction::Mean { count } else { 1.0 })
}

pub(super) fn reduced<const N: usize>(
    args: &Args,
    inputs: [&Tensor; N],
    loss: impl for<'b> Fn([Expr<'b>; N]) -> Expr<'b>,
) -> Result<Tensor> {
    let (dtype, divisor) = (dtype_of(args)?, divisor(args)?);
    if Reduction::of(args)? == Reduction::None {
        return launch::compute(inputs, dtype, loss);
    }
    let rank = inputs.iter().map(|input| input.rank()).max().unwrap_or(0);
    let sum = launch::total(inputs, &vec![true; rank], wide(dtype), loss)?;
    launch::compute([&sum], dtype, |[sum]| sum / divisor)?.view(&[])
}

/// A backward op, from the slope of one element's loss at an input and its target.
pub(super) fn by_slope(args: &Args, slope: impl for<'b> Fn(Expr<'b>, Expr<'b>) -> Expr<'b>) -> Result<Tensor> {
    let (weight, divisor) = (weight_or_one(args, "weight")?, divisor(args)?);
    let inputs = [args.tensor("grad_output")?, args.input()?, args.tensor("target")?, &weight];
    launch::compute(inputs, dtype_of(args)?, |[grad, x, target, weight]| slope(x, target) * (grad * weight / divisor))
}

/// A loss of the difference between input and target.
fn of_difference(op: Op, backward: fn() -> &'static Op) -> Op {
    let by_input = move |d: &Derivative| d.call_with(backward(), [("grad_output", d.grad.into())])?.into_tensor();
    op.grad("self", "self target", by_input).grad("target", "self target", move |d| by_input(d)?.neg()).precision(Full)
}

/// Its backward op. `curvature` scales a gradient by the second derivative of one element's loss.
fn of_difference_backward(op: Op, curvature: fn(&Derivative, Tensor) -> Result<Tensor>) -> Op {
    let by_input = move |d: &Derivative| curvature(d, d.grad.mul(d.tensor("grad_output")?)?.div(divisor(d)?)?);
    op.symmetric_in("grad_output", "self target").grad("self", "grad_output self target", by_input).grad(
        "target",
        "grad_output self target",
        move |d| by_input(d)?.neg(),
    )
}

fn check_beta(args: &Args) -> Result<()> {
    ensure!(args.float("beta")? >= 0.0, "beta must not be negative");
    Ok(())
}

fn check_same_shape(args: &Args) -> Result<()> {
    ensure!(args.shape("self")? == args.shape("target")?, "input and target must have the same shape");
    Ok(())
}

fn binary_cross_entropy(args: &Args) -> Result<Tensor> {
    let (input, target) = (args.input()?, args.tensor("target")?);
    let strays = launch::total([input, target], &vec![true; input.rank()], DType::I64, |values| {
        let [x, target] = values.map(|value| value.ge(0.0) & value.le(1.0));
        !(x & target)
    })?;
    ensure!(strays.item()? == 0.0, "all elements of input and target should be between 0 and 1");
    reduced(args, [input, target, &weight_or_one(args, "weight")?], |[x, target, weight]| {
        ((target - 1.0) * (-x).log1p().max(LEAST_LOG) - target * x.log().max(LEAST_LOG)) * weight
    })
}

/// Scales the slope of each element's loss by its gradient and weight.
fn weighted(d: &Derivative, slope: Tensor, grad: &Tensor) -> Result<Tensor> {
    let scaled = super::arithmetic::scaled(&slope.mul(grad)?, 1.0 / divisor(d)?)?;
    d.optional("weight")?.map_or(Ok(scaled.clone()), |weight| scaled.mul(weight))
}

fn log_sigmoid(x: &Tensor) -> Result<Tensor> {
    x.neg()?.softplus()?.neg()
}

/// A classification as a matrix of scores, with each row's label and weight as columns. An ignored label is 0 there.
struct Labelled {
    scores: Tensor,
    labels: Tensor,
    is_ignored: Tensor,
    weights: Tensor,
}

impl Labelled {
    fn of(args: &Args) -> Result<Labelled> {
        let (input, target) = (args.float_tensor("self")?, positions(args, "target")?);
        let scores = if input.rank() == 1 { input.unsqueeze(0)? } else { input.clone() };
        let fits = scores.rank() == 2 && target.rank() <= 1 && target.numel() == scores.shape()[0];
        ensure!(fits, "it takes scores of shape [batch, classes] and labels of shape [batch]");
        let ([rows, classes], ignored) = (scores.dims()?, args.int("ignore_index")?);
        let is_ignored = target.view(&[rows, 1])?.eq(ignored)?;
        let labels = target.view(&[rows, 1])?.masked_fill(&is_ignored, 0)?;
        let weight = weight_or_one(args, "weight")?;
        ensure!(!args.has("weight") || weight.shape() == [classes], "weight must have one element for each class");
        let weights = launch::gather(&weight.expand(&[rows, classes])?, 1, &labels)?.masked_fill(&is_ignored, 0)?;
        Ok(Labelled { scores, labels, is_ignored, weights })
    }
}

fn nll_loss(args: &Args) -> Result<[Tensor; 2]> {
    let Labelled { scores, labels, is_ignored, weights } = Labelled::of(args)?;
    let (dtype, reduction) = (scores.dtype(), Reduction::of(args)?);
    let inputs = [&launch::gather(&scores, 1, &labels)?, &weights, &is_ignored];
    fn loss<'b>([score, weight, is_ignored]: [Expr<'b>; 3]) -> Expr<'b> {
        (-score * weight).unless(is_ignored, 0.0)
    }
    if reduction == Reduction::None && args.input()?.rank() == 2 {
        return Ok([launch::compute(inputs, dtype, loss)?.squeeze(1)?, Tensor::zeros(&[], dtype, &args.device)?]);
    }
    let [sum, total_weight] =
        launch::fold(inputs, &[true; 2], [(Fold::Sum, wide(dtype)); 2], |row| [loss(row), row[1]])?;
    let output = if reduction == Reduction::Mean { sum.div(&total_weight)? } else { sum };
    Ok([output.to_dtype(dtype)?.view(&[])?, total_weight.to_dtype(dtype)?.view(&[])?])
}

fn nll_loss_backward(args: &Args) -> Result<Tensor> {
    let Labelled { scores, labels, is_ignored, weights } = Labelled::of(args)?;
    let is_mean = Reduction::of(args)? == Reduction::Mean;
    let (grad, total) = (args.tensor("grad_output")?, args.tensor("total_weight")?.reshape(&[])?);
    let grad = grad.reshape(&[grad.numel(), 1])?.expand(labels.shape())?;
    let slopes = launch::compute(
        [&grad, &weights, &is_ignored, &total],
        scores.dtype(),
        |[grad, weight, is_ignored, total]| {
            (-weight * if is_mean { grad / total } else { grad }).unless(is_ignored.cast(Class::Bool), 0.0)
        },
    )?;
    let output = scores.zeros_like()?;
    launch::scatter(Combine::Replace, &slopes, 1, &labels, &output)?;
    output.view(args.shape("self")?)
}

ops! {
    MSE = of_difference(
        Op::new("mse_loss(self, target, reduction=1)", |args| {
            reduced(args, [args.input()?, args.tensor("target")?], |[x, target]| (x - target) * (x - target))
        }),
        || &MSE_BACKWARD,
    );

    MSE_BACKWARD = of_difference_backward(
        Op::new("mse_loss_backward(grad_output, self, target, reduction)", |args| {
            by_slope(args, |x, target| (x - target) * 2.0)
        }),
        |_, grad| grad.mul(2),
    );

    SMOOTH_L1 = of_difference(
        Op::new("smooth_l1_loss(self, target, reduction=1, beta=1.0)", |args| {
            let beta = args.float("beta")?;
            reduced(args, [args.input()?, args.tensor("target")?], |[x, target]| {
                let distance = (x - target).abs();
                (distance - 0.5 * beta).unless(distance.lt(beta), distance * 0.5 * distance / beta)
            })
        })
        .checking(check_beta),
        || &SMOOTH_L1_BACKWARD,
    );

    SMOOTH_L1_BACKWARD = of_difference_backward(
        Op::new("smooth_l1_loss_backward(grad_output, self, target, reduction, beta)", |args| {
            let beta = args.float("beta")?;
            by_slope(args, |x, target| ((x - target) / beta).unless((x - target).abs().ge(beta), sign(x - target)))
        }),
        |d, grad| {
            let (beta, distance) = (d.float("beta")?, d.input()?.sub(d.tensor("target")?)?.abs()?);
            distance.lt(beta)?.choose(grad.div(beta)?, 0)
        },
    );

    BCE = Op::new("binary_cross_entropy(self, target, weight=None, reduction=1)", binary_cross_entropy)
        .checking(check_same_shape)
        .grad("self", "self target weight", |d| d.call_with(&BCE_BACKWARD, [("grad_output", d.grad.into())]))
        .grad("target", "self weight", |d| weighted(d, d.input()?.neg()?.log1p()?.sub(d.input()?.log()?)?, d.grad))
        .precision(Full);

    BCE_BACKWARD =
        Op::new("binary_cross_entropy_backward(grad_output, self, target, weight=None, reduction=1)", |args| {
            by_slope(args, |x, target| (x - target) / ((1.0 - x) * x).max(LEAST_DIVISOR))
        })
        .symmetric_in("grad_output", "self target weight")
        .grad("self", "grad_output self target weight", |d| {
            let (x, target) = (d.input()?, d.tensor("target")?);
            let spread = x.rsub(1)?.mul(x)?.clamp_min(LEAST_DIVISOR)?;
            let curvature = x.mul(x.sub(target.mul(2)?)?)?.add(target)?.div(&spread)?.div(&spread)?;
            weighted(d, curvature, &d.grad.mul(d.tensor("grad_output")?)?)
        })
        .grad("target", "grad_output self weight", |d| {
            let spread = d.input()?.rsub(1)?.mul(d.input()?)?.clamp_min(LEAST_DIVISOR)?;
            weighted(d, spread.reciprocal()?.neg()?, &d.grad.mul(d.tensor("grad_output")?)?)
        });

    BCE_WITH_LOGITS =
        Op::new("binary_cross_entropy_with_logits(self, target, weight=None, pos_weight=None, reduction=1)", |args| {
            let (weight, positive) = (weight_or_one(args, "weight")?, weight_or_one(args, "pos_weight")?);
            reduced(
                args,
                [args.input()?, args.tensor("target")?, &weight, &positive],
                |[x, target, weight, positive]| {
                    let log_sigmoid = x.min(0.0) - (-x.abs()).exp().log1p();
                    let factor = if args.has("pos_weight") { (positive - 1.0).mul_add(target, 1.0) } else { positive };
                    ((1.0 - target) * x - log_sigmoid * factor) * weight
                },
            )
        })
        .checking(check_same_shape)
        .grad("self", "self target weight pos_weight", |d| {
            // Subtracting the target from the sigmoid would lose a confident logit's small gradient.
            let (x, target) = (d.input()?, d.tensor("target")?);
            let missed =
                d.optional("pos_weight")?.into_iter().try_fold(x.neg()?.sigmoid()?.mul(target)?, |a, b| a.mul(b))?;
            weighted(d, x.sigmoid()?.mul(target.rsub(1)?)?.sub(missed)?, d.grad)
        })
        .grad("target", "self weight pos_weight", |d| {
            let x = d.input()?;
            let Some(positive) = d.optional("pos_weight")? else { return weighted(d, x.neg()?, d.grad) };
            weighted(d, log_sigmoid(&x.neg()?)?.sub(positive.mul(log_sigmoid(x)?)?)?, d.grad)
        })
        .precision(Full);

    NLL = Op::new("nll_loss_forward(self, target, weight, reduction, ignore_index)", nll_loss)
        .grad("self", "self target weight result1", |d| {
            d.call_with(&NLL_BACKWARD, [("grad_output", d.grad.into()), ("total_weight", d.result(1)?.into())])
        })
        .differentiable_results(1)
        .precision(Full);

    NLL_BACKWARD = Op::new(
        "nll_loss_backward(grad_output, self, target, weight, reduction, ignore_index, total_weight)",
        nll_loss_backward,
    )
    .with_access("self", Access::Ignore)
    .grad("grad_output", "target weight", |d| Ok(d.call_with(&NLL, [("self", d.grad.into())])?.items()[0].clone()))
    .flat_in("self");
}

impl Tensor {
    /// A target of `[batch]` for an input of `[batch, 1]` would compare every sample with every other.
    #[track_caller]
    fn check_target(&self, target: &Tensor) -> Result<()> {
        let fits = shape::expanded(target.layout(), self.shape()).is_ok();
        ensure!(fits, "a loss of {self:?} cannot have the target {target:?}: it must broadcast to that shape");
        Ok(())
    }

    /// The squared difference from a target.
    #[track_caller]
    pub fn mse_loss(&self, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        self.check_target(target)?;
        apply!(MSE, self, target, reduction)
    }

    /// The absolute difference from a target, squared where it is below `beta`.
    #[track_caller]
    pub fn smooth_l1_loss(&self, target: &Tensor, reduction: Reduction, beta: f64) -> Result<Tensor> {
        self.check_target(target)?;
        apply!(SMOOTH_L1, self, target, reduction, beta)
    }

    /// The absolute difference from a target.
    #[track_caller]
    pub fn l1_loss(&self, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        self.check_target(target)?;
        reduction.apply(self.sub(target)?.abs()?)
    }

    /// The Kullback-Leibler divergence of these log-probabilities from target probabilities. `Mean` is over all
    /// elements, as in PyTorch, and not over the batch.
    #[track_caller]
    pub fn kl_div(&self, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        self.check_target(target)?;
        let log_target = target.masked_fill(&target.eq(0)?, 1)?.log()?;
        reduction.apply(target.mul(log_target.sub(self)?)?)
    }

    /// The cross entropy between these probabilities and targets between 0 and 1.
    #[track_caller]
    pub fn binary_cross_entropy(&self, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        apply!(BCE, self, target, Value::None, reduction)
    }

    /// [`binary_cross_entropy`](Tensor::binary_cross_entropy) of the sigmoid of these logits, without its rounding.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        apply!(BCE_WITH_LOGITS, self, target, Value::None, Value::None, reduction)
    }

    /// The negated log-probability of each label, from `[batch, classes]` and `[batch]`. `weight` has one factor for
    /// each class, and rows with the label `ignored` do not count.
    #[track_caller]
    pub fn nll_loss(
        &self,
        labels: &Tensor,
        weight: Option<&Tensor>,
        reduction: Reduction,
        ignored: i64,
    ) -> Result<Tensor> {
        let [loss, _total_weight] = call!(NLL, self, labels, weight, reduction, ignored)?;
        Ok(loss)
    }

    /// The cross entropy between logits of shape `[batch, classes]` and labels of shape `[batch]`. Rows with the label
    /// -100 do not count.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor, reduction: Reduction) -> Result<Tensor> {
        ensure!(
            self.rank() <= 2,
            "cross_entropy takes [batch, classes], and this is {self:?}: flatten it and the labels"
        );
        self.log_softmax(-1)?.nll_loss(labels, None, reduction, IGNORED_LABEL)
    }
}
