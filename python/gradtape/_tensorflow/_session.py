"""The recording of a TensorFlow program."""

import contextlib
import math
import re

import tensorflow as tf
from tensorflow.python.eager import context

from gradtape._arrays import _session
from gradtape._arrays._recorder import Open
from gradtape._endings import Frames
from gradtape._native import RecordedOp
from gradtape._options import Options
from gradtape._tensorflow import _memory, _tracing
from gradtape._tensorflow._calls import Calls
from gradtape._tensorflow._eager import Eager
from gradtape._tensorflow._variables import Variables

_SHAPE = re.compile(r"shape ?\[([\d,]*)\] and type (\w+)")


def _devices() -> list[str]:
    """Asking sooner would start TensorFlow, which the program may yet want to configure."""
    names = (
        (_memory.device_name(it.name) for it in tf.config.list_logical_devices())
        if context.context()._initialized
        else ()
    )
    return [name for name in names if name is not None]


class Session(_session.Session):
    framework, assignment = "tensorflow", "tf.AssignVariableOp"

    def __init__(self, options: Options, *, dormant: bool = False, job: str | None = None) -> None:
        super().__init__(options, dormant=dormant, job=job)
        self.variables, self.calls, self.eager = Variables(), Calls(self), Eager(self)

    def _install(self, undo: contextlib.ExitStack) -> None:
        _tracing.install(undo, self.eager.find_forward)
        self.calls.install(undo)
        self.eager.install(undo)
        if self.options.eager:
            undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)

    def _environment(self) -> dict[str, str]:
        capacities = {f"memory.{device}": str(_memory.capacity_of(device)) for device in _devices()}
        return super()._environment() | {"tensorflow": tf.__version__} | capacities

    def requested_bytes(self, message: str) -> int:
        if (said := _SHAPE.search(message)) is None:
            return super().requested_bytes(message)
        return int(math.prod(int(size) for size in said[1].split(",") if size) * tf.as_dtype(said[2]).size)

    def record_refused_op(self, opened: Open, message: str, frames: Frames) -> RecordedOp | None:
        return self.eager.record_refused_op(opened, message, frames)

    def fullest_device(self) -> tuple[str | None, int | None]:
        device = max(_devices(), key=_memory.peak_bytes, default=None)
        return device, (device and _memory.capacity_of(device)) or None
