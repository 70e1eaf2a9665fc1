"""Where an array's values are. The native recorder reads them through these."""

import math
import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtape._statistics import Stats

_PREFIXES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}
_FOLLOWED = {"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "c64", "c128", "f8e4m3fn", "f8e5m2"}

SPARE_SHARE = 0.5
"""A copy stays on its device only if it takes at most this part of what is free there at the program's peak."""


@cache
def dtype_name(dtype: Any) -> str | None:
    """As a trace has it. `None` for what the engine does not compute with, such as text and random bits."""
    name = re.sub(r"^[a-z]+(?=\d)", lambda kind: _PREFIXES.get(kind[0], ""), str(dtype)).replace("_", "")
    return name if name in _FOLLOWED else None


def from_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Both frameworks bring `ml_dtypes`, which has the floats that NumPy lacks."""
    import ml_dtypes

    kinds = [*np.sctypeDict.values(), ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    return np.frombuffer(data, next(it for it in kinds if dtype_name(np.dtype(it)) == dtype)).reshape(shape)


def can_measure(dtype: Any) -> bool:
    return not (dtype_name(dtype) or "c").startswith(("c", "f8"))


def is_float(dtype: Any) -> bool:
    return "f" in (dtype_name(dtype) or "")


def is_finite(array: Any) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


class Memory:
    """Contiguous values. This one has them in NumPy, and a front end's own kind leaves them where they are."""

    device: str | None = None

    def __init__(self, dtype: Any, shape: tuple[int, ...], values: NDArray[Any] | None = None) -> None:
        self.dtype, self.shape, self.bytes = dtype, shape, math.prod(shape) * dtype.itemsize
        self._values = values
        self._address: int | None = None

    @staticmethod
    def of(values: NDArray[Any]) -> "Memory":
        return Memory(values.dtype, values.shape, np.asarray(values, order="C"))

    def address(self) -> int | None:
        """`None` unless all of it lies in main memory."""
        if self._address is None and self._values is not None:
            self._address = self._values.__array_interface__["data"][0]
        return self._address

    def statistics(self) -> Stats | None:
        """By its own device."""
        return None

    def on_host(self) -> Any:
        """`None` if the program has let go of it."""
        return self._values

    def where_it_lies(self) -> Any:
        """The framework's own array, or else NumPy's."""
        return self.on_host() if (own := self.pin()) is None else own

    def fetch(self) -> bytes | None:
        values = self.on_host()
        return None if values is None else bytes(values.tobytes())

    def pin(self) -> object:
        """The values last for as long as the result does."""
        return self._values
