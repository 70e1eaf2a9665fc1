"""Lowerings that both frameworks need. Each takes `out`, which is the framework's own result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradtape._arrays._memory import is_finite, is_float
from gradtape._arrays._ops import CannotLowerError, Ops
from gradtape._arrays._value import Value

Padding = Sequence[tuple[int, int]]


def places(shape: Sequence[int], first: int = 0) -> Any:
    return np.arange(first, first + math.prod(shape), dtype=np.int32).reshape(shape)


def _indices(array: Any) -> Value:
    return Value(np.asarray(array, np.int64))


def as_dtype(ops: Ops, value: Value, dtype: Any) -> Value:
    return value if value.dtype == dtype else ops.cast(value, dtype)


def moved(ops: Ops, sources: Sequence[Value], move: Callable[..., Any], out: Value | None = None) -> Value:
    """Any op that only moves elements. `move` does the same to their places, which tells where each comes from."""
    starts = np.cumsum([0, *(source.array.size for source in sources)])
    index = move(*(places(source.shape, start) for source, start in zip(sources, starts, strict=False)))
    whole = sources[0] if len(sources) == 1 else ops.cat([ops.reshaped(source, [-1]) for source in sources], 0)
    return ops.take(whole, _indices(index), out=out)


def added_at(ops: Ops, base: Value, index: Any, updates: Value, out: Value | None = None) -> Value:
    """`index` has a place of `base` for each update, or -1 for one that is dropped."""
    if (index < 0).any():
        updates = ops.where(Value(index >= 0), updates, ops.constant(0, updates))
    return ops.put(base, _indices(np.maximum(index, 0)), updates, True, out=out)


def zeros_like(out: Value) -> Value:
    return Value(np.zeros((), out.dtype)).expanded(out.shape)


def reduced(ops: Ops, name: str, x: Value, axes: Sequence[int], out: Value | None = None, keep: bool = False) -> Value:
    axes = sorted(axis % len(x.shape) for axis in axes)
    if not axes:
        return ops.clone(x, out=out)
    # Some kernels pass over a NaN, and give their starting value where there is nothing else.
    if name in ("amax", "amin") and out is not None and np.isnan(x.array).any() and not np.isnan(out.array).any():
        x = ops.nan_to_num(x, float(out.array.min() if name == "amax" else out.array.max()), math.inf, -math.inf)
    if name != "prod":
        return ops.part(name, x, axes, keep, *[x.dtype] * (name == "sum"), out=out)
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept = [x.shape[axis] for axis in rest]
    rows = ops.reshaped(x.transposed(rest + axes), [*kept, math.prod(x.shape[axis] for axis in axes)])
    return ops.prod(rows, -1, False, x.dtype, out=out and ops.reshaped(out, kept))


def quotient(ops: Ops, x: Value, y: Value, out: Value) -> None:
    ops.div(x, y, out=out) if is_float(out.dtype) else ops.trunc_div(x, y, "trunc", out=out)


def sign(ops: Ops, x: Value, out: Value) -> None:
    """The engine's is 0 for a NaN."""
    ops.sign(x, out=out) if is_finite(x.array) else ops.where(ops.ne(x, x), x, ops.sign(x), out=out)


def digamma(ops: Ops, x: Value, for_zero: int, out: Value) -> None:
    """At a zero of either sign the framework gives what the engine does for this number."""
    ops.digamma(x if x.array.all() else ops.where(ops.eq(x, 0), ops.constant(for_zero, x), x), out=out)


def place_of_extreme(ops: Ops, name: str, x: Value, axis: int, out: Value) -> None:
    ops.part(name, x, axis, out=out) if out.dtype == np.int64 else ops.cast(ops.part(name, x, axis), out.dtype, out=out)


def scanned(ops: Ops, name: str, x: Value, axis: int, is_reversed: bool, out: Value) -> None:
    if is_reversed:
        ops.flip(ops.part(name, ops.flip(x, [axis]), axis, x.dtype), [axis], out=out)
    else:
        ops.part(name, x, axis, x.dtype, out=out)


def contracted(
    ops: Ops, a: Value, b: Value, out: Value, summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> None:
    """`out` has the batch's axes, then the other free ones of `a`, then those of `b`."""

    def as_matrices(x: Value, side: int) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *batch[side])]
        groups = [batch[side], summed[side], free] if side else [batch[side], free, summed[side]]
        x = as_dtype(ops, x, out.dtype).transposed([axis for group in groups for axis in group])
        sizes = iter(x.shape)
        return ops.reshaped(x, [math.prod(next(sizes) for _ in group) for group in groups])

    left, right = as_matrices(a, 0), as_matrices(b, 1)
    shape = (*left.shape[:2], right.shape[2])
    if not np.may_share_memory(flat := out.array.reshape(shape), out.array):
        ops.clone(ops.reshaped(ops.bmm(left, right), out.shape), out=out)
    elif batch[0]:
        ops.bmm(left, right, out=out.viewed(flat))
    else:
        ops.mm(left[0], right[0], out=out.viewed(flat)[0])


def padded(ops: Ops, x: Value, padding: Padding, value: float = 0, out: Value | None = None) -> Value:
    """`padding` is for the last axes, and may be negative."""
    if out is None and not any(map(any, padding)):
        return x
    return ops.pad(x, [int(width) for pair in padding[::-1] for width in pair], value, out=out)


def dilated(ops: Ops, x: Value, factors: Sequence[int]) -> Value:
    """With zeros between the elements of its last axes."""
    for axis, factor in enumerate(factors, len(x.shape) - len(factors)):
        if factor > 1:
            after = [(0, 0)] * (len(x.shape) - axis - 1)
            spread = padded(ops, x.unsqueezed(axis + 1), [(0, factor - 1), *after])
            shape = (*x.shape[:axis], x.shape[axis] * factor, *x.shape[axis + 1 :])
            x = ops.reshaped(spread, shape).along(axis, slice(shape[axis] - factor + 1))
    return x


def convolved(
    ops: Ops,
    x: Value,
    kernel: Value,
    out: Value,
    strides: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    groups: int,
) -> None:
    """All three have their axes in PyTorch's order."""
    none = [0] * len(strides)
    if not 1 <= len(strides) <= 3:
        raise CannotLowerError
    x, kernel = as_dtype(ops, x, out.dtype), as_dtype(ops, kernel, out.dtype)
    is_even = all(0 <= low == high for low, high in padding)
    x, own = (x, [low for low, _ in padding]) if is_even else (padded(ops, x, padding), none)
    ops.convolution(x, kernel, None, list(strides), own, list(dilation), False, none, groups, out=out)


def batch_as_groups(ops: Ops, x: Value, groups: int) -> Value:
    """Each group of the batch becomes a group of the channels."""
    batch, channels, *rest = x.shape
    split = ops.reshaped(x, [groups, batch // groups, channels, *rest]).moved_axis(0, 1)
    return ops.reshaped(split, [batch // groups, groups * channels, *rest])


class Windows:
    """Those of a pooling, with a size, a stride and a padding for every axis."""

    def __init__(
        self, sizes: Sequence[int], strides: Sequence[int], padding: Padding, dilation: Sequence[int] = ()
    ) -> None:
        self._dilation = dilation or [1] * len(sizes)
        self._reach = [(size - 1) * step + 1 for size, step in zip(sizes, self._dilation, strict=True)]
        self._strides, self._padding = strides, padding

    def _of(self, array: Any) -> Any:
        windows = sliding_window_view(array, self._reach)[
            tuple(slice(None, None, it) for it in (*self._strides, *self._dilation))
        ]
        return windows.squeeze(tuple(at for at, reach in enumerate(self._reach, array.ndim) if reach == 1))

    def reduced(self, ops: Ops, name: str, x: Value, out: Value | None = None) -> Value:
        # Padding is no infinity, which would have to be accounted for.
        edge = {"sum": 0, "amax": x.array.min(initial=0), "amin": x.array.max(initial=0)}[name]
        whole = ops.in_trace(
            padded(ops, x, self._padding, float(edge) if np.isfinite(edge) else {"amax": -math.inf}.get(name, math.inf))
        )
        windows = whole.viewed(self._of(whole.array))
        return reduced(ops, name, windows, range(len(x.shape), len(windows.shape)), out)

    def places(self, shape: Sequence[int]) -> Any:
        """For each result those of its window, along a last axis. Padding is -1."""
        windows = self._of(np.pad(places(shape), self._padding, constant_values=-1))
        return windows.reshape(*windows.shape[: len(shape)], -1)

    def places_of_largest(self, x: Any) -> Any:
        """Where a comparison meets a NaN, XLA takes the later element, even padding."""
        index = np.moveaxis(self.places(x.shape), -1, 0)
        values = np.where(index < 0, -np.inf, x.astype(np.float64).ravel()[index])
        held, largest = index[0], values[0]
        for place, value in zip(index[1:], values[1:], strict=True):
            gives_way = ~(largest >= value)
            held, largest = np.where(gives_way, place, held), np.where(gives_way, value, largest)
        return held
