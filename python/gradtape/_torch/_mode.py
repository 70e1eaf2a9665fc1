"""The dispatch mode through which every op reaches the recorder."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)


@contextlib.contextmanager
def lifted(kind: type[TorchDispatchMode]) -> Iterator[None]:
    """Spares ops the way through the innermost mode, if it is of this kind."""
    mode = _pop_mode() if isinstance(_get_current_dispatch_mode(), kind) else None
    try:
        yield
    finally:
        if mode is not None:
            _push_mode(mode)


class TransparentMode(TorchDispatchMode):
    """Under any other, torch.cond and flex_attention raise, and torch.compile quietly runs eagerly."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class RecordingMode(TransparentMode):
    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        # Bound straight to native code, since a Python frame for each op would be a large part of the cost.
        self.__torch_dispatch__ = types.MethodType(dispatch, self)  # type: ignore[method-assign]

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Unlike `with mode`, this sets no global flag, so threads may come and go in any order."""
        _push_mode(self)
        try:
            yield
        finally:
            self.leave_this_thread()

    def is_on_this_thread(self) -> bool:
        return any(mode is self for mode in _get_current_dispatch_mode_stack())

    def leave_this_thread(self) -> None:
        # The list keeps each mode alive while it is popped, which PyTorch 2.10 does not.
        ours_and_later = list(itertools.dropwhile(lambda mode: mode is not self, _get_current_dispatch_mode_stack()))
        for _ in ours_and_later:
            _pop_mode()
        for mode in ours_and_later[1:]:
            torch._C._push_on_torch_dispatch_stack(mode)
