"""What an op cannot say of itself is noted while a function is traced: its layer, and what it differentiates."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, execute
from tensorflow.python.framework import ops
from tensorflow.python.ops import gradients_util

import gradtape
from gradtape import _keras
from gradtape._patching import Function, wrapped

_PLUMBING = (os.path.dirname(tf.__file__) + os.sep, os.path.dirname(gradtape.__file__) + os.sep, "<frozen ")
_FORWARD = "gradtape_forward"


class Notes(NamedTuple):
    layers: tuple[str, ...]
    is_backward: bool
    forward: Any


class Tape(NamedTuple):
    """A call of `GradientTape.gradient` in a graph."""

    loss: Any
    gradients: list[tuple[int, Any]]
    """Each after the id of its variable's handle."""


class Now(threading.local):
    is_backward = False
    forward: Any = None
    """An op of a graph, or in eager code what `find_forward` gave."""


now = Now()


@functools.cache
def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or _keras.is_plumbing(file)


def lines_of(stack: Iterable[tuple[FrameType, int]]) -> tuple[tuple[str, int, str], ...]:
    """The file, line and function of each frame that is no plumbing."""
    codes = ((frame.f_code, line) for frame, line in stack)
    return tuple((code.co_filename, line, code.co_name) for code, line in codes if not is_plumbing(code.co_filename))


def notes_of(op: Any) -> Notes | None:
    """`None` if it was made before recording began."""
    return getattr(op, "gradtape_notes", None)


def tapes_of(graph: Any) -> list[Tape]:
    return list(getattr(graph, "gradtape_tapes", ()))


@contextlib.contextmanager
def differentiating(forward: Any) -> Iterator[None]:
    before, (now.is_backward, now.forward) = (now.is_backward, now.forward), (True, forward)
    try:
        yield
    finally:
        now.is_backward, now.forward = before


def pairs_of(sources: Any, gradients: Any) -> list[tuple[Any, Any]]:
    """The variables' handles, with their dense gradients or the rows of their sparse ones."""
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
    found = ((getattr(source, "handle", None), getattr(gradient, "values", gradient)) for source, gradient in pairs)
    return [(handle, gradient) for handle, gradient in found if handle is not None and gradient is not None]


def note_tape(target: Any, sources: Any, gradients: Any) -> None:
    graph, is_one_number = ops.get_default_graph(), tf.is_symbolic_tensor(target) and target.shape.rank == 0
    pairs = [(id(handle), gradient) for handle, gradient in pairs_of(sources, gradients) if gradient.dtype.is_floating]
    graph.gradtape_tapes = [*tapes_of(graph), Tape(target if is_one_number else None, pairs)]


def _watch_ops(original: Function) -> Function:
    def create(*args: Any, **kwargs: Any) -> Any:
        op = original(*args, **kwargs)
        op.gradtape_notes = Notes(_keras.running_layers(), now.is_backward, now.forward)
        return op

    return create


def _watch_recording(original: Function) -> Function:
    def record(name: Any, inputs: Any, attrs: Any, results: Any) -> Any:
        # The tape hands the attributes back untouched.
        if results and tf.is_symbolic_tensor(results[0]):
            attrs = (*attrs, _FORWARD, results[0].op)
        return original(name, inputs, attrs, results)

    return record


def _watch_bodies(original: Function) -> Function:
    """The bodies of loops and functions are differentiated here, and not by the tape."""

    def differentiate(scope: Any, op: Any, *rest: Any) -> Any:
        with differentiating(op):
            return original(scope, op, *rest)

    return differentiate


def install(undo: contextlib.ExitStack, find_forward: Callable[[str, Any, Any], Any]) -> None:
    """`find_forward` takes an eager op's type, inputs and outputs."""

    def differentiate(name: str, attrs: Any, count: int, inputs: Any, outputs: Any, *rest: Any) -> Any:
        is_noted = attrs and isinstance(attrs[-2], str) and attrs[-2] == _FORWARD
        with differentiating(attrs[-1] if is_noted else find_forward(name, inputs, outputs)):
            return backprop._gradient_function(name, attrs, count, inputs, outputs, *rest)

    undo.enter_context(wrapped(ops.Graph, "_create_op_internal", _watch_ops))
    undo.enter_context(wrapped(execute, "record_gradient", _watch_recording))
    undo.enter_context(wrapped(gradients_util, "_MaybeCompile", _watch_bodies))
    undo.callback(pywrap_tfe.TFE_Py_RegisterGradientFunction, backprop._gradient_function)
    pywrap_tfe.TFE_Py_RegisterGradientFunction(differentiate)
