"""Running an op as it would have run unwatched.

While a mode handles an op, PyTorch turns off every dispatch key above the mode's. Most kernels don't notice. Those that
call other ops would have had autocast, views and version counters applied to them, and must get those back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from gradtape._torch._traits import traits

_AUTOCAST = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast") and name != "Autocast"]
_BACKENDS = DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.MPS, DispatchKey.XPU
_OWN_NAMESPACES = {"aten", "prim", "profiler", "c10d", "_c10d_functional", "fsdp"}
_keys_above_the_mode = torch.overrides.enable_reentrant_dispatch


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether it is defined only by other ops. Autograd takes those apart, except under `inference_mode`."""
    if type(op) is not torch._ops.OpOverload or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(map(has_kernel, _BACKENDS))


@functools.cache
def _already_applied(op: Any) -> list[DispatchKey]:
    """The keys that have cast the op's arguments already, or will mark its results as views. They are off inside it."""
    keys = [*_AUTOCAST, DispatchKey.ADInplaceOrView]
    return [key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)]


def can_take_apart(op: Any, args: tuple[Any, ...]) -> bool:
    """Other kinds of tensor may have kernels of their own."""
    if not is_composite(op):
        return False
    with torch._C.DisableTorchFunction():
        tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return all(it.layout == torch.strided and not (it.is_nested or it.is_quantized) for it in tensors)


def take_apart(mode: TorchDispatchMode, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """Runs a composite op so that the mode sees its parts, as it does outside `inference_mode`."""
    with _keys_above_the_mode(), contextlib.ExitStack() as undo:
        for key in _already_applied(op):
            undo.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, True))
        _push_mode(mode)
        undo.callback(_pop_mode)
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))


def feels_autocast(op: Any) -> bool:
    """Whether autocast acts inside its kernel, as it does inside any custom op that is written in Python."""
    if type(op) is not torch._ops.OpOverload or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return traits(op).product == "Layer" or op.namespace not in _OWN_NAMESPACES


def autocast_inside(op: Any) -> list[DispatchKey]:
    with _keys_above_the_mode():
        were_on = [key for key in _AUTOCAST if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
    return [key for key in were_on if key not in _already_applied(op)]


@contextlib.contextmanager
def _turned_on(keys: list[DispatchKey]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for key in keys:
            undo.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@functools.cache
def callable_for(op: Any) -> Callable[..., Any]:
    """The quickest way to run an op whole."""
    if type(op) is not torch._ops.OpOverload:
        return op  # type: ignore[no-any-return]
    run: Callable[..., Any] = op._op

    def run_under_autocast(*args: Any, **kwargs: Any) -> Any:
        with _turned_on(autocast_inside(op)):
            return run(*args, **kwargs)

    # Otherwise "modified by an inplace operation" would go unnoticed.
    def run_and_bump_versions(*args: Any, **kwargs: Any) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
            return run(*args, **kwargs)

    if traits(op).lists == "Foreach" and traits(op).in_place:
        return run_and_bump_versions
    return run_under_autocast if feels_autocast(op) else run
