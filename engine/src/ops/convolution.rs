//! Convolutions in any number of dimensions, as matrix products of their windows.
//!
//! An image, a weight and a feature map are tied by one trilinear form, and each of three functions gives one of them
//! from the other two. A transposed convolution exchanges image and feature map.

use super::norms::output_mask;
use super::promotion::wide;
use super::windows::{Axis, Window, Windows, measures};
use crate::dispatch::{Args, Derivative, Op, Precision, Value, apply, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{Result, Tensor, launch};

struct Convolution<'a> {
    windows: Windows,
    weight: &'a Tensor,
    batch: i64,
    groups: i64,
    is_transposed: bool,
}

impl<'a> Convolution<'a> {
    fn of(args: &'a Args) -> Result<Convolution<'a>> {
        let (input, weight, groups) = (args.float_tensor("input")?, args.tensor("weight")?, args.int("groups")?);
        ensure!(
            weight.rank() >= 3 && input.rank() == weight.rank(),
            "input and weight must have the same 3 or more dimensions"
        );
        ensure!(args.accesses().all(|(tensor, _)| tensor.dtype() == input.dtype()), "all tensors must have one dtype");
        ensure!(
            (1..=weight.shape()[0]).contains(&groups) && weight.shape()[0] % groups == 0,
            "{} filters do not make {groups} groups",
            weight.shape()[0]
        );
        let (is_transposed, lengths) = (args.flag("transposed"), &input.shape()[2..]);
        let channels = if is_transposed { weight.shape()[0] } else { weight.shape()[1].saturating_mul(groups) };
        ensure!(input.shape()[1] == channels, "the input must have {channels} channels");
        let extra = measures(args, "output_padding", lengths.len(), 0, &[0])?;
        let windows = Windows::new(args, &weight.shape()[2..], |at, axis| {
            if !is_transposed {
                return axis.over(lengths[at], false);
            }
            ensure!(extra[at] < axis.stride.max(axis.dilation), "output_padding must be below stride or dilation");
            let length = (lengths[at] - 1)
                .saturating_mul(axis.stride)
                .saturating_add(axis.extent() + extra[at] - 2 * axis.padding);
            ensure!(lengths[at] > 0 && (1..1 << 60).contains(&length), "the output would have a size of {length}");
            Ok(Axis { length, count: lengths[at], ..axis })
        })?;
        Ok(Convolution { windows, weight, batch: input.shape()[0], groups, is_transposed })
    }

    fn image_shape(&self) -> Shape {
        self.windows.shape(&[self.batch, self.weight.shape()[1] * self.groups], |axis| axis.length)
    }

    fn features_shape(&self) -> Shape {
        self.windows.shape(&[self.batch, self.weight.shape()[0]], |axis| axis.count)
    }

    /// Filters in a group, elements of a filter, and places.
    fn sizes(&self) -> [i64; 3] {
        let places = self.windows.0.iter().fold(1i64, |places, axis| places.saturating_mul(axis.count));
        [self.weight.shape()[0] / self.groups, self.weight.shape()[1..].iter().product(), places]
    }

    /// One matrix for each sample and group.
    fn matrices(&self, tensor: &Tensor, rows: i64, columns: i64) -> Result<Tensor> {
        tensor.reshape(&[self.batch * self.groups, rows, columns])
    }

    fn per_sample(&self, parameter: &Tensor, columns: i64) -> Result<Tensor> {
        let [filters, ..] = self.sizes();
        self.matrices(
            &parameter.reshape(&[self.groups, filters, columns])?.expand(&[self.batch, -1, -1, -1])?,
            filters,
            columns,
        )
    }

    fn features(&self, image: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let [_, elements, places] = self.sizes();
        let columns = self.matrices(&self.windows.cut(image, 0.0)?, elements, places)?;
        let bias = bias.map(|bias| self.per_sample(bias, 1)).transpose()?;
        launch::matmul(&self.per_sample(self.weight, elements)?, &columns, bias.as_ref(), image.dtype())?
            .view(&self.features_shape())
    }

    fn image(&self, features: &Tensor) -> Result<Tensor> {
        let [filters, elements, places] = self.sizes();
        let transposed = self.per_sample(self.weight, elements)?.transpose(1, 2)?;
        let columns =
            launch::matmul(&transposed, &self.matrices(features, filters, places)?, None, wide(features.dtype()))?;
        let shape =
            self.windows.shape(&self.windows.shape(&self.image_shape()[..2], |axis| axis.size), |axis| axis.count);
        self.windows.overlay(&columns.view(&shape)?, features.dtype())
    }

    fn weight(&self, image: &Tensor, features: &Tensor) -> Result<Tensor> {
        let [filters, elements, places] = self.sizes();
        let (terms, windows) = (self.batch * places, self.windows.cut(image, 0.0)?);
        // With the batch next to the places, one product sums over both.
        let (rank, spatial) = (windows.rank() as i64, self.windows.0.len() as i64);
        let order: Shape = (1..2 + spatial).chain([0]).chain(2 + spatial..rank).collect();
        let columns = windows.permute(&order)?.reshape(&[self.groups, elements, terms])?;
        let rows = features.transpose(0, 1)?.reshape(&[self.groups, filters, terms])?;
        launch::matmul(&rows, &columns.transpose(1, 2)?, None, image.dtype())?.view(self.weight.shape())
    }

    fn output_shape(&self) -> Shape {
        if self.is_transposed { self.image_shape() } else { self.features_shape() }
    }
}

/// A bias, made to broadcast with a tensor of shape `[batch, channels, ...]`.
fn by_channel(bias: &Tensor, rank: usize) -> Result<Tensor> {
    bias.reshape(&shape::line(rank, 1, bias.numel()))
}

fn convolve(args: &Args) -> Result<Tensor> {
    let (convolution, input, bias) = (Convolution::of(args)?, args.tensor("input")?, args.optional("bias")?);
    let channels = convolution.output_shape()[1];
    ensure!(bias.is_none_or(|bias| bias.shape() == [channels]), "bias must have shape [{channels}]");
    if !convolution.is_transposed {
        return convolution.features(input, bias);
    }
    let image = convolution.image(input)?;
    bias.map_or(Ok(image.clone()), |bias| image.add(by_channel(bias, image.rank())?))
}

fn backward(args: &Args) -> Result<[Option<Tensor>; 3]> {
    let (convolution, input, grad) = (Convolution::of(args)?, args.tensor("input")?, args.tensor("grad_output")?);
    ensure!(
        grad.shape() == &convolution.output_shape()[..],
        "grad_output must have shape {:?}",
        convolution.output_shape()
    );
    let [of_input, of_weight, of_bias] = output_mask(args)?;
    let (image, features) = if convolution.is_transposed { (grad, input) } else { (input, grad) };
    let others: Shape = (0..grad.rank() as i64).filter(|&dim| dim != 1).collect();
    Ok([
        of_input
            .then(|| if convolution.is_transposed { convolution.features(grad, None) } else { convolution.image(grad) })
            .transpose()?,
        of_weight.then(|| convolution.weight(image, features)).transpose()?,
        of_bias.then(|| grad.sum_dims(&others, false)).transpose()?,
    ])
}

/// The gradients of the backward op's three results, of which it gave only some.
fn second_grads<'d>(d: &'d Derivative) -> Result<[Option<&'d Tensor>; 3]> {
    let mut given = d.grads.iter();
    Ok(output_mask(d)?.map(|is_given| if is_given { given.next() } else { None }))
}

/// The gradient of the backward op's `input` (0) or `weight` (1) is that op again, on the other one's gradient.
fn second_order(d: &Derivative, which: usize) -> Result<Value> {
    let Some(other) = second_grads(d)?[1 - which] else { return Ok(Value::None) };
    let given = [(["weight", "input"][which], other.into()), ("output_mask", [which == 0, which == 1, false].into())];
    Ok(d.call_with(d.op, given)?.items()[which].clone())
}

fn second_order_of_grad(d: &Derivative) -> Result<Option<Tensor>> {
    let ([of_input, of_weight, of_bias], shape) = (second_grads(d)?, d.shape("grad_output")?);
    let convolved = |name, tensor: &Tensor| d.call_with(&CONVOLUTION, [(name, tensor.into())])?.into_tensor();
    let terms = [
        of_input.map(|grad| convolved("input", grad)),
        of_weight.map(|grad| convolved("weight", grad)),
        of_bias.map(|grad| by_channel(grad, shape.len())?.expand(shape)),
    ];
    terms.into_iter().flatten().reduce(|sum, term| sum?.add(term?)).transpose()
}

ops! {
    CONVOLUTION = Op::new(
        "convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)",
        convolve,
    )
    .grad("input weight bias", "input weight", |d| {
        let bias_sizes = d.shape("bias").ok();
        let given =
            [("grad_output", d.grad.into()), ("bias_sizes", bias_sizes.into()), ("output_mask", d.wanted().into())];
        d.call_with(&CONVOLUTION_BACKWARD, given)
    })
    .precision(Precision::Lower);

    CONVOLUTION_BACKWARD = Op::new(
        "convolution_backward(grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed, \
         output_padding, groups, output_mask)",
        backward,
    )
    .grad("grad_output", "input weight", second_order_of_grad)
    .grad("input", "grad_output input weight", |d| second_order(d, 0))
    .grad("weight", "grad_output input weight", |d| second_order(d, 1));
}

impl Tensor {
    /// Convolves `[batch, channels, height, width]` with `[filters, channels / groups, height, width]`. The window's
    /// size is the weight's.
    #[track_caller]
    pub fn conv2d(&self, weight: &Tensor, bias: Option<&Tensor>, window: Window, groups: i64) -> Result<Tensor> {
        self.convolution(weight, bias, window, false, groups)
    }

    /// The transpose of [`conv2d`](Tensor::conv2d), which enlarges. The weight has shape
    /// `[channels, filters / groups, height, width]`.
    #[track_caller]
    pub fn conv_transpose2d(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        window: Window,
        groups: i64,
    ) -> Result<Tensor> {
        self.convolution(weight, bias, window, true, groups)
    }

    #[track_caller]
    fn convolution(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        window: Window,
        transposed: bool,
        groups: i64,
    ) -> Result<Tensor> {
        ensure!(
            weight.shape().ends_with(&window.size),
            "conv2d: {weight:?} is no weight for a window of {:?}",
            window.size
        );
        apply!(
            CONVOLUTION,
            self,
            weight,
            bias,
            window.stride,
            window.padding,
            window.dilation,
            transposed,
            [0, 0],
            groups
        )
    }
}
