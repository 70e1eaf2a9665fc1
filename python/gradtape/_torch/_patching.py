"""Wrappers that torch.compile leaves alone."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from gradtape import _patching
from gradtape._patching import Function as Function


def wrapped(owner: Any, name: str, wrap: Callable[[Function], Function]) -> contextlib.AbstractContextManager[None]:
    def wrap_and_hide(original: Function) -> Function:
        hide_from_compiler(wrapper := wrap(original))
        return wrapper

    return _patching.wrapped(owner, name, wrap_and_hide)


def hide_from_compiler(function: Any, *, and_its_calls: bool = False) -> None:
    """Keeps torch.compile from compiling one of these as a function in its own right, after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if and_its_calls else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
