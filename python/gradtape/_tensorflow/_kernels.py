"""TensorFlow's ops as the engine's. An op on a variable is given its values, and gives the new ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape._arrays import _lowerings
from gradtape._arrays._lowerings import moved, padded, places, reduced
from gradtape._arrays._memory import is_float
from gradtape._arrays._ops import CannotLowerError, Lowering
from gradtape._arrays._parts import PARTS
from gradtape._arrays._value import Value
from gradtape._tensorflow import _layers, _optimizers
from gradtape._tensorflow._kernel import Kernel as Kernel
from gradtape._tensorflow._kernel import numbers

SAME = {"EnsureShape", "Identity", "IdentityN", "NoOp", "PreventGradient", "Snapshot", "StopGradient"}
"""They give their inputs."""
DRAWS_BESIDES = {"StatelessTruncatedNormal", "StatelessTruncatedNormalV2", "StatelessMultinomial", "StatelessShuffle"}
"""The random ops with no `Random` in their names."""

_SAME_NAMES = """Abs Acos Acosh Add Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Erf Erfc Erfinv Exp Expm1 Floor IsNan
    Lgamma Log Log1p Maximum Minimum Mul Neg Pow Reciprocal Relu Round Rsqrt Sigmoid Sin Sinh Softplus Sqrt Sub Tan
    Tanh"""
_POINTWISE = {name: name.lower() for name in _SAME_NAMES.split()} | {
    "AddV2": "add",
    "AssignAddVariableOp": "add",
    "AssignSubVariableOp": "sub",
    "Equal": "eq",
    "FloorDiv": "floor_divide",
    "FloorMod": "remainder",
    "Greater": "gt",
    "GreaterEqual": "ge",
    "Inv": "reciprocal",
    "Less": "lt",
    "LessEqual": "le",
    "LogicalAnd": "logical_and",
    "LogicalNot": "logical_not",
    "LogicalOr": "logical_or",
    "NotEqual": "ne",
    "RealDiv": "div",
    "Rint": "round",
    "SelectV2": "where",
}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Prod": "prod", "Max": "amax", "Min": "amin", "All": "all", "Any": "any"}


def meaning_of(name: str) -> str | None:
    return PARTS[_POINTWISE[name]].lowered if name in _POINTWISE else None


def _slices(op: Kernel, begin: Value, end: Value, steps: Value) -> tuple[Any, ...]:
    """A strided slice's, as NumPy writes them."""

    def index(at: int, start: int, stop: int, step: int) -> Any:
        is_set = {
            name: op.attribute(f"{name}_mask", 0) >> at & 1
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        if is_set["ellipsis"] or is_set["new_axis"]:
            return ... if is_set["ellipsis"] else None
        return (
            start
            if is_set["shrink_axis"]
            else slice(None if is_set["begin"] else start, None if is_set["end"] else stop, step)
        )

    found = tuple(map(index, range(begin.array.size), numbers(begin), numbers(end), numbers(steps)))
    return found if ... in found else (*found, ...)


def _split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    sizes = [x.shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes]
    if sum(sizes) != x.shape[axis]:
        raise ValueError
    return [x.along(axis, slice(end - size, end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _views(name: str, op: Kernel, x: Value, *rest: Value) -> list[Value] | None:
    match name:
        case "Reshape":
            return [op.ops.reshaped(x, numbers(rest[0]))]
        case "Transpose":
            return [x.transposed(numbers(rest[0]))]
        case "ExpandDims":
            return [x.unsqueezed(numbers(rest[0]))]
        case "Squeeze":
            return [x.viewed(x.array.squeeze(tuple(op.attribute("squeeze_dims", ())) or None))]
        case "BroadcastTo":
            return [x.expanded(numbers(rest[0]))]
        case "Fill":
            return [rest[0].expanded(numbers(x))]
        case "Slice" if all(
            start + size <= whole for start, size, whole in zip(*map(numbers, rest), x.shape, strict=True)
        ):
            return [
                x[
                    tuple(
                        slice(start, None if size < 0 else start + size)
                        for start, size in zip(*map(numbers, rest), strict=True)
                    )
                ]
            ]
        case "StridedSlice" if min(numbers(rest[2]), default=1) > 0:
            return [x.viewed(x.array[_slices(op, *rest)])]
        case "Unpack":
            return [x.along(op.attribute("axis", 0), at) for at in range(x.shape[op.attribute("axis", 0)])]
        case "Split":
            count, axis = op.attribute("num_split"), int(x.array)
            return _split(rest[0], axis, [rest[0].shape[axis] // count] * count)
        case "SplitV":
            return _split(x, int(rest[1].array), numbers(rest[0]))
        case "Shape" | "ShapeN":
            return [Value(np.asarray(it.shape, op.dtype("out_type", np.int32))) for it in (x, *rest)]
        case "Size" | "Rank":
            return [Value(np.asarray(x.array.size if name == "Size" else x.array.ndim, op.dtype("out_type", np.int32)))]
        case "OnesLike" | "ZerosLike":
            return [op.ops.constant(name == "OnesLike", x).expanded(x.shape)]
    return None


def views(name: str, op: Kernel, inputs: list[Value]) -> list[Value] | None:
    """The results of an op that computes nothing. `None` also if it is wrongly used, so that it runs and raises."""
    try:
        return _views(name, op, *inputs) if inputs and isinstance(inputs[0].array, np.ndarray) else None
    except (IndexError, ValueError):
        return None


def _add_all(op: Kernel, out: Value, *terms: Value) -> None:
    op.ops.add(functools.reduce(op.ops.add, terms[:-1]), terms[-1], out=out) if terms[1:] else op.ops.clone(
        terms[0], out=out
    )


def _reduction(name: str, op: Kernel, out: Value, x: Value, axes: Value) -> None:
    if name == "mean" and not is_float(x.dtype):
        raise CannotLowerError
    reduced(
        op.ops, name, x, sorted({axis % len(x.shape) for axis in numbers(axes)}), out, op.attribute("keep_dims", False)
    )


def _scan(name: str, op: Kernel, out: Value, x: Value, axis: Value) -> None:
    at, is_reversed = int(axis.array) % len(x.shape), op.attribute("reverse", False)
    if op.attribute("exclusive", False):
        x = padded(
            op.ops,
            x,
            [(-1, 1) if is_reversed else (1, -1), *[(0, 0)] * (len(x.shape) - at - 1)],
            int(name == "cumprod"),
        )
    _lowerings.scanned(op.ops, name, x, at, is_reversed, out)


def _matmul(op: Kernel, out: Value, a: Value, b: Value) -> None:
    flips = [op.attribute(f"transpose_{x}", False) or op.attribute(f"adj_{y}", False) for x, y in ("ax", "by")]
    rank, batch = len(out.shape), range(len(out.shape) - 2)
    if a.dtype.kind == "c" and any(flips):
        raise CannotLowerError
    if len(b.shape) == 2 and not flips[0]:
        return _lowerings.contracted(op.ops, a, b, out, [[rank - 1], [int(flips[1])]], [[], []])
    a, b = (it.expanded(out.shape[:-2] + it.shape[-2:]) for it in (a, b))
    return _lowerings.contracted(op.ops, a, b, out, [[rank - 1 - flips[0]], [rank - 2 + flips[1]]], [batch, batch])


def _einsum(op: Kernel, out: Value, *inputs: Value) -> None:
    given, _, result = op.attribute("equation").partition("->")

    def spelt(letters: str, rank: int) -> str:
        return letters.replace("...", "9876543210"[10 - (rank - len(letters) + 3) :])

    result = spelt(result, len(out.shape))
    terms = [spelt(letters, len(x.shape)) for letters, x in zip(given.split(","), inputs, strict=True)]
    if any(len(set(letters)) < len(letters) for letters in (result, *terms)):
        raise CannotLowerError
    if len(inputs) == 1:
        order = [terms[0].index(letter) for letter in result + "".join(it for it in terms[0] if it not in result)]
        reduced(op.ops, "sum", inputs[0].transposed(order), range(len(result), len(order)), out)
        return
    sides = []
    for x, own, other in zip(inputs, terms, terms[::-1], strict=True):
        alone = [at for at, letter in enumerate(own) if letter not in other + result]
        x, own = (reduced(op.ops, "sum", x, alone) if alone else x), "".join(it for it in own if it in other + result)
        sides.append(
            (
                x.expanded(
                    [
                        out.shape[result.index(it)] if it in result else size
                        for it, size in zip(own, x.shape, strict=True)
                    ]
                ),
                own,
            )
        )
    (a, left), (b, right) = sides
    summed, batch = ([it for it in left if it in right and (it in result) == is_kept] for is_kept in (False, True))
    letters = batch + [it for it in left if it not in right] + [it for it in right if it not in left]
    axes = [[[side.index(it) for it in group] for side in (left, right)] for group in (summed, batch)]
    _lowerings.contracted(op.ops, a, b, out.transposed([result.index(it) for it in letters]), *axes)


def _select(op: Kernel, out: Value, test: Value, a: Value, b: Value) -> None:
    op.ops.where(test.unsqueezed(tuple(range(len(test.shape), len(a.shape)))), a, b, out=out)


def _unless_zero(compute: str, guard: int) -> Callable[..., None]:
    """The result is 0 wherever the input in that place is."""

    def lower(op: Kernel, out: Value, *inputs: Value) -> None:
        ops, is_zero = op.ops, op.ops.eq(inputs[guard], 0)
        safe = [ops.where(is_zero, ops.constant(number, out), x) for number, x in zip((0, 1), inputs, strict=True)]
        ops.part(compute, *safe, out=out)

    return lower


def _gather(op: Kernel, out: Value, x: Value, index: Value, axis: Value | None = None) -> None:
    at, batch = 0 if axis is None else int(axis.array) % len(x.shape), op.attribute("batch_dims", 0)
    if batch:
        batch %= len(index.shape) + (batch > 0)
        rows, chosen = (it.reshape(-1, *it.shape[batch:]) for it in (places(x.shape), index.array))
        found = np.stack([row.take(own, at - batch) for row, own in zip(rows, chosen, strict=True)])
        moved(op.ops, [x], lambda _: found.reshape(out.shape), out)
        return
    shape = [*x.shape[:at], index.array.size, *x.shape[at + 1 :]]
    op.ops.index_select(x, at, op.ops.reshaped(index, [-1]), out=op.ops.into(out, shape))


def _add_rows(op: Kernel, out: Value, base: Value, index: Value, rows: Value, sign: int = 1) -> None:
    ops, flat = op.ops, op.ops.reshaped(index, [-1])
    rows = ops.reshaped(rows.expanded(index.shape + base.shape[1:]), [flat.shape[0], *base.shape[1:]])
    rows = rows if sign > 0 else ops.neg(rows)
    if (flat.array < 0).any():
        _lowerings.added_at(
            ops,
            base,
            np.where(flat.array.reshape(-1, *[1] * (len(base.shape) - 1)) < 0, -1, places(base.shape)[flat.array]),
            rows,
            out,
        )
    else:
        ops.index_add(base, 0, flat, rows, out=out)


def _at(index: Value) -> tuple[Any, ...]:
    return tuple(np.moveaxis(index.array, -1, 0))


def _put(op: Kernel, out: Value, base: Value, index: Any, updates: Value) -> None:
    def move(old: Any, new: Any) -> Any:
        old[index] = new
        return old

    moved(op.ops, [base, updates], move, out)


def _one_hot(op: Kernel, out: Value, index: Value, depth: Value, on: Value, off: Value) -> None:
    axis = op.attribute("axis", -1) % len(out.shape)
    classes = np.arange(int(depth.array), dtype=index.dtype).reshape(-1, *[1] * (len(out.shape) - axis - 1))
    op.ops.where(op.ops.eq(index.unsqueezed(axis), Value(classes)), on, off, out=out)


def _band(op: Kernel, out: Value, x: Value, below: Value, above: Value) -> None:
    distance = np.subtract(*np.indices(x.shape[-2:]))
    is_kept = ((below.array < 0) | (distance <= below.array)) & ((above.array < 0) | (-distance <= above.array))
    op.ops.where(Value(is_kept), x, op.ops.constant(0, x), out=out)


def _pad(op: Kernel, out: Value, x: Value, widths: Value, value: Value | None = None) -> None:
    padded(op.ops, x, widths.array.tolist(), 0 if value is None else value.array.item(), out)


_LOWERINGS: dict[str, Callable[..., object]] = {
    **{
        name: lambda op, out, *inputs, part=part: op.ops.part(part, *inputs, out=out)
        for name, part in _POINTWISE.items()
    },
    **{name: functools.partial(_reduction, part) for name, part in _REDUCTIONS.items()},
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], _matmul),
    **dict.fromkeys(["Gather", "GatherV2", "ResourceGather"], _gather),
    **_layers.LOWERINGS,
    **_optimizers.LOWERINGS,
    "AddN": _add_all,
    "ArgMax": lambda op, out, x, axis: _lowerings.place_of_extreme(op.ops, "argmax", x, int(axis.array), out),
    "ArgMin": lambda op, out, x, axis: _lowerings.place_of_extreme(op.ops, "argmin", x, int(axis.array), out),
    "Cast": lambda op, out, x: op.ops.cast(x, out.dtype, out=out),
    "CheckNumerics": lambda op, out, x: op.ops.clone(x, out=out),
    "ClipByValue": lambda op, out, x, low, high: op.ops.maximum(op.ops.minimum(x, high), low, out=out),
    "ConcatV2": lambda op, out, *inputs: op.ops.cat(list(inputs[:-1]), int(inputs[-1].array), out=out),
    "Cumprod": functools.partial(_scan, "cumprod"),
    "Cumsum": functools.partial(_scan, "cumsum"),
    "Digamma": lambda op, out, x: _lowerings.digamma(op.ops, x, 0, out),
    "Div": lambda op, out, x, y: _lowerings.quotient(op.ops, x, y, out),
    "DivNoNan": _unless_zero("div", 1),
    "Einsum": _einsum,
    "GatherNd": lambda op, out, x, index: moved(op.ops, [x], lambda found: found[_at(index)], out),
    "IsFinite": lambda op, out, x: op.ops.lt(op.ops.abs(x), math.inf, out=out),
    "IsInf": lambda op, out, x: op.ops.eq(op.ops.abs(x), math.inf, out=out),
    "L2Loss": lambda op, out, x: op.ops.div(reduced(op.ops, "sum", op.ops.pow(x, 2), range(len(x.shape))), 2, out=out),
    "MatrixBandPart": _band,
    "MirrorPad": lambda op, out, x, widths: moved(
        op.ops, [x], lambda found: np.pad(found, widths.array, op.attribute("mode").lower()), out
    ),
    "MulNoNan": _unless_zero("mul", 1),
    "OneHot": _one_hot,
    "Pack": lambda op, out, *inputs: op.ops.stack(list(inputs), op.attribute("axis", 0), out=out),
    "Pad": _pad,
    "PadV2": _pad,
    "ResourceScatterAdd": _add_rows,
    "ResourceScatterSub": functools.partial(_add_rows, sign=-1),
    "ResourceScatterUpdate": lambda op, out, x, index, rows: _put(op, out, x, index.array, rows),
    "ReverseV2": lambda op, out, x, axes: op.ops.flip(x, numbers(axes), out=out),
    "ScatterNd": lambda op, out, index, updates, _: _lowerings.added_at(
        op.ops, _lowerings.zeros_like(out), places(out.shape)[_at(index)], updates, out
    ),
    "Select": _select,
    "Sign": lambda op, out, x: _lowerings.sign(op.ops, x, out),
    "Square": lambda op, out, x: op.ops.pow(x, 2, out=out),
    "SquaredDifference": lambda op, out, x, y: op.ops.pow(op.ops.sub(x, y), 2, out=out),
    "StridedSlice": lambda op, out, x, *rest: moved(op.ops, [x], lambda found: found[_slices(op, *rest)], out),
    "StridedSliceGrad": lambda op, out, _, *rest: _lowerings.added_at(
        op.ops, _lowerings.zeros_like(out), places(out.shape)[_slices(op, *rest[:3])], rest[3], out
    ),
    "TensorScatterAdd": lambda op, out, x, index, updates: _lowerings.added_at(
        op.ops, x, places(x.shape)[_at(index)], updates, out
    ),
    "TensorScatterUpdate": lambda op, out, x, index, updates: _put(op, out, x, _at(index), updates),
    "Tile": lambda op, out, x, counts: moved(op.ops, [x], lambda found: np.tile(found, numbers(counts)), out),
    "UnsortedSegmentSum": lambda op, out, rows, index, _: _add_rows(op, out, _lowerings.zeros_like(out), index, rows),
    "Xdivy": _unless_zero("div", 0),
    "Xlogy": _unless_zero("xlogy", 0),
}


def lowering(name: str, op: Kernel, inputs: list[Value]) -> Lowering | None:
    lower = _LOWERINGS.get(name)
    return None if lower is None else lambda outputs: lower(op, *outputs, *inputs)
