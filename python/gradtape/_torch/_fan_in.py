"""Adding gradients in place, as autograd does when no dispatch mode is on.

Under a mode it makes a new tensor for each sum, which raises the peak. A sum goes back to being in place only if

- the node that is running has finished, so the op is autograd's own and no part of a derivative,
- both operands are results of nodes as autograd holds them, and not the insides of some wrapper, and
- the left one has exactly the references that it has when nothing else holds it.

Those counts differ between releases, so they are measured first, and must be seen to rise for each kind of sharing.
"""

import _thread
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_KEY = "gradtape"
_PROBE_SECONDS = 30

References = tuple[int, ...]

_results: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


class _Finished:
    """A node's hook. A node runs once in each backward pass."""

    task: int | None = None

    def __call__(self, results: tuple[Any, ...], _: Any) -> None:
        self.task = torch._C._current_graph_task_id()
        for result in results:
            if type(result) is torch.Tensor:
                _results[id(result)] = result


def _watch(node: Any) -> None:
    if node is not None and _KEY not in node.metadata:
        node.metadata[_KEY] = _Finished()
        node.register_hook(node.metadata[_KEY])


def _is_dense(tensor: torch.Tensor) -> bool:
    """Its elements fill a range of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _references(args: tuple[Any, ...]) -> References | None:
    """To the left operand, if this is autograd's own sum of two plain gradients."""
    node: Any = torch._C._current_autograd_node()
    finished = None if node is None or torch.is_grad_enabled() else node.metadata.get(_KEY)
    if finished is None or finished.task != torch._C._current_graph_task_id() or len(args) != 2:
        return None
    left, right = args
    if any(_results.get(id(it)) is not it for it in args) or left is right:
        return None
    if any(it.layout != torch.strided or it.is_nested or it._is_zerotensor() or it.requires_grad for it in args):
        return None
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return None
    storage = left.untyped_storage()
    if left.is_conj() or left.is_neg() or not storage.resizable() or not _is_dense(left):
        return None
    of_storage = torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
    return left._use_count(), sys.getrefcount(left), *of_storage


class _Probe(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[References | None] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.add.Tensor:
            self.seen.append(_references(args))
        _watch(torch._C._current_autograd_node())
        return op(*args, **(kwargs or {}))


def _measure(probe: _Probe, found: list[References]) -> None:
    def sum_once(share: Callable[[torch.Tensor], Any]) -> References | None:
        leaf, kept = torch.ones(4, dtype=torch.float32, device="cpu", requires_grad=True), []
        roots = leaf.neg(), leaf.neg()
        for root in roots:
            root.grad_fn.register_hook(lambda results, _: kept.append(share(results[0])))  # type: ignore[union-attr]
        seeds = tuple(torch.ones_like(root) for root in roots)
        # Straight to the engine, since the usual way in is being recorded.
        torch.autograd.Variable._execution_engine.run_backward(roots, seeds, False, False, (leaf,), True, False)
        (references,), probe.seen = probe.seen, []
        return references

    def save(gradient: torch.Tensor) -> Any:
        with torch.enable_grad():
            return torch.ones_like(gradient, requires_grad=True) * gradient

    alone = sum_once(lambda gradient: None)
    ways = [lambda it: it, lambda it: it[1:], torch.Tensor.detach, torch.Tensor.untyped_storage, save]
    if alone is not None and all(sum_once(way) != alone for way in ways):
        found.append(alone)


@functools.cache
def unshared_references() -> References | None:
    """None if this PyTorch does not behave as expected. A bare thread has none of the program's modes and settings."""
    found: list[References] = []
    done = _thread.allocate_lock()

    def measure() -> None:
        with contextlib.suppress(Exception):
            # PyTorch 2.10 uses a popped mode after it has let go of it, so this one must outlive its pop.
            probe = _Probe()
            _push_mode(probe)
            try:
                _measure(probe, found)
            finally:
                _pop_mode()
        done.release()

    done.acquire()
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(measure, ())
        done.acquire(timeout=_PROBE_SECONDS)
    return found[0] if found else None


def watch_node() -> bool:
    """Call during a node whose results are worth it. Returns whether its sums can be made in place."""
    if unshared_references() is None:
        return False
    _watch(torch._C._current_autograd_node())
    return True


def adds_in_place(args: tuple[Any, ...]) -> bool:
    with torch._C.DisableTorchFunction():
        references = _references(args)
    return references is not None and references == unshared_references()
