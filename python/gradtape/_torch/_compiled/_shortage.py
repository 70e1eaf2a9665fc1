"""Running a graph again where its ops take more memory than there is, as fused ones may."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradtape._torch import _memory, _tensors
from gradtape._torch._mode import TransparentMode

_NEGLIGIBLE_BYTES = 1 << 20


def _shapes_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def without_values(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("meta")
        if value.is_meta:
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    args, kwargs = tree_map_only((torch.Tensor, torch.device), without_values, (args, kwargs))
    return op(*args, **kwargs)


class WithinMemory(TransparentMode):
    """Below the recording. From the first op that would not fit, it works out only shapes.

    The ops still enter the trace, and the debugger runs them from the keyframe.
    """

    def __init__(self, limit: int | None, live_bytes: Callable[[], int]) -> None:
        super().__init__()
        self._limit, self._live_bytes, self._is_short = limit, live_bytes, False

    def _fits_main_memory(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        needed = 0
        with contextlib.suppress(Exception):
            needed = sum(it.nbytes for it in tree_leaves(_shapes_of(op, args, kwargs)) if torch.is_tensor(it))
        if self._limit is not None and self._live_bytes() + needed > self._limit:
            return False
        # A kernel may take as much again while it runs.
        return needed <= _NEGLIGIBLE_BYTES or 2 * needed <= (_memory.free_main_memory() or 2 * needed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or op.is_view:
            return op(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        # Only this process has the generators, and the program's next draw depends on this one.
        draws = torch.Tag.nondeterministic_seeded in op.tags
        has_values = not any(it.is_meta for it in given if torch.is_tensor(it))
        if has_values and (draws or not self._is_short):
            try:
                if draws or _tensors.device_among(given).type != "cpu" or self._fits_main_memory(op, args, kwargs):
                    return op(*args, **kwargs)
            except RuntimeError as error:
                if draws or _memory.refusal_in(str(error)) is None:
                    raise
        self._is_short = True
        if op._schema.is_mutable and not getattr(args[0], "is_meta", False):
            raise MemoryError("there is no memory for an op that writes in place")
        return _shapes_of(op, args, kwargs)
