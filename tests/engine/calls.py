"""A call of an ATen overload, and what PyTorch gives for it."""

import dataclasses
import functools

import torch
from torch.utils._pytree import tree_leaves

from engine.driver import storage_of
from gradtape._torch._schema import describe

PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
# These hold positions, flags or counts, whatever the dtype of the data.
NO_DATA = {"index", "indices", "mask", "condition", "state_steps", "growth_tracker", "found_inf", "inv_scale"}


@functools.cache
def overload(name):
    """None if ATen has no op of that name."""
    _, packet, which = name.split(".")
    return getattr(getattr(torch.ops.aten, packet, None), which, None)


@functools.cache
def parameters(name):
    return {parameter.name: parameter for parameter in overload(name)._schema.arguments}


def over(storage, tensor):
    """The same view of another storage."""
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def restored(tensor, change=torch.clone):
    return over(change(storage_of(tensor)), tensor)


def tensors(value):
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(item)]


def differentiable(values):
    """The tensors that require a gradient, at any depth."""
    return [tensor for tensor in tensors(tree_leaves(values)) if tensor.requires_grad]


def each_tensor(value, change):
    if isinstance(value, list | tuple):
        return [each_tensor(item, change) for item in value]
    return change(value) if torch.is_tensor(value) else value


@dataclasses.dataclass
class Call:
    name: str
    arguments: dict
    # That of the data.
    dtype: torch.dtype

    def __str__(self):
        def shown(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}/{list(tensor.stride())}".removeprefix("torch.")

        return (
            f"{self.name}({', '.join(f'{key}={each_tensor(value, shown)}' for key, value in self.arguments.items())})"
        )

    @property
    def written(self):
        def is_written(key):
            alias = parameters(self.name)[key].alias_info
            # Batch norm's schema does not admit that it updates its statistics.
            return (alias and alias.is_write) or (key.startswith("running_") and self.arguments.get("training"))

        return [key for key in self.arguments if is_written(key)]

    def data(self):
        named = self.arguments.items()
        return [
            key for key, value in named if key not in NO_DATA and any(t.dtype == self.dtype for t in tensors(value))
        ]

    def changed(self, change, keys):
        return self.having(**{key: each_tensor(self.arguments[key], change) for key in keys})

    def having(self, /, **arguments):
        return dataclasses.replace(self, arguments=self.arguments | arguments)

    def cast(self, dtype):
        def convert(storage):
            if dtype == torch.bool:
                return storage > 0
            return (storage.abs() if dtype == torch.uint8 and storage.dtype != torch.bool else storage).to(dtype)

        call = self.changed(lambda tensor: restored(tensor, convert), self.data())
        typed = {key: dtype for key, value in self.arguments.items() if value is self.dtype}
        return dataclasses.replace(call.having(**typed), dtype=dtype)

    def widened(self):
        """With the same values, and f64 for every float dtype."""

        def widen(tensor):
            is_float = tensor.is_floating_point()
            return restored(tensor, torch.Tensor.double).requires_grad_(tensor.requires_grad) if is_float else tensor

        return self.changed(widen, self.arguments).having(
            **{key: torch.float64 for key, value in self.arguments.items() if value is self.dtype}
        )

    def leaves(self):
        return [tensor for value in self.arguments.values() for tensor in tensors(value) if tensor.requires_grad]

    def without_scratch(self, results):
        """Workspaces come last, and each library has its own."""
        kinds = describe(overload(self.name)).produces
        return results[: kinds.index("scratch")] if "scratch" in kinds else results

    def run(self):
        """The results, and the written arguments. The call's own tensors stay as they are."""

        def copy(tensor):
            return restored(tensor).copy_(tensor) if tensor.requires_grad else restored(tensor)

        written = self.written
        arguments = self.changed(copy, written).arguments
        results = overload(self.name)(**arguments)
        results = list(results) if isinstance(results, list | tuple) else [results]
        return self.without_scratch(results), tensors(tree_leaves([arguments[key] for key in written]))
