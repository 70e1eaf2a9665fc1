"""What the native recorder asks of Python: all that happens once for an op, a line or a module, or rarely."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from gradtape._native import Threads
from gradtape._options import Opening, say
from gradtape._statistics import Stats
from gradtape._torch import (
    _collectives,
    _dispatch_keys,
    _draws,
    _environment,
    _fan_in,
    _frames,
    _hooks,
    _memory,
    _naming,
    _processes,
    _schema,
    _statistics,
    _tensors,
    _threads,
    _variables,
)
from gradtape._torch._compiled._region import Region

if TYPE_CHECKING:
    from gradtape._torch._session import Session

_SLOW_WAY = "Statistics come from PyTorch's own ops, with a wait for each tensor, so recording is slow."


def _can_read(storage: torch.UntypedStorage) -> bool:
    return storage.device.type != "meta" and not _tensors.is_capturing()


def _drawn(draw: Callable[[], bytes | None]) -> bytes | None:
    with _tensors.own_work(), torch._C._AutoDispatchBelowAutograd():
        try:
            return None if _tensors.is_capturing() else draw()
        except (AttributeError, MemoryError, RuntimeError, TypeError):
            return None


class Bridge:
    module_call_code = _naming.MODULE_CALL_CODE
    backward_code = _hooks.BACKWARD_CODE
    reads_main_memory = True
    """False sends CPU tensors the way of any other device's, which is how that way is tested without a GPU."""

    # Only builds for CUDA have it, and it is called only once that has started.
    current_stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", int))

    is_capturing = staticmethod(_tensors.is_capturing)
    tell = staticmethod(say)
    trains = staticmethod(_processes.trains)
    describe_frame = staticmethod(_frames.describe)
    callable_for = staticmethod(_dispatch_keys.callable_for)
    can_take_apart = staticmethod(_dispatch_keys.can_take_apart)
    take_apart = staticmethod(_dispatch_keys.take_apart)
    autocast_inside = staticmethod(_dispatch_keys.autocast_inside)
    is_plain = staticmethod(_tensors.is_plain)
    sparse_parts = staticmethod(_tensors.sparse_parts)
    describe_meta = staticmethod(_tensors.describe_meta)
    settings = staticmethod(_environment.settings)
    refusal_in = staticmethod(_memory.refusal_in)
    limit_error = staticmethod(_memory.limit_error)
    variables = staticmethod(_variables.variables)
    watch_node = staticmethod(_fan_in.watch_node)
    adds_in_place = staticmethod(_fan_in.adds_in_place)

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.adopt = session.naming.adopt
        self.name_module = session.naming.name_module
        self.name_parameter = session.naming.name_parameter
        self.watch_allocator = session.allocator.watch
        self.limit_memory = session.allocator.limit
        self.drain_allocator = session.allocator.drain
        self.run_regions_again = session.calls.run_again
        self.update_has_begun = session.calls.forget_spoilt
        self.region_aborted = session.calls.aborted
        self.opened = session.opened
        self.fault = session.fault

    def opening(self) -> tuple[Opening, Threads, int | None]:
        opening = self._session.opening(_collectives.place_in_world())
        return opening, _threads.threads(), self._session.options.memory_limit

    def stop_at_harm(self) -> NoReturn:
        self._session.stop_at_harm()

    def describe_op(self, op: Any) -> _schema.Schema:
        if isinstance(op, Region):
            return op.schema()
        if isinstance(op, torch._ops.HigherOrderOperator):
            self._session.notice(f"{op.name()} is recorded as one op: gradtape cannot see inside it, or replay it.")
        return _schema.describe(op)

    def describe_collective(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        self._session.watchdog().saw_collective()
        return _collectives.describe(op, args, kwargs)

    def unwraps_itself(self, op: Any, kinds: tuple[type, ...]) -> bool:
        """Whether a tensor subclass will turn this op into ops on plain tensors, which are the ones to record."""
        return isinstance(op, torch._ops.OpOverload) and any(map(is_traceable_wrapper_subclass_type, kinds))

    def generator_state(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bytes | None:
        values = [*args, *(kwargs or {}).values()]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            generator = next((value for value in values if isinstance(value, torch.Generator)), None)
            device = _tensors.device_among(values)
            try:
                if device.type == "meta" or _tensors.is_capturing():
                    return None
                return _tensors.to_bytes(generator.get_state() if generator else _tensors.generator_state(device))
            except (AttributeError, RuntimeError):
                return None

    def redraw(self, name: str, arguments: dict[str, Any], output: int, state: bytes) -> bytes | None:
        return _drawn(lambda: _draws.result(name, arguments, output, state))

    def redraw_mask(self, name: str, arguments: dict[str, Any], state: bytes, most_bytes: int) -> bytes | None:
        return _drawn(lambda: _draws.mask(name, arguments, state, most_bytes))

    def cuda_number(self, device: torch.device) -> int | None:
        """Asked once for each device. PyTorch calls AMD's GPUs `cuda` too."""
        if device.type == "cuda" and not torch.version.hip:
            _environment.gpu_health()
            return device.index
        if device.type != "meta":
            self._session.notice(f"gradtape has no kernels for {device}. {_SLOW_WAY}")
        return None

    def falls_back(self, number: int, reason: str) -> None:
        self._session.notice(f"gradtape's kernels cannot be used on cuda:{number}: {reason}. {_SLOW_WAY}")

    def wait_for(self, device: str) -> None:
        if not _tensors.is_capturing() and device != "meta":
            with _tensors.own_work():
                torch.accelerator.current_stream(torch.device(device)).synchronize()

    def measure(self, storage: torch.UntypedStorage, *layout: Any) -> Stats | None:
        with _tensors.own_work():
            return _statistics.by_torch(_tensors.view(storage, *layout)) if _can_read(storage) else None

    def fetch(self, storage: torch.UntypedStorage, start: int, end: int) -> bytes | None:
        if not _can_read(storage) or end > storage.nbytes():
            return None
        with _tensors.own_work():
            return _tensors.to_bytes(_tensors.view(storage, "u8", [end - start], [1], start))
