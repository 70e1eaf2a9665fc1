//! Group, RMS and weight norm, and batch norm under the names of its other kernels.

use crate::dispatch::{Args, Op, Value, call, ops};
use crate::error::ensure;
use crate::ops::norms::{BATCH_NORM, BATCH_NORM_BACKWARD, LAYER_NORM, LAYER_NORM_BACKWARD};
use crate::shape::Shape;
use crate::{DType, Result, Tensor};

/// `is_training` is for an op that has no such argument.
fn batch_norm(schema: &'static str, is_training: bool) -> Op {
    Op::new(schema, move |args| {
        let either = |own, other| args.value(if args.has(own) { own } else { other }).clone();
        let given = [
            ("training", (is_training || args.flag("training")).into()),
            ("momentum", either("momentum", "exponential_average_factor")),
            ("eps", either("eps", "epsilon")),
        ];
        args.call_with(&BATCH_NORM, given)
    })
}

/// What these call `save_var` is the inverse deviation.
fn batch_norm_backward(args: &Args) -> Result<Value> {
    if args.has("update") {
        return args.call_with(
            &BATCH_NORM_BACKWARD,
            [("train", args.value("update").into()), ("save_invstd", args.value("save_var").into())],
        );
    }
    let given = [
        ("grad_out", args.value("grad_output").into()),
        ("save_invstd", args.value("save_var").into()),
        ("train", true.into()),
        ("eps", args.value("epsilon").into()),
        ("output_mask", [true; 3].into()),
    ];
    args.call_with(&BATCH_NORM_BACKWARD, given)
}

/// A tensor as `[batch, groups, channels of a group, pixels]`.
fn grouped(args: &Args, name: &str) -> Result<Tensor> {
    let (channels, groups) = (args.int("C")?, args.int("group")?);
    ensure!(groups > 0 && channels % groups == 0, "{channels} channels do not make {groups} groups");
    args.wide(name)?.reshape(&[args.int("N")?, groups, channels / groups, args.int("HxW")?])
}

fn per_channel(args: &Args, name: &str, grouped: &Tensor) -> Result<Option<Tensor>> {
    let [_, groups, channels, _] = grouped.dims()?;
    args.wide_optional(name)?.map(|it| it.reshape(&[groups, channels, 1])).transpose()
}

/// The dtype of a norm's statistics and its parameters' gradients.
fn parameter_dtype(args: &Args) -> Result<DType> {
    Ok(args.optional("weight")?.unwrap_or(args.tensor("input")?).dtype())
}

fn group_norm(args: &Args) -> Result<[Tensor; 3]> {
    let input = grouped(args, "input")?;
    let [mut output, mean, scale] = call!(LAYER_NORM, &input, &input.shape()[2..], (), (), args.value("eps"))?;
    if let Some(weight) = per_channel(args, "weight", &input)? {
        output = output.mul(weight)?;
    }
    if let Some(bias) = per_channel(args, "bias", &input)? {
        output = output.add(bias)?;
    }
    let statistic = |it: Tensor| it.view(&input.shape()[..2])?.to_dtype(parameter_dtype(args)?);
    Ok([args.like("input", output.view(args.shape("input")?)?)?, statistic(mean)?, statistic(scale)?])
}

fn group_norm_backward(args: &Args) -> Result<[Option<Tensor>; 3]> {
    let (grad, input) = (grouped(args, "grad_out")?, grouped(args, "input")?);
    let [mean, scale] = ["mean", "rstd"].map(|name| args.wide(name)?.reshape(&[input.size(0)?, input.size(1)?, 1, 1]));
    let (mean, scale) = (mean?, scale?);
    let of_input = || {
        let weighted = per_channel(args, "weight", &input)?.map_or(Ok(grad.clone()), |weight| grad.mul(weight))?;
        let [of_input] = call!(
            LAYER_NORM_BACKWARD,
            weighted,
            &input,
            &input.shape()[2..],
            &mean,
            &scale,
            (),
            (),
            [true, false, false]
        )?;
        args.like("input", of_input.view(args.shape("input")?)?)
    };
    let summed = |terms: Tensor| terms.sum_dims(&[0, 3], false)?.flatten(0, 1)?.to_dtype(parameter_dtype(args)?);
    Ok([
        args.wants("output_mask", 0).then(of_input).transpose()?,
        args.wants("output_mask", 1).then(|| summed(input.sub(&mean)?.mul(&scale)?.mul(&grad)?)).transpose()?,
        args.wants("output_mask", 2).then(|| summed(grad.clone())).transpose()?,
    ])
}

fn normalized_dims(args: &Args) -> Result<Shape> {
    let last = args.ints("normalized_shape")?;
    ensure!(!last.is_empty() && args.shape("input")?.ends_with(&last), "the input's shape must end in {last:?}");
    Ok((-(last.len() as i64)..0).collect())
}

fn weighted(args: &Args, tensor: Tensor) -> Result<Tensor> {
    args.wide_optional("weight")?.map_or(Ok(tensor.clone()), |weight| tensor.mul(weight))
}

fn rms_norm(args: &Args) -> Result<[Tensor; 2]> {
    let input = args.wide("input")?;
    let eps = args.float_or("eps", if input.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
    let scale = input.pow(2)?.mean_dims(&normalized_dims(args)?, true)?.add(eps)?.rsqrt()?;
    Ok([args.like("input", weighted(args, input.mul(&scale)?)?)?, scale])
}

fn rms_norm_backward(args: &Args) -> Result<[Option<Tensor>; 2]> {
    let (grad, scale) = (args.wide("grad_out")?, args.wide("rstd")?);
    let (normal, inner) = (args.wide("input")?.mul(&scale)?, weighted(args, grad.clone())?);
    let along = normal.mul(&inner)?.mean_dims(&normalized_dims(args)?, true)?;
    Ok([
        args.wants("output_mask", 0)
            .then(|| args.like("input", inner.sub(normal.mul(along)?)?.mul(scale)?))
            .transpose()?,
        args.wants("output_mask", 1)
            .then(|| args.like("weight", normal.mul(grad)?.sum_to(args.shape("weight")?)?))
            .transpose()?,
    ])
}

fn weight_norm(args: &Args) -> Result<[Tensor; 2]> {
    let (direction, length) = (args.wide("v")?, args.wide("g")?);
    let norms = direction.pow(2)?.sum_to(length.shape())?.sqrt()?;
    Ok([args.like("v", direction.mul(length.div(&norms)?)?)?, norms])
}

fn weight_norm_backward(args: &Args) -> Result<[Tensor; 2]> {
    let (grad, direction, norms) = (args.wide("grad_w")?, args.wide("saved_v")?, args.wide("saved_norms")?);
    let of_length = grad.mul(&direction)?.sum_to(norms.shape())?.div(&norms)?;
    let of_direction = grad.sub(direction.mul(of_length.div(&norms)?)?)?.mul(args.wide("saved_g")?.div(&norms)?)?;
    Ok([args.like("saved_v", of_direction)?, args.like("saved_g", of_length)?])
}

ops! {
    LEGIT = batch_norm(
        "_native_batch_norm_legit(input, weight, bias, running_mean, running_var, training, momentum, eps)",
        false,
    );
    LEGIT_NO_STATS =
        batch_norm("_native_batch_norm_legit.no_stats(input, weight, bias, training, momentum, eps)", false);

    LEGIT_NO_TRAINING = batch_norm(
        "_native_batch_norm_legit_no_training(input, weight, bias, running_mean, running_var, momentum, eps)",
        false,
    );

    WITH_UPDATE =
        batch_norm("_batch_norm_with_update(input, weight, bias, running_mean, running_var, momentum, eps)", true);
    NO_UPDATE =
        batch_norm("_batch_norm_no_update(input, weight, bias, running_mean, running_var, momentum, eps)", false);

    CUDNN = batch_norm(
        "cudnn_batch_norm(input, weight, bias, running_mean, running_var, training, exponential_average_factor, epsilon)",
        false,
    );

    MIOPEN = batch_norm(
        "miopen_batch_norm(input, weight, bias, running_mean, running_var, training, exponential_average_factor, \
         epsilon)",
        false,
    );

    BACKWARD = Op::new(
        "batch_norm_backward(grad_out, input, weight, running_mean, running_var, save_mean, save_var, update, eps, \
         output_mask, reserve)",
        batch_norm_backward,
    );

    CUDNN_BACKWARD = Op::new(
        "cudnn_batch_norm_backward(input, grad_output, weight, running_mean, running_var, save_mean, save_var, \
         epsilon, reserveSpace)",
        batch_norm_backward,
    );

    MIOPEN_BACKWARD = Op::new(
        "miopen_batch_norm_backward(input, grad_output, weight, running_mean, running_var, save_mean, save_var, \
         epsilon)",
        batch_norm_backward,
    );

    GROUP_NORM = Op::new("native_group_norm(input, weight, bias, N, C, HxW, group, eps)", group_norm);

    GROUP_NORM_BACKWARD = Op::new(
        "native_group_norm_backward(grad_out, input, mean, rstd, weight, N, C, HxW, group, output_mask)",
        group_norm_backward,
    );

    RMS_NORM = Op::new("_fused_rms_norm(input, normalized_shape, weight, eps)", rms_norm);

    RMS_NORM_BACKWARD = Op::new(
        "_fused_rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask)",
        rms_norm_backward,
    );

    WEIGHT_NORM = Op::new("_weight_norm_interface(v, g, dim=0)", weight_norm);

    WEIGHT_NORM_BACKWARD =
        Op::new("_weight_norm_interface_backward(grad_w, saved_v, saved_g, saved_norms, dim)", weight_norm_backward);
}
