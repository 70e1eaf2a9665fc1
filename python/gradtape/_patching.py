"""Putting a wrapper in the place of another library's function, for as long as a recording lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    original, inherited = getattr(owner, name), name not in vars(owner)
    wrapper = functools.wraps(original)(wrap(original))
    if inherited:
        # Pickle finds a function by these.
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # If another library has wrapped it since, ours stays in the chain and does nothing.
        if getattr(owner, name) is wrapper and inherited:
            delattr(owner, name)
        elif getattr(owner, name) is wrapper:
            setattr(owner, name, original)
