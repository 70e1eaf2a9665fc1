"""A value while ops run one by one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape._arrays._memory import dtype_name
from gradtape._native import ArrayStorage, ArrayView


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class Value:
    """NumPy has its elements, so that its views cost nothing and are the trace's.

    One with no storage is a constant, a shape or a random draw. No op computes it in the trace, which takes its values
    when an op first reads them.
    """

    __slots__ = ("_start", "array", "stand_in", "storage")

    def __init__(self, array: Any, storage: ArrayStorage | None = None, start: int | None = None) -> None:
        self.array, self.storage = array, storage
        self._start = _address(array) if start is None and storage is not None else start or 0
        self.stand_in: Value | None = None
        """For one with no storage, the same with one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def viewed(self, array: Any) -> "Value":
        """`array` is a view of its own."""
        return Value(array, self.storage, self._start)

    def __getitem__(self, index: Any) -> "Value":
        # With no ellipsis NumPy would copy a lone element.
        return self.viewed(self.array[(*index, ...) if isinstance(index, tuple) else (index, ...)])

    def along(self, axis: int, index: slice | int) -> "Value":
        return self[(slice(None),) * (axis % len(self.shape)) + (index,)]

    def transposed(self, axes: Sequence[int]) -> "Value":
        return self.viewed(self.array.transpose(axes))

    def moved_axis(self, source: int, target: int) -> "Value":
        return self.viewed(np.moveaxis(self.array, source, target))

    def unsqueezed(self, axes: int | Sequence[int]) -> "Value":
        return self.viewed(np.expand_dims(self.array, axes))

    def expanded(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else self.viewed(np.broadcast_to(self.array, shape))

    def is_uniform(self) -> bool:
        """Whether it is one number, by its layout alone."""
        array = self.array
        return bool(array.size) and all(
            size == 1 or not step for size, step in zip(array.shape, array.strides, strict=True)
        )

    def view(self) -> ArrayView:
        array, size, dtype = self.array, self.array.itemsize, dtype_name(self.dtype)
        assert self.storage is not None and dtype is not None
        offset = (_address(array) - self._start) // size if array.size else 0
        return ArrayView(self.storage, dtype, array.shape, [abs(step) // size for step in array.strides], offset)
