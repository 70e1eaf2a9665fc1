"""What the dispatch mode cannot see: backward calls, new threads, and values that leave PyTorch."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_buffer_registration_hook

from gradtape._endings import watch_thread
from gradtape._torch import _tensors
from gradtape._torch._patching import Function, hide_from_compiler, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session


def _unwrapped(values: Iterable[Any]) -> list[Any]:
    """Under torch.func, autograd works on wrappers, and ops on the tensors inside."""
    tensors = (torch.func.debug_unwrap(value) for value in values if torch.is_tensor(value))
    return [inner for tensor in tensors for inner in _tensors.inner_tensors(tensor)]


def _watch_backward(session: "Session", original: Function) -> Function:
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(roots, *args, **kwargs)
        with DisableTorchFunction():
            session.recorder.backward_begins(_unwrapped(roots))
        gradients = None
        try:
            gradients = run_engine(roots, *args, **kwargs)
            return gradients
        finally:
            retained, created = args[1:3] if len(args) > 2 else (False, False)
            session.optimizers.backward_ends()
            with DisableTorchFunction():
                session.recorder.backward_ends(_unwrapped(gradients or ()), bool(retained), bool(created))

    run_engine = functools.partial(_inside_backward, original)
    return run_backward


def _inside_backward(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Its frame marks where a backward pass begins on the stack."""
    return original(*args, **kwargs)


BACKWARD_CODE = _inside_backward.__code__


def _is_saving(caller: FrameType) -> bool:
    """safetensors reads a tensor by its address. It also compares addresses, to find shared weights."""
    return caller.f_code.co_name in ("_to_ndarray", "_tobytes") and caller.f_globals["__name__"] == "safetensors.torch"


def _watch_exit(session: "Session", route: str, original: Function) -> Function:
    def leave(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            session.cuda_graphs.has_unseen_work("a kernel that is no op")
            with DisableTorchFunction():
                session.recorder.leaving(tensor, "save" if _is_saving(sys._getframe(1)) else route)
        return original(tensor, *args, **kwargs)

    return leave


def _watch_resize(session: "Session", original: Function) -> Function:
    def resize(storage: torch.UntypedStorage, size: int) -> Any:
        if not is_compiling() and type(size) is int and 0 <= size < 2**63 and storage.resizable():
            session.recorder.resizing(storage, size)
        return original(storage, size)

    return resize


def _watch_history(session: "Session", original: Function) -> Function:
    def record_history(*args: Any, **kwargs: Any) -> Any:
        session.allocator.ring_is_wanted()
        return original(*args, **kwargs)

    return record_history


def _watch_thread(session: "Session", original: Function) -> Function:
    def bootstrap(thread: threading.Thread) -> None:
        watch_thread(session, thread)
        with session.mode.on_this_thread():
            original(thread)

    return bootstrap


def _watch_callback(session: "Session", original: Function) -> Function:
    """A future's callback may run on a backend's own thread, as in DDP's communication hooks."""

    def add_callback(future: Any, callback: Function) -> Any:
        def recorded_callback(done: Any) -> Any:
            with contextlib.nullcontext() if session.mode.is_on_this_thread() else session.mode.on_this_thread():
                return callback(done)

        return original(future, callback if is_compiling() else recorded_callback)

    return add_callback


def _watch_buffers(session: "Session", module: torch.nn.Module, attribute: str, buffer: torch.Tensor | None) -> None:
    """`self.mean = 0.9 * self.mean + ...` writes to no buffer, but makes a new one."""
    if not is_compiling() and module._buffers.get(attribute) is not None:
        with session.shielded(), DisableTorchFunction():
            session.recorder.buffer_replaced(buffer, session.naming.name_member(module, attribute))


def install(session: "Session", undo: contextlib.ExitStack) -> None:
    for owner, name, wrap in [
        (torch.autograd, "_engine_run_backward", functools.partial(_watch_backward, session)),
        (threading.Thread, "_bootstrap_inner", functools.partial(_watch_thread, session)),
        (torch.cuda.memory, "_record_memory_history_impl", functools.partial(_watch_history, session)),
        (torch.cuda.memory, "_record_memory_history_legacy", functools.partial(_watch_history, session)),
        (torch.UntypedStorage, "resize_", functools.partial(_watch_resize, session)),
        *((torch._C.Future, way, functools.partial(_watch_callback, session)) for way in ("then", "add_done_callback")),
        (torch.Tensor, "_reduce_ex_internal", functools.partial(_watch_exit, session, "save")),
        (torch._tensor_str, "_str", functools.partial(_watch_exit, session, "print")),
        *((torch.Tensor, way, functools.partial(_watch_exit, session, way)) for way in ("numpy", "tolist", "data_ptr")),
    ]:
        undo.enter_context(wrapped(owner, name, wrap))
    hide_from_compiler(_inside_backward)
    # These never call back into the program.
    for function in (_unwrapped, _watch_buffers):
        hide_from_compiler(function, and_its_calls=True)
    undo.enter_context(register_module_buffer_registration_hook(functools.partial(_watch_buffers, session)))
