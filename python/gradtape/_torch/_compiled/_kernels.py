"""Finding which of Inductor's kernels is the first to give a NaN or an Inf."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch


def holds_garbage(value: Any) -> bool:
    """-Inf is how a mask is written."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.is_meta:
        return False
    return not bool((value.to(torch.promote_types(value.dtype, torch.half)) < torch.inf).all())


class _Watched:
    """A C++ kernel is called, and a Triton kernel is run."""

    def __init__(self, name: str, kernel: Any, found: list[str | None]) -> None:
        self._name, self._kernel, self._found = name, kernel, found

    def _watch(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._found and any(map(holds_garbage, args)):
            self._found.append(None)
        result = launch(*args, **kwargs)
        if not self._found and any(map(holds_garbage, args)):
            self._found.append(self._name)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._kernel, args, kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._kernel.run, args, kwargs)


def _zeroed(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Fresh memory may hold the very NaN that is looked for."""
    return lambda *args, **kwargs: allocate(*args, **kwargs).zero_()


@contextlib.contextmanager
def watched(compiled: Any, found: list[str | None]) -> Iterator[None]:
    """`found` gets the kernel's name, or `None` if the value came from a library's call or from an input."""
    module = sys.modules.get(f"torch._inductor.runtime.compile_tasks.{getattr(compiled, 'cache_key', '')}")
    names = vars(module) if module else {}
    changes: dict[str, Any] = {name: _zeroed(it) for name, it in names.items() if name.startswith("empty_strided")}
    changes |= {name: _Watched(name, it, found) for name, it in names.items() if "_fused" in name}
    with mock.patch.dict(names, changes):
        yield
