//! The other losses of `torch.nn.functional` that PyTorch does not build from simpler ops.

use crate::dispatch::{Args, Op, Value, ops};
use crate::error::ensure;
use crate::ops::indexing::positions;
use crate::ops::losses::{NLL, NLL_BACKWARD, Reduction, by_slope, reduced};
use crate::{DType, Result, Tensor};

/// The scores of an image as one row for each pixel, and its labels as a vector.
fn per_pixel(args: &Args) -> Result<[(&'static str, Value); 2]> {
    let ([batch, classes, height, width], target) = (args.input()?.dims()?, args.tensor("target")?);
    ensure!(target.shape() == [batch, height, width], "target must have shape {:?}", [batch, height, width]);
    let scores = args.input()?.permute(&[0, 2, 3, 1])?.reshape(&[target.numel(), classes])?;
    Ok([("self", scores.into()), ("target", target.reshape(&[target.numel()])?.into())])
}

fn nll_loss2d(args: &Args) -> Result<Value> {
    let mut results = args.call_with(&NLL, per_pixel(args)?)?;
    if let (Reduction::None, [Value::Tensor(losses), _]) = (Reduction::of(args)?, results.items_mut()) {
        *losses = losses.view(args.shape("target")?)?;
    }
    Ok(results)
}

fn nll_loss2d_backward(args: &Args) -> Result<Tensor> {
    let ([scores, target], [batch, classes, height, width]) = (per_pixel(args)?, args.input()?.dims()?);
    let rows = args.call_with(&NLL_BACKWARD, [scores, target])?.into_tensor()?;
    rows.view(&[batch, height, width, classes])?.permute(&[0, 3, 1, 2])
}

fn score_rows(args: &Args) -> Result<Tensor> {
    let scores = args.wide("self")?;
    ensure!(scores.rank() <= 2 && scores.size(-1)? > 0, "it takes scores of shape [batch, classes]");
    scores.reshape(&[scores.numel() / scores.size(-1)?, scores.size(-1)?])
}

/// From the loss of each row, summed over its classes, to the op's result.
fn over_rows(args: &Args, sums: Tensor, shape: &[i64]) -> Result<Tensor> {
    args.like("self", Reduction::of(args)?.apply(sums.div(args.input()?.size(-1)?)?.reshape(shape)?)?)
}

/// From the slope of those sums to the op's gradient.
fn over_rows_backward(args: &Args, slopes: Tensor) -> Result<Tensor> {
    let ([rows, classes], grad) = (slopes.dims()?, args.wide("grad_output")?);
    let count = if Reduction::of(args)? == Reduction::Mean { rows * classes } else { classes };
    args.like("self", slopes.div(count)?.mul(grad.reshape(&[grad.numel(), 1])?)?.reshape(args.shape("self")?)?)
}

/// The label of each row, how far each other class comes within the margin of it, and the row's weight.
fn violations(args: &Args) -> Result<[Tensor; 3]> {
    ensure!(matches!(args.float("p")?, 1.0 | 2.0), "p must be 1 or 2");
    let scores = score_rows(args)?;
    let labels = positions(args, "target")?.reshape(&[scores.size(0)?, 1])?;
    let gaps = scores.gather(1, &labels)?.rsub(args.float("margin")?)?.add(&scores)?;
    let weights =
        args.wide_optional("weight")?.map_or_else(|| scores.ones_like(), |weight| weight.expand(scores.shape()))?;
    Ok([labels.clone(), gaps.gt(0)?.choose(&gaps, 0)?.scatter(1, &labels, 0)?, weights.gather(1, &labels)?])
}

fn multi_margin(args: &Args) -> Result<Tensor> {
    let [_, gaps, weights] = violations(args)?;
    let shape = if args.input()?.rank() == 2 { &gaps.shape()[..1] } else { args.shape("target")? };
    over_rows(args, gaps.pow(args.float("p")?)?.mul(weights)?.sum_dims(&[1], false)?, shape)
}

fn multi_margin_backward(args: &Args) -> Result<Tensor> {
    let [labels, gaps, weights] = violations(args)?;
    let slopes = if args.float("p")? == 1.0 { gaps.sign()? } else { gaps.mul(2)? }.mul(weights)?;
    over_rows_backward(args, slopes.scatter(1, &labels, slopes.sum_dims(&[1], true)?.neg()?)?)
}

/// Each row's labels, which classes they are, and `[row, label, class]`: how far a wrong class comes within 1 of a label.
fn multilabel_violations(args: &Args) -> Result<[Tensor; 3]> {
    let scores = score_rows(args)?;
    ensure!(args.shape("target")?.last().unwrap_or(&1) == &scores.size(1)?, "target must have the shape of the scores");
    let listed = positions(args, "target")?.reshape(scores.shape())?;
    // A row's list ends at its first -1.
    let counts = listed.lt(0)?.cumsum(1)?.eq(0)?;
    let labels = counts.choose(&listed, 0)?;
    let is_target = Tensor::zeros(scores.shape(), DType::Bool, &args.device)?.scatter_add(1, &labels, &counts)?;
    let gaps = scores.gather(1, &labels)?.rsub(1)?.unsqueeze(2)?.add(scores.unsqueeze(1)?)?;
    let applies = counts.unsqueeze(2)?.logical_and(is_target.logical_not()?.unsqueeze(1)?)?.logical_and(gaps.gt(0)?)?;
    Ok([labels, is_target, applies.choose(&gaps, 0)?])
}

fn multilabel_margin(args: &Args) -> Result<[Tensor; 2]> {
    let [_, is_target, gaps] = multilabel_violations(args)?;
    let shape = &gaps.shape()[..usize::from(args.input()?.rank() == 2)];
    Ok([
        over_rows(args, gaps.sum_dims(&[1, 2], false)?, shape)?,
        args.like("self", is_target.view(args.shape("target")?)?)?,
    ])
}

fn multilabel_margin_backward(args: &Args) -> Result<Tensor> {
    let [labels, _, gaps] = multilabel_violations(args)?;
    let slopes = gaps.sign()?;
    over_rows_backward(
        args,
        slopes.sum_dims(&[1], false)?.scatter_add(1, &labels, &slopes.sum_dims(&[2], false)?.neg()?)?,
    )
}

ops! {
    HUBER = Op::new("huber_loss(self, target, reduction=1, delta=1.0)", |args| {
        let delta = args.float("delta")?;
        ensure!(delta > 0.0, "delta must be positive");
        reduced(args, [args.input()?, args.tensor("target")?], |[x, target]| {
            let distance = (x - target).abs();
            ((distance - 0.5 * delta) * delta).unless(distance.lt(delta), distance * 0.5 * distance)
        })
    });

    HUBER_BACKWARD = Op::new("huber_loss_backward(grad_output, self, target, reduction, delta)", |args| {
        let delta = args.float("delta")?;
        by_slope(args, |x, target| (x - target).max(-delta).min(delta))
    });

    // These two overflow where PyTorch's do.
    SOFT_MARGIN = Op::new("soft_margin_loss(self, target, reduction=1)", |args| {
        reduced(args, [args.input()?, args.tensor("target")?], |[x, target]| (-x * target).exp().log1p())
    });

    SOFT_MARGIN_BACKWARD = Op::new("soft_margin_loss_backward(grad_output, self, target, reduction)", |args| {
        by_slope(args, |x, target| {
            let odds = (-x * target).exp();
            -target * odds / (odds + 1.0)
        })
    });

    NLL_2D = Op::new("nll_loss2d_forward(self, target, weight, reduction, ignore_index)", nll_loss2d);

    NLL_2D_BACKWARD = Op::new(
        "nll_loss2d_backward(grad_output, self, target, weight, reduction, ignore_index, total_weight)",
        nll_loss2d_backward,
    );

    MULTI_MARGIN = Op::new("multi_margin_loss(self, target, p=1, margin=1, weight=None, reduction=1)", multi_margin);

    MULTI_MARGIN_BACKWARD = Op::new(
        "multi_margin_loss_backward(grad_output, self, target, p, margin, weight=None, reduction=1)",
        multi_margin_backward,
    );

    MULTILABEL_MARGIN = Op::new("multilabel_margin_loss_forward(self, target, reduction)", multilabel_margin);

    MULTILABEL_MARGIN_BACKWARD = Op::new(
        "multilabel_margin_loss_backward(grad_output, self, target, reduction, is_target)",
        multilabel_margin_backward,
    );
}
