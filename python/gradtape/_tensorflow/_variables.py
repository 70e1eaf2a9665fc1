"""The program's tensors and variables as arrays. A variable goes by its handle, and stands for its latest values."""

import weakref
from collections.abc import Sequence
from typing import Any

from gradtape import _keras
from gradtape._arrays._array import Array
from gradtape._arrays._memory import Memory
from gradtape._arrays._recorder import Open
from gradtape._tensorflow import _memory


def make_room(memories: Sequence[Memory]) -> None:
    """Variables that are about to be written would copy themselves, since their values are held."""
    on_device = [memory for memory in memories if isinstance(memory, _memory.DeviceMemory)]
    if on_device and not _memory.has_room_for(on_device, on_device[0].device or ""):
        for memory in on_device:
            memory.move_to_host()


class Variables:
    def __init__(self) -> None:
        self._names: dict[int, tuple[weakref.ref[Any], _keras.Variable]] = {}

    def name(self, variable: Any) -> None:
        handle, own = variable.handle, _keras.Variable(variable.name.removesuffix(":0"), variable.trainable)
        key = id(handle)
        self._names[key] = (
            weakref.ref(handle, lambda _: self._names.pop(key, None)),
            _keras.variable_of(variable) or own,
        )

    def is_named(self, handle: Any) -> bool:
        return id(handle) in self._names

    def _new(self, opened: Open, handle: Any, memory: Memory) -> Array:
        array = opened.arrays.add(handle, Array(opened.native, memory))
        array.variable = self._names.get(id(handle), (None, None))[1]
        return array

    def have_changed(self, opened: Open, handles: Sequence[Any]) -> list[Array]:
        return [
            self._new(opened, handle, memory) for handle, memory in zip(handles, _memory.read(handles), strict=True)
        ]

    def arrays_of(self, opened: Open, tensors: Sequence[Any]) -> list[Array]:
        handles = [tensor for tensor in tensors if _memory.dtype_of_variable(tensor) is not None]
        for handle, memory in zip(handles, _memory.read(handles), strict=True):
            if (known := opened.arrays.get(handle)) is None or not _memory.is_same(known.memory, memory):
                self._new(opened, handle, memory)
            elif known.variable is None:
                known.variable = self._names.get(id(handle), (None, None))[1]
        return [opened.arrays.get(tensor) or self._plain(opened, tensor) for tensor in tensors]

    @staticmethod
    def _plain(opened: Open, tensor: Any) -> Array:
        array = Array(opened.native, _memory.memory_of(tensor))
        return opened.arrays.add(tensor, array) if _memory.is_plain(tensor) else array
