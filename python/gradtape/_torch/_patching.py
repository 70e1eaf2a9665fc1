"""Putting a wrapper in the place of another library's function, for as long as a recording lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

Function = Callable[..., Any]


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    original, inherited = getattr(owner, name), name not in vars(owner)
    wrapper = functools.wraps(original)(wrap(original))
    if inherited:
        # Pickle finds a function by these.
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
    hide_from_compiler(wrapper)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # If another library has wrapped it since, ours stays in the chain and does nothing.
        if getattr(owner, name) is wrapper and inherited:
            delattr(owner, name)
        elif getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def hide_from_compiler(function: Any, *, and_its_calls: bool = False) -> None:
    """Keeps torch.compile from compiling one of these as a function in its own right, after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if and_its_calls else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
