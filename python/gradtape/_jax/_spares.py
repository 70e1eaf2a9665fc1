"""Main memory for the copies of donated arrays."""

import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

_ALIGNMENT = 64
"""XLA reads such memory where it lies, and copies any other."""


def _aligned(size: int) -> Any:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]


class Spares:
    """That of copies which are gone. To get fresh memory from the system takes longer than to fill it."""

    def __init__(self) -> None:
        self._by_size = defaultdict[int, list[Any]](list)

    def copy_of(self, array: Any) -> Any:
        size = math.prod(array.shape) * array.dtype.itemsize
        spares = self._by_size[size]
        block = spares.pop() if spares else _aligned(size)
        # Through a memoryview, so that every view of the copy holds `whole`, and not just the block.
        whole = np.frombuffer(block.data, np.uint8)
        weakref.finalize(whole, spares.append, block)
        np.copyto(copy := whole.view(array.dtype).reshape(array.shape), array)
        return copy

    def free(self) -> None:
        for spares in self._by_size.values():
            spares.clear()

    def close(self) -> None:
        """Copies that go later leave no spare."""
        self._by_size.clear()
