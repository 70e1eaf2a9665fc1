"""The values of a JAX array."""

import functools
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtape import _statistics
from gradtape._arrays._memory import SPARE_SHARE, Memory, can_measure, dtype_name
from gradtape._jax._spares import Spares

_OPS = _statistics.Namespace(
    lambda mask: jnp.sum(mask, dtype=jnp.int64),
    lambda like: jnp.arange(like.size, dtype=jnp.int64),
    jnp.where,
    jnp.stack,
    jnp.right_shift,
    jnp.sum,
    jnp.min,
    jnp.max,
)


@jax.jit  # type: ignore[untyped-decorator]
def _sums(array: Any) -> Any:
    flat, size = array.ravel(), array.dtype.itemsize
    bits = flat if array.dtype == bool else jax.lax.bitcast_convert_type(flat, jnp.dtype(f"int{8 * size}"))
    return _statistics.sums(_OPS, flat.astype(jnp.float64), bits.astype(jnp.int64), dtype_name(array.dtype) or "", size)


@jax.jit  # type: ignore[untyped-decorator]
def squares(arrays: list[Any], factors: Any) -> Any:
    """Of a sum of the arrays and 1, each by its factor, and of the first array."""
    wide = [array.astype(factors.dtype) for array in arrays]
    total = sum((factors[at] * array for at, array in enumerate(wide)), factors[-1])
    return jnp.stack([jnp.sum(total * total), jnp.sum(wide[0] * wide[0])])


_copied = jax.jit(jnp.copy)


@functools.cache
def device_name(device: Any) -> str | None:
    return (
        None
        if device.platform == "cpu"
        else f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.local_hardware_id}"
    )


def has_room_for(memories: list["JaxMemory"], array: Any) -> bool:
    """Whether the device of `array` can spare a copy of these."""
    figures = min(array.sharding.addressable_devices, key=lambda device: device.id).memory_stats() or {}
    spare = figures.get("bytes_limit", 0) - figures.get("peak_bytes_in_use", 0)
    return bool(sum(memory.bytes for memory in memories) <= spare * SPARE_SHARE)


class JaxMemory(Memory):
    """NumPy never shares it, since JAX cannot donate an array that is shared."""

    def __init__(self, array: Any) -> None:
        super().__init__(array.dtype, array.shape)
        self.sharding = array.sharding
        devices = self.sharding.device_set
        self.device = device_name(min(devices, key=lambda device: device.id))
        self._is_plain = len(devices) == 1 and self.device is None and dtype_name(self.dtype) is not None
        self._array: Any = weakref.ref(array)
        self._sums: Any = None

    def pin(self) -> Any:
        array = self._array()
        return None if array is None or array.is_deleted() else array

    def address(self) -> int | None:
        if self._values is None and self._is_plain and (array := self.pin()) is not None:
            return int(array.unsafe_buffer_pointer())
        return super().address()

    def will_be_measured(self) -> None:
        """Asks its device at once, so that all of a call's outputs take one wait."""
        is_fit = can_measure(self.dtype)
        if self._sums is None and not self._is_plain and self.bytes and is_fit and (array := self.pin()) is not None:
            with jax.enable_x64(True):
                self._sums = _sums(array)

    def statistics(self) -> _statistics.Stats | None:
        self.will_be_measured()
        return self._sums and _statistics.finish(
            [self._sums[0].tolist()], [self._sums[1].tolist()], math.prod(self.shape)
        )

    def on_host(self) -> Any:
        if self._values is not None or (array := self.pin()) is None:
            return self._values
        if jax.dtypes.issubdtype(self.dtype, jax.dtypes.extended):
            return array
        return np.array(array, order="C") if array.is_fully_addressable else None

    def preserve(self, spares: Spares, *, on_device: bool) -> None:
        """The program is about to donate the array."""
        if (array := self.pin()) is None or self._values is not None:
            return
        if on_device or jax.dtypes.issubdtype(self.dtype, jax.dtypes.extended):
            copy = _copied(array)
            self._array = lambda: copy
        elif array.is_fully_addressable:
            self._values = spares.copy_of(array)
