"""The engine's ops that JAX's and TensorFlow's are lowered to.

The last part of a lowering has the framework's own result. NumPy computes only the parts before it.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np


class Part(NamedTuple):
    lowered: str
    parameters: tuple[str, ...]
    compute: Callable[..., Any] | None
    pointwise: bool


def _softmax(x: Any, dim: int, _: bool) -> Any:
    shares = np.exp(x - x.max(dim, keepdims=True))
    return shares / shares.sum(dim, keepdims=True)


def _log_softmax(x: Any, dim: int, _: bool) -> Any:
    shifted = x - x.max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


def _padded(x: Any, pad: list[int], value: float) -> Any:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    grown = np.pad(x, [(max(low, 0), max(high, 0)) for low, high in pairs], constant_values=value)
    return grown[
        tuple(slice(max(-low, 0), size - max(-high, 0)) for (low, high), size in zip(pairs, grown.shape, strict=True))
    ]


def _put(x: Any, index: Any, source: Any, accumulate: Literal[True]) -> Any:
    result = x.flatten()
    np.add.at(result, index.ravel(), source.ravel())
    return result.reshape(x.shape)


def _without_nans(x: Any, stand_in: float, *_infinities: float) -> Any:
    return np.where(np.isnan(x), stand_in, x)


def _reducing(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, keepdim, *_: reduce(x, tuple(dim), keepdims=keepdim)


_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor isnan lgamma
    log log1p logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
_BINARY = "add div eq fmod ge gt le lt mul ne remainder sub"
_OTHER_BINARY = "atan2 floor_divide logical_and logical_or logical_xor maximum minimum xlogy"
_NUMPY = {
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "sub": np.subtract,
}


def _pointwise(names: str, overload: str, parameters: tuple[str, ...]) -> dict[str, Part]:
    computes: dict[str, Any] = {name: _NUMPY.get(name, getattr(np, name, None)) for name in names.split()}
    return {name: Part(f"aten.{name}.{overload}", parameters, compute, True) for name, compute in computes.items()}


def _part(schema: str, compute: Callable[..., Any] | None = None, *, pointwise: bool = False) -> Part:
    name, *parameters = schema.split()
    return Part(f"aten.{name}", tuple(parameters), compute, pointwise)


PARTS = {
    **_pointwise(_UNARY, "default", ("self",)),
    **_pointwise(_BINARY, "Tensor", ("self", "other")),
    **_pointwise(_OTHER_BINARY, "default", ("self", "other")),
    "pow": _part("pow.Tensor_Tensor self exponent", np.power, pointwise=True),
    "trunc_div": _part("div.Tensor_mode self other rounding_mode", pointwise=True),
    "where": _part("where.self condition self other", np.where, pointwise=True),
    "cast": _part("_to_copy.default self dtype", lambda x, dtype: x.astype(dtype), pointwise=True),
    "nan_to_num": _part("nan_to_num.default self nan posinf neginf", _without_nans, pointwise=True),
    "clone": _part("clone.default self", np.copy, pointwise=True),
    "full": _part("full.default size fill_value dtype", np.full),
    "elu": _part("elu.default self alpha scale", pointwise=True),
    "leaky_relu": _part("leaky_relu.default self negative_slope", pointwise=True),
    "hardtanh": _part("hardtanh.default self min_val max_val", pointwise=True),
    "softplus": _part("softplus.default self", pointwise=True),
    "tanh_backward": _part("tanh_backward.default grad_output output", pointwise=True),
    "sigmoid_backward": _part("sigmoid_backward.default grad_output output", pointwise=True),
    "softmax": _part("_softmax.default self dim half_to_float", _softmax),
    "log_softmax": _part("_log_softmax.default self dim half_to_float", _log_softmax),
    "sum": _part("sum.dim_IntList self dim keepdim dtype", _reducing(np.sum)),
    "mean": _part("mean.dim self dim keepdim", _reducing(np.mean)),
    "amax": _part("amax.default self dim keepdim", _reducing(np.max)),
    "amin": _part("amin.default self dim keepdim", _reducing(np.min)),
    "all": _part("all.dims self dim keepdim"),
    "any": _part("any.dims self dim keepdim"),
    "prod": _part("prod.dim_int self dim keepdim dtype"),
    "argmax": _part("argmax.default self dim", np.argmax),
    "argmin": _part("argmin.default self dim", np.argmin),
    "cumsum": _part("cumsum.default self dim dtype", np.cumsum),
    "cumprod": _part("cumprod.default self dim dtype", np.cumprod),
    "mm": _part("mm.default self mat2", np.matmul),
    "bmm": _part("bmm.default self mat2", np.matmul),
    "convolution": _part(
        "convolution.default input weight bias stride padding dilation transposed output_padding groups"
    ),
    "cat": _part("cat.default tensors dim", np.concatenate),
    "stack": _part("stack.default tensors dim", np.stack),
    "flip": _part("flip.default self dims", np.flip),
    "pad": _part("constant_pad_nd.default self pad value", _padded),
    "index_select": _part("index_select.default self dim index", lambda x, dim, index: x.take(index, dim)),
    "index_add": _part("index_add.default self dim index source"),
    "gather": _part("gather.default self dim index", lambda x, dim, index: np.take_along_axis(x, index, dim)),
    "take": _part("take.default self index", np.take),
    "put": _part("put.default self index source accumulate", _put),
}
TAKE_A_NUMBER = {*_BINARY.split(), "pow"}
"""As their second argument."""
GIVE_FLAGS = {"eq", "ge", "gt", "le", "lt", "ne", "isnan"}
GIVE_PLACES = {"argmax", "argmin"}
