"""One op of TensorFlow's, as a lowering sees it."""

from typing import Any, NamedTuple

import tensorflow as tf

from gradtape._arrays._ops import Ops
from gradtape._arrays._value import Value


def numbers(value: Value) -> list[int]:
    return [int(number) for number in value.array.ravel()]


class Kernel(NamedTuple):
    ops: Ops
    attributes: dict[str, Any]

    def attribute(self, name: str, default: Any = None) -> Any:
        """An eager op has only those that it was given."""
        value = self.attributes.get(name)
        return default if value is None else value.decode() if isinstance(value, bytes) else value

    def dtype(self, name: str, default: Any) -> Any:
        return tf.as_dtype(self.attribute(name, default)).as_numpy_dtype
