"""The values of a tensor, and of a variable."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from gradtape import _statistics
from gradtape._arrays._memory import SPARE_SHARE, Memory, can_measure, dtype_name

_OPS = _statistics.Namespace(
    lambda mask: tf.reduce_sum(tf.cast(mask, tf.int64)),
    lambda like: tf.range(tf.size(like, tf.int64)),
    tf.where,
    tf.stack,
    lambda words, bits: tf.bitwise.right_shift(words, tf.constant(bits, tf.int64)),
    tf.reduce_sum,
    tf.reduce_min,
    tf.reduce_max,
)


@functools.cache
def device_name(device: str) -> str | None:
    spec = tf.DeviceSpec.from_string(device)
    return (
        None if spec.device_type == "CPU" else f"{spec.device_type.lower().replace('gpu', 'cuda')}:{spec.device_index}"
    )


@functools.cache
def capacity_of(device: str) -> int | None:
    from tensorflow.python.client import device_lib

    limits = (it.memory_limit for it in device_lib.list_local_devices() if device_name(it.name) == device)
    return next(limits, None)


def peak_bytes(device: str) -> int:
    return int(tf.config.experimental.get_memory_info(device.replace("cuda", "GPU").upper())["peak"])


def has_room_for(memories: Sequence[Memory], device: str) -> bool:
    return sum(memory.bytes for memory in memories) <= ((capacity_of(device) or 0) - peak_bytes(device)) * SPARE_SHARE


@functools.cache
def _sums(dtype: Any) -> Any:
    def sums(flat: Any) -> Any:
        bits = flat if dtype.is_bool else tf.bitcast(flat, tf.as_dtype(f"int{8 * dtype.size}"))
        name = dtype_name(np.dtype(dtype.as_numpy_dtype)) or ""
        return _statistics.sums(_OPS, tf.cast(flat, tf.float64), tf.cast(bits, tf.int64), name, dtype.size)

    return tf.function(sums, input_signature=[tf.TensorSpec([None], dtype)], autograph=False)


@functools.cache
def _is_plain(dtype: Any) -> bool:
    return dtype not in (tf.resource, tf.variant, tf.string) and not dtype.is_quantized


def is_plain(tensor: Any) -> bool:
    return _is_plain(tensor.dtype)


def on_host(tensor: Any) -> Any:
    """It shares the tensor's memory where it can. A handle or a variant stays the tensor that it is."""
    return tensor if tensor.dtype in (tf.resource, tf.variant) else np.asarray(tensor._numpy())


class DeviceMemory(Memory):
    def __init__(self, tensor: Any, *, holds: bool) -> None:
        super().__init__(np.dtype(tensor.dtype.as_numpy_dtype), tuple(tensor.shape))
        self.device = device_name(tensor.device)
        self._tensor: Any = (lambda: tensor) if holds else weakref.ref(tensor)
        self._stats: _statistics.Stats | None = None

    def pin(self) -> Any:
        return self._tensor()

    def statistics(self) -> _statistics.Stats | None:
        is_fit = can_measure(self.dtype)
        if self._stats is None and self.bytes and is_fit and (tensor := self.pin()) is not None:
            whole, figures = _sums(tensor.dtype)(tf.reshape(tensor, [-1]))
            self._stats = _statistics.finish(
                [whole.numpy().tolist()], [figures.numpy().tolist()], math.prod(self.shape)
            )
        return self._stats

    def on_host(self) -> Any:
        return self._values if (tensor := self.pin()) is None else on_host(tensor)

    def move_to_host(self) -> None:
        self.statistics()
        self._values, self._tensor = self.on_host(), lambda: None


def memory_of(tensor: Any, *, holds: bool = False) -> Memory:
    if not is_plain(tensor):
        return Memory(np.dtype(object), (), tensor if tensor.dtype == tf.resource else on_host(tensor))
    return (
        Memory.of(on_host(tensor)) if device_name(tensor.backing_device) is None else DeviceMemory(tensor, holds=holds)
    )


def is_same(old: Memory, new: Memory) -> bool:
    """While its last values are held, a variable copies itself before any write. A sparse one does so at each read."""
    if old.device is not None or new.device is not None:
        return old.shape == new.shape and old.statistics() == new.statistics()
    return old.shape == new.shape and (old.address() == new.address() or old.fetch() == new.fetch())


@functools.cache
def _numeric(number: int) -> Any:
    dtype = tf.as_dtype(number)
    return dtype if dtype.is_numeric or dtype.is_bool else None


def dtype_of_variable(handle: Any) -> Any:
    """`None` for any other tensor."""
    facts = getattr(handle, "_handle_data", None)
    return (
        _numeric(facts.shape_and_type[0].dtype)
        if facts and facts.shape_and_type and handle.dtype is tf.resource
        else None
    )


def read(handles: Sequence[Any]) -> list[Memory]:
    """It copies nothing."""
    attributes = "N", len(handles), "dtypes", [dtype_of_variable(handle) for handle in handles]
    values = (
        execute.quick_execute(b"_ReadVariablesOp", len(handles), handles, attributes, context.context())
        if handles
        else []
    )
    return [memory_of(value, holds=True) for value in values]
