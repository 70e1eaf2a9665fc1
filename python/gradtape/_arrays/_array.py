"""An array that the program has, as the recording knows it."""

import weakref
from typing import Any

from gradtape import _keras
from gradtape._arrays._memory import Memory, dtype_name
from gradtape._arrays._value import Value
from gradtape._native import ArrayRecorder, ArrayStorage, ArrayView

PARAMETER, BUFFER, OPTIMIZER_STATE = "parameter", "buffer", "optimizer_state"


class Array:
    """A weight's successive arrays share one storage, so that the trace has it updated in place."""

    def __init__(self, recorder: ArrayRecorder, memory: Memory, storage: ArrayStorage | None = None) -> None:
        self.memory = memory
        self.storage: ArrayStorage | None = None
        self.view: ArrayView | None = None
        if dtype := dtype_name(memory.dtype):
            self.storage = storage or recorder.storage(memory, memory.bytes, memory.device)
            self.view = ArrayView(self.storage, dtype, memory.shape)
        self.role: str | None = None
        self.variable: _keras.Variable | None = None
        self.is_of_gradients = self.is_differentiated = self.is_forgotten = False

    def value(self) -> Value:
        return Value(self.memory.on_host(), self.storage)

    def number(self) -> float:
        return float(self.memory.on_host())

    def take_place_of(self, old: "Array") -> None:
        self.storage, self.view, self.role, self.is_of_gradients = old.storage, old.view, old.role, False
        old.forget()

    def forget(self) -> None:
        """If the program uses it again, it arrives anew."""
        self.storage, self.view, self.is_forgotten = None, None, True


class Arrays:
    """By the program's own objects, which it does not keep alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Array]] = {}

    def get(self, own: Any) -> Array | None:
        reference, array = self._known.get(id(own), (None, None))
        return array if reference and array and reference() is own and not array.is_forgotten else None

    def add(self, own: Any, array: Array) -> Array:
        key, known = id(own), self._known
        known[key] = weakref.ref(own, lambda _: known.pop(key, None)), array
        return array

    def clear(self) -> None:
        self._known.clear()
