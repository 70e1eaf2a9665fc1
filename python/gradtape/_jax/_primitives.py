"""JAX's primitives as the engine's ops."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtape._arrays import _lowerings
from gradtape._arrays._lowerings import Windows, moved, padded, places, reduced
from gradtape._arrays._ops import CannotLowerError, Lowering, Ops
from gradtape._arrays._parts import PARTS
from gradtape._arrays._value import Value

SAME = {
    "copy",
    "copy_p",
    "device_put",
    "name",
    "optimization_barrier",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}
"""They give their inputs."""

_SAME_NAMES = """abs acos acosh add asin asinh atan atan2 atanh ceil cos cosh eq erf erfc exp exp2 expm1 floor ge gt le
    lgamma log log1p lt mul ne neg pow rsqrt sin sinh sqrt sub tan tanh"""
_POINTWISE = {name: name for name in _SAME_NAMES.split()} | {
    "add_any": "add",
    "erf_inv": "erfinv",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "rem": "fmod",
}
_LOGICAL = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor", "not": "logical_not"}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin", "and": "all", "or": "any"}
ELEMENTWISE = {
    *_POINTWISE,
    *_LOGICAL,
    "convert_element_type",
    "div",
    "integer_pow",
    "is_finite",
    "select_n",
    "sign",
    "square",
}


class Primitive(NamedTuple):
    ops: Ops
    params: dict[str, Any]
    runner: Callable[..., Callable[[list[Any]], list[Any]]]
    """Takes the parameters to change."""
    results: Sequence[Any]
    """Their shapes and dtypes."""


def meaning_of(name: str) -> str | None:
    part = PARTS.get(_POINTWISE.get(name, "div" if name == "div" else ""))
    return part.lowered if part else None


def _sliced(x: Value, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Value:
    return x[tuple(map(slice, starts, ends, steps or [1] * len(starts)))]


def views(name: str, op: Primitive, inputs: list[Value]) -> list[Value] | None:
    """The results of a primitive that only looks at its input in another way."""
    if not inputs or not op.results:
        return None
    x, params, shape = inputs[0], op.params, op.results[0].shape
    match name:
        case "reshape":
            order = params["dimensions"]
            return [op.ops.reshaped(x if order is None else x.transposed(order), shape)]
        case "squeeze":
            return [op.ops.reshaped(x, shape)]
        case "transpose":
            return [x.transposed(params["permutation"])]
        case "broadcast_in_dim":
            new = tuple(axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"])
            return [x.unsqueezed(new).expanded(shape)]
        case "slice":
            return [_sliced(x, params["start_indices"], params["limit_indices"], params["strides"])]
        case "dynamic_slice":
            starts = np.clip([int(it.array) for it in inputs[1:]], 0, np.subtract(x.shape, shape))
            return [_sliced(x, list(starts), list(starts + shape))]
        case "split":
            ends = np.cumsum(params["sizes"])
            return [
                x.along(params["axis"], slice(end - size, end)) for size, end in zip(params["sizes"], ends, strict=True)
            ]
        case "unstack":
            return [x.along(params["axis"], at) for at in range(len(op.results))]
        case "convert_element_type" if x.dtype == op.results[0].dtype:
            return [x]
    return None


def _select(op: Primitive, out: Value, which: Value, *cases: Value) -> None:
    chosen = cases[0]
    for at, case in enumerate(cases[1:], 1):
        test = which if which.dtype == bool else op.ops.eq(which, at)
        chosen = op.ops.where(test, case.expanded(out.shape), chosen, out=out if at == len(cases) - 1 else None)


def _round(op: Primitive, out: Value, x: Value) -> None:
    if op.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        op.ops.round(x, out=out)
    else:
        # A whole half would round up the number just below a half, and large odd integers.
        half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
        op.ops.trunc(op.ops.add(x, op.ops.mul(op.ops.sign(x), half)), out=out)


def _pad(op: Primitive, out: Value, x: Value, value: Value) -> None:
    widths = op.params["padding_config"]
    if value.storage is None and not any(between for _, _, between in widths):
        padded(op.ops, x, [(low, high) for low, high, _ in widths], value.array.item(), out)
    else:
        moved(op.ops, [x, value], lambda *index: op.runner()(list(index))[0], out)


def _picks_rows(op: Primitive, table: Value, index: Value) -> bool:
    """As a lookup of embeddings does, with every index in range."""
    numbers, rows = op.params["dimension_numbers"], table.shape[0] if table.shape else 0
    if isinstance(numbers, jax.lax.GatherDimensionNumbers):
        window, dropped, mapped = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    else:
        window, dropped, mapped = (
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
        )
    is_plain = (dropped, mapped) == ((0,), (0,)) and window == tuple(
        range(len(index.shape) - 1, len(index.shape) + len(table.shape) - 2)
    )
    return is_plain and index.dtype.itemsize >= 4 and bool(((index.array >= 0) & (index.array < rows)).all())


def _gather(op: Primitive, out: Value, x: Value, index: Value) -> None:
    ops = op.ops
    if _picks_rows(op, x, index) and op.params["slice_sizes"][1:] == x.shape[1:]:
        ops.index_select(x, 0, ops.reshaped(index, [-1]), out=ops.reshaped(out, [-1, *x.shape[1:]]))
        return
    [found] = op.runner(fill_value=-1)([places(x.shape), index.array])
    picked = ops.take(x, Value(np.maximum(found, 0).astype(np.int64)), out=None if (found < 0).any() else out)
    if picked is not out:
        ops.where(Value(found >= 0), picked, ops.constant(op.params["fill_value"], out), out=out)


def _places_of_updates(op: Primitive, x: Value, index: Value, updates: Value) -> Any:
    """By the gather that reads what the scatter writes."""
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    windows, single = iter(numbers.update_window_dims), (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else updates.shape[next(windows)] for axis in range(len(x.shape))]
    mode = mode if mode == jax.lax.GatherScatterMode.CLIP else jax.lax.GatherScatterMode.FILL_OR_DROP
    gather = functools.partial(
        jax.lax.gather,
        dimension_numbers=jax.lax.GatherDimensionNumbers(*numbers),
        slice_sizes=sizes,
        mode=mode,
        fill_value=-1,
    )
    return np.array(jax.jit(gather)(places(x.shape), index.array))


def _scatter_add(op: Primitive, out: Value, x: Value, index: Value, updates: Value) -> None:
    ops = op.ops
    if _picks_rows(op, x, index) and updates.shape[len(index.shape) - 1 :] == x.shape[1:]:
        ops.index_add(x, 0, ops.reshaped(index, [-1]), ops.reshaped(updates, [-1, *x.shape[1:]]), out=out)
    else:
        _lowerings.added_at(ops, x, _places_of_updates(op, x, index, updates), updates, out)


def _scatter(op: Primitive, out: Value, x: Value, index: Value, updates: Value) -> None:
    def move(old: Any, new: Any) -> Any:
        found = _places_of_updates(op, x, index, updates)
        old.put(found[found >= 0], new[found >= 0])
        return old

    moved(op.ops, [x, updates], move, out)


def _update_slice(op: Primitive, out: Value, x: Value, update: Value, *starts: Value) -> None:
    moved(op.ops, [x, update], lambda *index: op.runner()([*index, *(it.array for it in starts)])[0], out)


def _convolution(op: Primitive, out: Value, x: Value, kernel: Value) -> None:
    ops, params = op.ops, op.params
    x, kernel, out = (
        it.transposed(order) for it, order in zip((x, kernel, out), params["dimension_numbers"], strict=True)
    )
    x, groups = _lowerings.dilated(ops, x, params["lhs_dilation"]), params["feature_group_count"]
    if params["batch_group_count"] > 1:
        x, groups = _lowerings.batch_as_groups(ops, x, params["batch_group_count"]), params["batch_group_count"]
    _lowerings.convolved(
        ops, x, kernel, out, params["window_strides"], params["padding"], params["rhs_dilation"], groups
    )


def _windows(params: dict[str, Any]) -> Windows:
    return Windows(
        params["window_dimensions"], params["window_strides"], params["padding"], params.get("window_dilation", ())
    )


def _pooling(name: str) -> Callable[[Primitive, Value, Value], object]:
    def lower(op: Primitive, out: Value, x: Value) -> None:
        if name != "sum" and set(op.params["base_dilation"]) != {1}:
            raise CannotLowerError
        _windows(op.params).reduced(op.ops, name, _lowerings.dilated(op.ops, x, op.params["base_dilation"]), out)

    return lower


def _pooling_backward(op: Primitive, out: Value, gradient: Value, x: Value) -> None:
    sign = 1 if op.params["select_prim"].name == "ge" else -1
    index = _windows(op.params).places_of_largest(x.array * sign)
    _lowerings.added_at(op.ops, _lowerings.zeros_like(out), index, gradient, out)


def _reduction(name: str) -> Callable[[Primitive, Value, Value], object]:
    def lower(op: Primitive, out: Value, x: Value) -> None:
        if name in ("all", "any") and x.dtype != bool:
            raise CannotLowerError
        reduced(op.ops, name, x, op.params["axes"], out)

    return lower


def _pointwise(name: str, op: Primitive, out: Value, *inputs: Value) -> None:
    if name in _LOGICAL.values() and out.dtype != bool:
        raise CannotLowerError
    op.ops.part(name, *inputs, out=out)


_LOWERINGS: dict[str, Callable[..., object]] = {
    **{name: functools.partial(_pointwise, part) for name, part in (_POINTWISE | _LOGICAL).items()},
    **{f"reduce_{name}": _reduction(part) for name, part in _REDUCTIONS.items()},
    **{f"reduce_window_{name}": _pooling(_REDUCTIONS[name]) for name in ("sum", "max", "min")},
    "digamma": lambda op, out, x: _lowerings.digamma(op.ops, x, -1, out),
    "div": lambda op, out, x, y: _lowerings.quotient(op.ops, x, y, out),
    "integer_pow": lambda op, out, x: op.ops.pow(x, op.params["y"], out=out),
    "square": lambda op, out, x: op.ops.pow(x, 2, out=out),
    "is_finite": lambda op, out, x: op.ops.lt(op.ops.abs(x), math.inf, out=out),
    "clamp": lambda op, out, low, x, high: op.ops.minimum(op.ops.maximum(x, low), high, out=out),
    "round": _round,
    "sign": lambda op, out, x: _lowerings.sign(op.ops, x, out),
    "select_n": _select,
    "convert_element_type": lambda op, out, x: op.ops.cast(x, out.dtype, out=out),
    "argmax": lambda op, out, x: _lowerings.place_of_extreme(op.ops, "argmax", x, op.params["axes"][0], out),
    "argmin": lambda op, out, x: _lowerings.place_of_extreme(op.ops, "argmin", x, op.params["axes"][0], out),
    "cumsum": lambda op, out, x: _lowerings.scanned(op.ops, "cumsum", x, op.params["axis"], op.params["reverse"], out),
    "cumprod": lambda op, out, x: _lowerings.scanned(
        op.ops, "cumprod", x, op.params["axis"], op.params["reverse"], out
    ),
    "dot_general": lambda op, out, a, b: _lowerings.contracted(op.ops, a, b, out, *op.params["dimension_numbers"]),
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _pooling_backward,
    "concatenate": lambda op, out, *parts: op.ops.cat(list(parts), op.params["dimension"], out=out),
    "stack": lambda op, out, *parts: op.ops.stack(list(parts), op.params["axis"], out=out),
    "rev": lambda op, out, x: op.ops.flip(x, list(op.params["dimensions"]), out=out),
    "tile": lambda op, out, x: moved(op.ops, [x], lambda index: np.tile(index, op.params["reps"]), out),
    "pad": _pad,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter_add,
}


def lowering(name: str, op: Primitive, inputs: list[Value]) -> Lowering | None:
    lower = _LOWERINGS.get(name)
    return None if lower is None else lambda outputs: lower(op, *outputs, *inputs)
