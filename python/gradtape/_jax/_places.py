"""Where in the program an equation or a call is, by what JAX has noted of it."""

import contextlib
import functools
import os
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax._src import source_info_util
from jax._src.source_info_util import Scope, SourceInfo, Transform
from jax._src.source_info_util import _source_info_context as state

import gradtape
from gradtape import _keras
from gradtape._lines import Frame, describe_line
from gradtape._patching import Function, wrapped

_PLUMBING = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(gradtape.__file__) + os.sep, "<frozen ")


class Place(NamedTuple):
    calls: tuple[tuple[str, CodeType, int], ...] = ()
    """Each frame's file, code and instruction, innermost first. The same code in two files compares as equal."""
    path: tuple[str, ...] = ()
    is_differentiated: bool = False
    is_transposed: bool = False
    is_recomputed: bool = False

    def inside(self, outer: "Place") -> "Place":
        """JAX notes an equation's place only from its own jaxpr inwards."""
        flags = (own or outers for own, outers in zip(self[2:], outer[2:], strict=True))
        return Place(self.calls + outer.calls, outer.path + self.path, *flags)

    def frames(self) -> tuple[Frame, ...]:
        return tuple(_frame(*call) for call in self.calls)


@functools.cache
def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or _keras.is_plumbing(file)


@functools.lru_cache(maxsize=1 << 14)
def _frame(file: str, code: CodeType, instruction: int) -> Frame:
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return describe_line(file, next(lines, None) or 0, code.co_name)


def of(source: Any) -> Place:
    codes, instructions = source.traceback.raw_frames() if source.traceback else ((), ())
    frames = zip(codes, instructions, strict=True)
    calls = tuple((code.co_filename, code, at) for code, at in frames if not is_plumbing(code.co_filename))
    scopes = [it.name for it in source.name_stack.stack if isinstance(it, Scope)]
    transforms = {it.name for it in source.name_stack.stack if isinstance(it, Transform)}
    # An einsum names a scope after its own subscripts.
    path = tuple(name for name in scopes if name != "rematted_computation" and "->" not in name)
    return Place(calls, path, "jvp" in transforms, "transpose" in transforms, "rematted_computation" in scopes)


def here() -> Place:
    return of(source_info_util.current())


def _with_own_lines(backward: Function) -> Function:
    @functools.wraps(backward)
    def run(*args: Any) -> Any:
        before, state.context = state.context, SourceInfo(None, state.context.name_stack)
        try:
            return backward(*args)
        finally:
            state.context = before

    return run


def _watch_custom_derivative(original: Function) -> Function:
    """Its equations would have the line of the forward call."""

    def define(function: Any, fwd: Callable[..., Any], bwd: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        code = getattr(bwd, "__code__", None)
        is_own = code is not None and not _frame(code.co_filename, code, 0).library
        return original(function, fwd, _with_own_lines(bwd) if is_own else bwd, *args, **kwargs)

    return define


def install(undo: contextlib.ExitStack) -> None:
    undo.enter_context(wrapped(jax.custom_vjp, "defvjp", _watch_custom_derivative))
