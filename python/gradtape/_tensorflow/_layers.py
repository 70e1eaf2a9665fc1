"""TensorFlow's ops for networks, and their gradients, as the engine's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape._arrays import _lowerings
from gradtape._arrays._lowerings import Padding, Windows, as_dtype, convolved, reduced
from gradtape._arrays._ops import CannotLowerError
from gradtape._arrays._value import Value
from gradtape._tensorflow._kernel import Kernel

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _channels_axis(op: Kernel, x: Value) -> int:
    return 1 if op.attribute("data_format", "NHWC").startswith("NC") else len(x.shape) - 1


def _per_channel(op: Kernel, x: Value, vector: Value) -> Value:
    return vector.unsqueezed(tuple(range(1, len(x.shape) - _channels_axis(op, x))))


def _other_axes(op: Kernel, x: Value) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis != _channels_axis(op, x)]


def _passes_where(test: Callable[..., Value]) -> Callable[..., object]:
    return lambda op, out, gradient, x: op.ops.mul(gradient, op.ops.cast(test(op.ops, x), out.dtype), out=out)


def _slope_below_zero(op: Kernel, out: Value, gradient: Value, y: Value, alpha: float, scale: float) -> None:
    ops = op.ops
    ops.mul(gradient, ops.where(ops.lt(y, 0), ops.add(y, alpha * scale), ops.constant(scale, y)), out=out)


def _unless_unused(op: Kernel, y: Value, gradient: Value) -> Value:
    """A root's gradient is 0 wherever the gradient of its result is."""
    return op.ops.where(op.ops.eq(gradient, 0), op.ops.constant(1, y), y)


def _softmax(op: Kernel, out: Value, x: Value) -> None:
    shares = op.ops.softmax(x, -1, False, out=out if (x.array < np.inf).all() else None)
    # Beside a NaN or an Inf, a kernel may leave a share of 0 as it is.
    if shares is not out:
        op.ops.where(Value(out.array == 0), op.ops.constant(0, x), shares, out=out)


def _cross_entropy(op: Kernel, loss: Value, gradient: Value, logits: Value, labels: Value) -> None:
    ops = op.ops
    logs = ops.log_softmax(logits, 1, False)
    reduced(ops, "sum", ops.mul(labels, ops.neg(logs)), [1], loss)
    ops.sub(ops.softmax(logits, 1, False), labels, out=gradient)


def _sparse_cross_entropy(op: Kernel, loss: Value, gradient: Value, logits: Value, labels: Value) -> None:
    ops, column = op.ops, as_dtype(op.ops, labels, np.dtype(np.int64)).unsqueezed(1)
    logs = ops.neg(ops.log_softmax(logits, 1, False))
    ops.gather(logs, 1, column, out=ops.into(loss, column.shape))
    chosen = ops.cast(ops.eq(column, Value(np.arange(logits.shape[1]))), logits.dtype)
    ops.sub(ops.softmax(logits, 1, False), chosen, out=gradient)


def _padding(op: Kernel, x: Value, axes: Sequence[int], reach: Sequence[int], strides: Sequence[int]) -> Padding:
    if op.attribute("padding") == "EXPLICIT":
        listed = op.attribute("explicit_paddings")
        return [(listed[2 * axis], listed[2 * axis + 1]) for axis in axes]
    sizes = (x.shape[axis] for axis in axes)
    totals = (
        max((math.ceil(size / step) - 1) * step + own - size, 0)
        for size, own, step in zip(sizes, reach, strides, strict=True)
    )
    return [(total // 2, total - total // 2) if op.attribute("padding") == "SAME" else (0, 0) for total in totals]


class _Convolution(NamedTuple):
    """Its tensors have their axes in PyTorch's order."""

    x: Value
    kernel: Value
    result: Value
    strides: list[int]
    padding: Padding
    dilation: list[int]
    reach: list[int]
    groups: int

    @staticmethod
    def of(op: Kernel, x: Value, kernel: Value, result: Value, is_depthwise: bool) -> "_Convolution":
        channels, axes = _channels_axis(op, x), _other_axes(op, x)[1:]
        if is_depthwise:
            kernel = op.ops.reshaped(kernel, [*kernel.shape[:-2], 1, -1])
        strides, dilation = (
            [op.attribute(name, [1] * len(x.shape))[axis] for axis in axes] for name in ("strides", "dilations")
        )
        reach = [(size - 1) * step + 1 for size, step in zip(kernel.shape, dilation, strict=False)]
        tensors = (
            x.moved_axis(channels, 1),
            kernel.transposed([-1, -2, *range(len(axes))]),
            result.moved_axis(channels, 1),
        )
        return _Convolution(
            *tensors,
            strides,
            _padding(op, x, axes, reach, strides),
            dilation,
            reach,
            x.shape[channels] // kernel.shape[-2],
        )

    def spans(self) -> list[int]:
        """From the start of the first window to that of the last, and one more."""
        return [(size - 1) * step + 1 for size, step in zip(self.result.shape[2:], self.strides, strict=True)]


def _convolution(is_depthwise: bool, op: Kernel, out: Value, x: Value, kernel: Value) -> None:
    it = _Convolution.of(op, x, kernel, out, is_depthwise)
    convolved(op.ops, it.x, it.kernel, it.result, it.strides, it.padding, it.dilation, it.groups)


def _convolution_for_input(
    is_depthwise: bool, op: Kernel, out: Value, _: Value, kernel: Value, gradient: Value
) -> None:
    ops, it = op.ops, _Convolution.of(op, out, kernel, gradient, is_depthwise)
    outputs, inputs, *window = it.kernel.shape
    swapped = ops.reshaped(it.kernel, [it.groups, outputs // it.groups, inputs, *window]).moved_axis(1, 2)
    turned = ops.flip(ops.reshaped(swapped, [it.groups * inputs, -1, *window]), list(range(2, 2 + len(window))))
    sides = zip(it.reach, it.padding, it.x.shape[2:], it.spans(), strict=True)
    padding = [(reach - 1 - low, size + low - span) for reach, (low, _), size, span in sides]
    convolved(
        ops,
        _lowerings.dilated(ops, it.result, it.strides),
        turned,
        it.x,
        [1] * len(window),
        padding,
        it.dilation,
        it.groups,
    )


def _convolution_for_kernel(is_depthwise: bool, op: Kernel, out: Value, x: Value, _: Value, gradient: Value) -> None:
    ops, it = op.ops, _Convolution.of(op, x, out, gradient, is_depthwise)
    sides = zip(it.reach, it.padding, it.x.shape[2:], it.spans(), strict=True)
    padding = [(low, span + reach - 1 - size - low) for reach, (low, _), size, span in sides]
    x, gradient, out = (value.moved_axis(0, 1) for value in (it.x, it.result, it.kernel))
    convolved(
        ops, _lowerings.batch_as_groups(ops, x, it.groups), gradient, out, it.dilation, padding, it.strides, it.groups
    )


def _windows(op: Kernel, x: Value) -> Windows:
    sizes, strides = op.attribute("ksize"), op.attribute("strides")
    return Windows(sizes, strides, _padding(op, x, range(len(sizes)), sizes, strides))


def _counts(index: Any, like: Value) -> Value:
    return Value((index >= 0).sum(-1).astype(like.dtype))


def _average_pool(op: Kernel, out: Value, x: Value) -> None:
    windows = _windows(op, x)
    op.ops.div(windows.reduced(op.ops, "sum", x), _counts(windows.places(x.shape), out), out=out)


def _average_pool_gradient(op: Kernel, out: Value, _: Value, gradient: Value) -> None:
    index = _windows(op, out).places(out.shape)
    shares = op.ops.div(gradient, _counts(index, out)).unsqueezed(-1).expanded(index.shape)
    _lowerings.added_at(op.ops, _lowerings.zeros_like(out), index, shares, out)


def _max_pool(op: Kernel, out: Value, x: Value) -> None:
    _windows(op, x).reduced(op.ops, "amax", x, out)


def _max_pool_gradient(op: Kernel, out: Value, x: Value, _: Value, gradient: Value) -> None:
    # Which element wins beside a NaN depends on the library that TensorFlow picks.
    if np.isnan(x.array).any():
        raise CannotLowerError
    _lowerings.added_at(op.ops, _lowerings.zeros_like(out), _windows(op, x).places_of_largest(x.array), gradient, out)


def _batch_norm(op: Kernel, *values: Value) -> None:
    """Its reserves are the batch's mean and variance, as on the CPU."""
    (y, new_mean, new_variance, own_mean, own_variance), (x, scale, offset, mean, variance) = values[:5], values[-5:]
    ops, axes, share = op.ops, _other_axes(op, x), op.attribute("exponential_avg_factor", 1.0)
    x, count = as_dtype(ops, x, scale.dtype), x.array.size // scale.array.size
    if op.attribute("is_training", True):
        centred = ops.sub(x, _per_channel(op, x, reduced(ops, "mean", x, axes, own_mean)))
        reduced(ops, "mean", ops.pow(centred, 2), axes, own_variance)
        for old, own, new in (
            (mean, own_mean, new_mean),
            (variance, ops.mul(own_variance, count / max(count - 1, 1)), new_variance),
        ):
            ops.clone(own, out=new) if share == 1 else ops.add(ops.mul(old, 1 - share), ops.mul(own, share), out=new)
        variance = own_variance
    else:
        centred = ops.sub(x, _per_channel(op, x, mean))
        for old, new in zip((mean, variance) * 2, (new_mean, new_variance, own_mean, own_variance), strict=True):
            ops.clone(old, out=new)
    factor = ops.mul(ops.rsqrt(ops.add(variance, op.attribute("epsilon", 1e-4))), scale)
    ops.cast(ops.add(ops.mul(centred, _per_channel(op, x, factor)), _per_channel(op, x, offset)), y.dtype, out=y)


def _batch_norm_gradient(op: Kernel, *values: Value) -> None:
    (for_x, for_scale, for_offset), (gradient, x, scale, mean, variance) = values[:3], values[5:10]
    ops, axes, count = op.ops, _other_axes(op, x), x.array.size // scale.array.size
    wide = functools.partial(_per_channel, op, x)
    gradient, x = as_dtype(ops, gradient, scale.dtype), as_dtype(ops, x, scale.dtype)
    spread = ops.rsqrt(ops.add(variance, op.attribute("epsilon", 1e-4)))
    normal = ops.mul(ops.sub(x, wide(mean)), wide(spread))
    reduced(ops, "sum", ops.mul(gradient, normal), axes, for_scale)
    reduced(ops, "sum", gradient, axes, for_offset)
    if op.attribute("is_training", True):
        gradient = ops.sub(gradient, ops.div(ops.add(ops.mul(normal, wide(for_scale)), wide(for_offset)), count))
    ops.cast(ops.mul(gradient, wide(ops.mul(scale, spread))), for_x.dtype, out=for_x)


_CONVOLUTIONS: dict[str, Callable[..., None]] = {
    "": _convolution,
    "BackpropInput": _convolution_for_input,
    "BackpropFilter": _convolution_for_kernel,
}
LOWERINGS: dict[str, Callable[..., object]] = {
    "BiasAdd": lambda op, out, x, bias: op.ops.add(x, _per_channel(op, x, bias), out=out),
    "BiasAddGrad": lambda op, out, gradient: reduced(op.ops, "sum", gradient, _other_axes(op, gradient), out),
    "Elu": lambda op, out, x: op.ops.elu(x, 1.0, 1.0, out=out),
    "EluGrad": functools.partial(_slope_below_zero, alpha=1.0, scale=1.0),
    "LeakyRelu": lambda op, out, x: op.ops.leaky_relu(x, op.attribute("alpha", 0.2), out=out),
    "LeakyReluGrad": lambda op, out, gradient, x: op.ops.where(
        op.ops.gt(x, 0), gradient, op.ops.mul(gradient, op.attribute("alpha", 0.2)), out=out
    ),
    "Relu6": lambda op, out, x: op.ops.hardtanh(x, 0, 6, out=out),
    "Relu6Grad": _passes_where(lambda ops, x: ops.logical_and(ops.gt(x, 0), ops.lt(x, 6))),
    "ReluGrad": _passes_where(lambda ops, x: ops.gt(x, 0)),
    "Selu": lambda op, out, x: op.ops.elu(x, _SELU_ALPHA, _SELU_SCALE, out=out),
    "SeluGrad": functools.partial(_slope_below_zero, alpha=_SELU_ALPHA, scale=_SELU_SCALE),
    "SigmoidGrad": lambda op, out, y, gradient: op.ops.sigmoid_backward(gradient, y, out=out),
    "SoftplusGrad": lambda op, out, gradient, x: op.ops.div(
        gradient, op.ops.add(op.ops.exp(op.ops.neg(x)), 1), out=out
    ),
    "TanhGrad": lambda op, out, y, gradient: op.ops.tanh_backward(gradient, y, out=out),
    "SqrtGrad": lambda op, out, y, gradient: op.ops.div(
        gradient, op.ops.mul(_unless_unused(op, y, gradient), 2), out=out
    ),
    "RsqrtGrad": lambda op, out, y, gradient: op.ops.mul(
        op.ops.mul(gradient, -0.5), op.ops.pow(_unless_unused(op, y, gradient), 3), out=out
    ),
    "ReciprocalGrad": lambda op, out, y, gradient: op.ops.mul(
        op.ops.neg(gradient), op.ops.pow(_unless_unused(op, y, gradient), 2), out=out
    ),
    "Softmax": _softmax,
    "LogSoftmax": lambda op, out, x: op.ops.log_softmax(x, -1, False, out=out),
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    **{
        f"{name}{part}{version * bool(part)}": functools.partial(lower, name.startswith("Depthwise"))
        for name, version in {"Conv2D": "", "Conv3D": "V2", "DepthwiseConv2dNative": ""}.items()
        for part, lower in _CONVOLUTIONS.items()
    },
    **dict.fromkeys(["MaxPool", "MaxPool3D"], _max_pool),
    **dict.fromkeys(["MaxPoolGrad", "MaxPool3DGrad"], _max_pool_gradient),
    **dict.fromkeys(["AvgPool", "AvgPool3D"], _average_pool),
    **dict.fromkeys(["AvgPoolGrad", "AvgPool3DGrad"], _average_pool_gradient),
    "FusedBatchNormV3": _batch_norm,
    "FusedBatchNormGradV3": _batch_norm_gradient,
}
