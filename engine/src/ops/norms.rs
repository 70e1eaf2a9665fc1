//! Layer, batch and RMS norm. Their statistics are kept in `f32` at least, as on CUDA.

use super::promotion::wide;
use super::reductions::{mean_over, squared_deviations};
use crate::dispatch::{Args, Derivative, Op, Precision, Value, call, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{Result, Tensor, launch};
use gradtape_kernels::Fold;
use gradtape_recorder::format::Access;

/// How a norm sees its input.
struct Norm<'a> {
    args: &'a Args,
    input: &'a Tensor,
    /// The dimensions that a mean runs over.
    averaged: Vec<bool>,
    /// The dimensions that share a weight.
    shared: Vec<bool>,
    /// As the op takes a weight.
    parameter_shape: Shape,
}

impl<'a> Norm<'a> {
    fn of(args: &'a Args) -> Result<Norm<'a>> {
        let input = args.float_tensor("input")?;
        let dims = 0..input.rank();
        if !args.has("normalized_shape") {
            ensure!(input.rank() >= 2, "the input must have shape [batch, channels, ...]");
            let averaged: Vec<bool> = dims.map(|dim| dim != 1).collect();
            return Ok(Norm {
                args,
                input,
                shared: averaged.clone(),
                averaged,
                parameter_shape: input.shape()[1..2].into(),
            });
        }
        let last = args.ints("normalized_shape")?;
        ensure!(!last.is_empty() && input.shape().ends_with(&last), "the input's shape must end in {last:?}");
        let shared: Vec<bool> = dims.map(|dim| dim + last.len() < input.rank()).collect();
        Ok(Norm { args, input, averaged: shared.iter().map(|shared| !shared).collect(), shared, parameter_shape: last })
    }

    fn shape_without(&self, dims: &[bool]) -> Shape {
        shape::collapsed(self.input.shape(), dims)
    }

    fn count(&self) -> f64 {
        shape::marked_count(self.input.shape(), &self.averaged) as f64
    }

    /// A weight, a bias or a running statistic, made to broadcast with the input.
    fn parameter(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(tensor) = self.args.optional(name)? else { return Ok(None) };
        ensure!(tensor.shape() == &self.parameter_shape[..], "{name} must have shape {:?}", self.parameter_shape);
        tensor.reshape(&self.shape_without(&self.shared)).map(Some)
    }

    fn parameter_or(&self, name: &str, value: f64) -> Result<Tensor> {
        self.parameter(name)?.map_or_else(|| Tensor::full(&[], value, self.input.dtype(), &self.args.device), Ok)
    }

    /// The mean and the variance.
    fn measure(&self) -> Result<[Tensor; 2]> {
        let mean = mean_over(self.input, &self.averaged, wide(self.input.dtype()))?;
        Ok([mean.clone(), squared_deviations(self.input, &mean, &self.averaged)?.div(self.count())?])
    }

    fn running(&self) -> Result<[Tensor; 2]> {
        let both = self.parameter("running_mean")?.zip(self.parameter("running_var")?);
        both.map(Into::into)
            .ok_or_else(|| crate::error::error!("outside training it needs running_mean and running_var"))
    }

    fn inverse_deviation(&self, variance: &Tensor) -> Result<Tensor> {
        let eps = self.args.float("eps")?;
        launch::compute([variance], wide(self.input.dtype()), |[variance]| 1.0 / (variance + eps).sqrt())
    }

    fn output(&self, mean: &Tensor, scale: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.parameter_or("weight", 1.0)?, self.parameter_or("bias", 0.0)?);
        launch::compute(
            [self.input, mean, scale, &weight, &bias],
            self.input.dtype(),
            |[x, mean, scale, weight, bias]| ((x - mean) * scale).mul_add(weight, bias),
        )
    }

    /// The gradients of input, weight and bias that `output_mask` asks for. `is_measured` says that the statistics
    /// were those of the input.
    fn backward(&self, mean: &Tensor, scale: &Tensor, is_measured: bool) -> Result<Value> {
        let (grad, weight, dtype) =
            (self.args.tensor("grad_out")?, self.parameter_or("weight", 1.0)?, self.input.dtype());
        ensure!(grad.shape() == self.input.shape(), "grad_out must have the input's shape");
        let statistics = self.shape_without(&self.averaged);
        let (mean, scale, wanted) =
            (&mean.reshape(&statistics)?, &scale.reshape(&statistics)?, output_mask(self.args)?);
        let sums = |weight: &Tensor, dims: &[bool], dtype| {
            launch::fold(
                [grad, self.input, mean, scale, weight],
                dims,
                [(Fold::Sum, dtype); 2],
                |[grad, x, mean, scale, weight]| {
                    let weighted = grad * weight;
                    [weighted * ((x - mean) * scale), weighted]
                },
            )
        };
        let of_input = || {
            if !is_measured {
                return launch::compute([grad, scale, &weight], dtype, |[grad, scale, weight]| grad * weight * scale);
            }
            let [along, total] = sums(&weight, &self.averaged, wide(dtype))?;
            launch::store([&along, &total], [&along, &total], |sums| sums.map(|sum| sum / self.count()))?;
            let inputs = [grad, self.input, mean, scale, &weight, &along, &total];
            launch::compute(inputs, dtype, |[grad, x, mean, scale, weight, along, total]| {
                (grad * weight - total - (x - mean) * scale * along) * scale
            })
        };
        let mut found = vec![wanted[0].then(of_input).transpose()?, None, None];
        if wanted[1] || wanted[2] {
            let of_parameters = sums(&Tensor::ones(&[], dtype, &self.args.device)?, &self.shared, weight.dtype())?;
            for (at, sum) in (1..).zip(of_parameters).filter(|(at, _)| wanted[*at]) {
                found[at] = Some(sum.view(&self.parameter_shape)?);
            }
        }
        Ok(found.into())
    }

    /// The same norm in plain ops, for gradients that will be differentiated again. It works in `f32` at least, where
    /// the higher powers of a small variance do not overflow.
    fn in_plain_ops(&self, fixed: Option<[&Tensor; 2]>) -> Result<Tensor> {
        let (x, statistics) = (self.input.widened()?, self.shape_without(&self.averaged));
        let mut output = match fixed {
            Some([mean, scale]) => x.sub(mean.view(&statistics)?)?.mul(scale.view(&statistics)?)?,
            None => {
                let dims = shape::marked_dims(&self.averaged);
                let centred = x.sub(x.mean_dims(&dims, true)?)?;
                centred.mul(centred.pow(2)?.mean_dims(&dims, true)?.add(self.args.float("eps")?)?.rsqrt()?)?
            }
        };
        if let Some(weight) = self.parameter("weight")? {
            output = output.mul(weight)?;
        }
        self.parameter("bias")?.map_or(Ok(output.clone()), |bias| output.add(bias))
    }
}

pub(super) fn output_mask(args: &Args) -> Result<[bool; 3]> {
    let flags: Vec<bool> = args.value("output_mask").items().iter().map(|flag| flag.as_number() == Some(1.0)).collect();
    flags.try_into().map_err(|_| crate::error::error!("output_mask must be three flags"))
}

fn layer_norm(args: &Args) -> Result<[Tensor; 3]> {
    let norm = Norm::of(args)?;
    let [mean, variance] = norm.measure()?;
    let scale = norm.inverse_deviation(&variance)?;
    Ok([norm.output(&mean, &scale)?, mean, scale])
}

fn batch_norm(args: &Args) -> Result<[Tensor; 3]> {
    let (norm, momentum) = (Norm::of(args)?, args.float("momentum")?);
    let [mean, variance] = if args.flag("training") { norm.measure()? } else { norm.running()? };
    let scale = norm.inverse_deviation(&variance)?;
    let output = norm.output(&mean, &scale)?;
    let unbiased = norm.count() / (norm.count() - 1.0);
    for (name, batch, factor) in [("running_mean", &mean, 1.0), ("running_var", &variance, unbiased)] {
        if let Some(running) = norm.parameter(name)?.filter(|_| args.flag("training") && norm.count() > 0.0) {
            launch::store([&running], [&running, batch], |[old, new]| {
                [old * (1.0 - momentum) + new * (factor * momentum)]
            })?;
        }
    }
    Ok([output, mean.to_dtype(scale.dtype())?.view(&norm.parameter_shape)?, scale.view(&norm.parameter_shape)?])
}

fn batch_norm_backward(args: &Args) -> Result<Value> {
    let norm = Norm::of(args)?;
    if args.flag("train") || !args.has("running_mean") {
        return norm.backward(args.tensor("save_mean")?, args.tensor("save_invstd")?, args.flag("train"));
    }
    let [mean, variance] = norm.running()?;
    norm.backward(&mean, &norm.inverse_deviation(&variance)?, false)
}

fn norm_gradients(d: &Derivative) -> Result<Value> {
    let (mean, scale, is_layer) = (d.result(1)?, d.result(2)?, d.has("normalized_shape"));
    if d.builds_graph() {
        return d.through(|args| {
            Norm::of(args)?.in_plain_ops((!is_layer && !args.flag("training")).then_some([mean, scale]))
        });
    }
    let (input, weight) = (d.value("input"), d.value("weight"));
    match is_layer {
        true => call!(
            LAYER_NORM_BACKWARD,
            d.grad,
            input,
            d.value("normalized_shape"),
            mean,
            scale,
            weight,
            d.value("bias"),
            d.wanted()
        ),
        // The running statistics may have moved on since, so the saved ones serve outside training too.
        false => call!(
            BATCH_NORM_BACKWARD,
            d.grad,
            input,
            weight,
            (),
            (),
            mean,
            scale,
            d.flag("training"),
            d.value("eps"),
            d.wanted()
        ),
    }
}

fn with_gradients(op: Op) -> Op {
    op.grad("input weight bias", "input weight bias result1 result2", norm_gradients).differentiable_results(1)
}

ops! {
    LAYER_NORM = with_gradients(Op::new("native_layer_norm(input, normalized_shape, weight, bias, eps)", layer_norm))
        .precision(Precision::Full);

    LAYER_NORM_BACKWARD = Op::new(
        "native_layer_norm_backward(grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask)",
        |args| Norm::of(args)?.backward(args.tensor("mean")?, args.tensor("rstd")?, true),
    )
    .with_access("bias", Access::Ignore);

    BATCH_NORM = with_gradients(Op::new(
        "native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)",
        batch_norm,
    ))
    .with_access("running_mean running_var", Access::Update)
    .writing_only_if("training");

    BATCH_NORM_BACKWARD = Op::new(
        "native_batch_norm_backward(grad_out, input, weight, running_mean, running_var, save_mean, save_invstd, \
         train, eps, output_mask)",
        batch_norm_backward,
    );
}

impl Tensor {
    /// Brings the last dimensions, which have `shape`, to mean 0 and variance 1, and then scales and shifts them.
    #[track_caller]
    pub fn layer_norm(
        &self,
        shape: &[i64],
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
    ) -> Result<Tensor> {
        let [output, _mean, _scale] = call!(LAYER_NORM, self, shape, weight, bias, eps)?;
        Ok(output)
    }

    /// Divides the last dimension by its root mean square, in `f32` at least, and then scales it.
    #[track_caller]
    pub fn rms_norm(&self, weight: &Tensor, eps: f64) -> Result<Tensor> {
        let x = self.widened()?;
        x.mul(x.pow(2)?.mean_dims(&[-1], true)?.add(eps)?.rsqrt()?)?.mul(weight)?.to_dtype(self.dtype())
    }

    /// `parameters` are the weight, the bias, the running mean and the running variance.
    #[track_caller]
    pub(crate) fn batch_norm(
        &self,
        parameters: [&Tensor; 4],
        training: bool,
        momentum: f64,
        eps: f64,
    ) -> Result<Tensor> {
        let [weight, bias, mean, variance] = parameters;
        let [output, _mean, _scale] = call!(BATCH_NORM, self, weight, bias, mean, variance, training, momentum, eps)?;
        Ok(output)
    }
}
