//! The pieces of batch norm between which `nn.SyncBatchNorm` exchanges statistics with the other ranks.

use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{Result, Tensor};

/// Every dimension of the input but the channels.
fn pooled(args: &Args) -> Result<Shape> {
    let rank = args.shape("input")?.len() as i64;
    ensure!(rank >= 2, "the input must have a batch and channels");
    Ok((0..rank).filter(|&dim| dim != 1).collect())
}

/// A vector that broadcasts along the channels.
fn by_channel(args: &Args, name: &str, if_absent: f64) -> Result<Tensor> {
    let (input, rank) = (args.float_tensor("input")?, pooled(args)?.len() + 1);
    let vector =
        args.wide_optional(name)?.map_or_else(|| Tensor::full(&[1], if_absent, input.dtype(), &args.device), Ok)?;
    vector.reshape(&shape::line(rank, 1, vector.numel()))
}

fn centred(args: &Args) -> Result<Tensor> {
    args.wide("input")?.sub(by_channel(args, "mean", 0.0)?)
}

fn scale(args: &Args) -> Result<Tensor> {
    by_channel(args, "invstd", 1.0)?.mul(by_channel(args, "weight", 1.0)?)
}

fn statistics(args: &Args) -> Result<[Tensor; 2]> {
    let (input, dims) = (args.wide("input")?, pooled(args)?);
    Ok([input.mean_dims(&dims, false)?, input.var(&dims, 0, false)?.add(args.float("eps")?)?.rsqrt()?])
}

/// From a row of statistics for each rank to those of the whole batch.
fn gathered(args: &Args) -> Result<[Tensor; 2]> {
    let (means, counts, eps) = (args.wide("mean")?, args.wide("counts")?.unsqueeze(1)?, args.float("eps")?);
    let total = counts.sum()?;
    let average = |rows: Tensor| rows.mul(&counts)?.sum_dims(&[0], false)?.div(&total);
    let mean = average(means.clone())?;
    let variance = average(args.wide("invstd")?.pow(-2)?.sub(eps)?.add(means.sub(&mean)?.pow(2)?)?)?;
    for (name, new) in [("running_mean", &mean), ("running_var", &variance.mul(total.div(total.sub(1)?)?)?)] {
        if let Some(running) = args.optional(name)? {
            let momentum = args.float("momentum")?;
            running.copy_(&args.wide(name)?.mul(1.0 - momentum)?.add(new.mul(momentum)?)?)?;
        }
    }
    Ok([mean, variance.add(eps)?.rsqrt()?])
}

fn backward_sums(args: &Args) -> Result<[Option<Tensor>; 4]> {
    let (grad, dims) = (args.wide("grad_out")?, pooled(args)?);
    let (sum, along) = (grad.sum_dims(&dims, false)?, grad.mul(centred(args)?)?.sum_dims(&dims, false)?);
    let of_weight = along.mul(args.wide("invstd")?)?;
    let results = [("input_g", sum.clone()), ("input_g", along), ("weight_g", of_weight), ("bias_g", sum)];
    Ok(results.map(|(wanted, result)| args.flag(wanted).then_some(result)))
}

fn backward(args: &Args) -> Result<Tensor> {
    let total = args.tensor("count")?.sum()?;
    let [mean, along] = ["sum_dy", "sum_dy_xmu"].map(|name| by_channel(args, name, 0.0)?.div(&total));
    let along = centred(args)?.mul(by_channel(args, "invstd", 1.0)?.pow(2)?.mul(along?)?)?;
    args.like("input", args.wide("grad_out")?.sub(mean?)?.sub(along)?.mul(scale(args)?)?)
}

ops! {
    STATISTICS = Op::new("batch_norm_stats(input, eps)", statistics);

    GATHERED = Op::new(
        "batch_norm_gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps, counts)",
        gathered,
    );

    NORMALIZED = Op::new("batch_norm_elemt(input, weight, bias, mean, invstd, eps)", |args| {
        args.like("input", centred(args)?.mul(scale(args)?)?.add(by_channel(args, "bias", 0.0)?)?)
    });

    BACKWARD_SUMS = Op::new(
        "batch_norm_backward_reduce(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g)",
        backward_sums,
    );

    BACKWARD =
        Op::new("batch_norm_backward_elemt(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count)", backward);
}
