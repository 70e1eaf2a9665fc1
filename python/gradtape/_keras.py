"""What Keras knows of its layers and variables, on any backend. Importing this does not import Keras."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from gradtape._imports import when_imported
from gradtape._lines import Frame, describe_line
from gradtape._patching import Function, wrapped

LOSS_TOTAL, LOSS_COUNT = "loss/total", "loss/count"
"""Keras gives out only the mean of an epoch's losses, which these two variables make up."""
LOSS_SCALES = ("/dynamic_scale", "current_loss_scale")
_SOURCE = os.path.join("keras", "src")
_PLUMBING = tuple(os.path.join(_SOURCE, part) for part in ("backend", "ops", "utils"))
_BUILDERS = ("build_wrapper", "_maybe_build")


class Layer(NamedTuple):
    kind: str
    made_at: tuple[Frame, ...]
    """Empty if another layer made it, with no line of the user's."""
    is_copy: bool
    own: weakref.ref[Any]

    def fit(self, scopes: Sequence[str]) -> tuple[int, bool]:
        """How well it matches the scopes that end in its name."""
        path = getattr(self.own(), "path", None) or ""
        pairs = zip(reversed(path.split("/")), reversed(scopes), strict=False)
        return sum(own == name for own, name in pairs), not self.is_copy


class Variable(NamedTuple):
    path: str
    is_trainable: bool


_layers: dict[str, list[Layer]] = {}
"""By their names, which two may share."""
_variables: dict[int, tuple[weakref.ref[Any], Variable]] = {}
"""By the ids of their values."""


def backend() -> str | None:
    keras = sys.modules.get("keras")
    return keras.config.backend() if keras is not None and hasattr(keras, "config") else None


def is_plumbing(file: str) -> bool:
    """An op of `keras.ops` is the caller's own."""
    return any(part in file for part in _PLUMBING)


def is_layer(value: object) -> bool:
    keras = sys.modules.get("keras")
    return hasattr(keras, "Layer") and isinstance(value, keras.Layer)  # type: ignore[union-attr]


def _layers_in(scopes: Sequence[str]) -> list[Layer]:
    path = [name for name in scopes if name in _layers]
    return [max(reversed(_layers[name]), key=lambda it: it.fit(path[: at + 1])) for at, name in enumerate(path)]


@functools.cache
def _is_outermost_model(name: str) -> bool:
    alive = [layer for each in _layers.values() for it in each if (layer := it.own()) is not None]
    is_inside = any(getattr(inner, "name", None) == name for it in alive for inner in vars(it).get("_layers", ()))
    return not is_inside and any(it.name == name and hasattr(type(it), "fit") for it in alive)


def module_of(scopes: Sequence[str]) -> tuple[str, str] | None:
    """Its path and class. Losses and optimizers open scopes too, and a model's own is open only on some backends."""
    path, layers = [name for name in scopes if name in _layers], _layers_in(scopes)
    return (".".join(path[_is_outermost_model(path[0]) :]), layers[-1].kind) if path else None


def is_among(frames: Sequence[Frame]) -> bool:
    return any(_SOURCE in frame.file for frame in frames)


def made_at(path: Sequence[str]) -> tuple[Frame, ...]:
    """Of the innermost of these layers that has a line."""
    return next((layer.made_at for layer in reversed(_layers_in(path)) if layer.made_at), ())


def variable_of(value: Any) -> Variable | None:
    reference, variable = _variables.get(id(value), (None, None))
    return variable if reference is not None and reference() is value else None


def running_layers() -> tuple[str, ...]:
    """The names of those that this thread is in, outermost first."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    scopes = state and state.get_global_attribute("name_scope_stack")
    if scopes:
        return tuple(scope.name for scope in scopes if hasattr(scope.caller, "_layers"))
    older = sys.modules.get("tf_keras.src.engine.base_layer_utils")
    layer = older and older.call_context().layer
    return (layer.name,) if layer else ()


def _is_call(frame: Frame) -> bool:
    return frame.function == "__call__" and frame.file.endswith("layer.py")


def placed(frames: tuple[Frame, ...], path: Sequence[str]) -> tuple[Frame, ...]:
    """An op of one of Keras's own layers is at the line that made the layer, since no line of the user's calls it."""
    end = next((at for at, frame in enumerate(frames) if _is_call(frame) or not frame.library), len(frames))
    if end < len(frames) and not frames[end].library:
        return frames
    return frames[:end] + (made_at(path) or frames[end:])


def _making_line() -> tuple[Frame, ...]:
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if not (described := describe_line(code.co_filename, line, code.co_name, frame.f_globals)).library:
            return (described,)
        if code.co_name in _BUILDERS:
            break
    return ()


def _note_layer(layer: Any, line: tuple[Frame, ...]) -> None:
    with contextlib.suppress(Exception):
        _is_outermost_model.cache_clear()
        is_copy = any(frame.f_code.co_name == "from_config" for frame, _ in traceback.walk_stack(sys._getframe()))
        new = Layer(type(layer).__name__, line, is_copy, weakref.ref(layer))
        _layers[layer.name] = [*(it for it in _layers.get(layer.name, ()) if it.own() is not None), new]


def _watch_making(original: Function) -> Function:
    def make(layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        _note_layer(layer, _making_line())

    # Keras reads a layer's configuration off this.
    make.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return make


def _note_value(variable: Any) -> None:
    with contextlib.suppress(AttributeError, TypeError):
        if (value := variable._value) is not None and variable_of(value) is None:
            key = id(value)
            reference = weakref.ref(value, lambda _: _variables.pop(key, None))
            _variables[key] = reference, Variable(variable.path, variable.trainable)


def _watch_first_value(original: Function) -> Function:
    def initialize(variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        _note_value(variable)

    return initialize


def _watch_values(kind: type, undo: contextlib.ExitStack) -> None:
    """A backend's `fit` takes the values out of the variables, and the trace sees only those."""
    original = vars(kind)["value"]

    def value(variable: Any) -> Any:
        _note_value(variable)
        return original.fget(variable)

    kind.value = original.getter(value)  # type: ignore[attr-defined]
    undo.callback(setattr, kind, "value", original)


def _patch(undo: contextlib.ExitStack, keras: ModuleType) -> None:
    """With a Keras that has moved these, layers only lose their lines and weights their names."""
    with contextlib.suppress(AttributeError, KeyError):
        undo.enter_context(wrapped(keras.layers.Layer, "__init__", _watch_making))
        for found in gc.get_objects():
            if keras.layers.Layer in type(found).__mro__:
                if all(it.own() is not found for it in _layers.get(getattr(found, "name", ""), ())):
                    _note_layer(found, ())
            elif keras.Variable in type(found).__mro__:
                _note_value(found)
        for kind in (it for it in keras.Variable.__mro__ if it.__module__.startswith("keras")):
            if "value" in vars(kind):
                _watch_values(kind, undo)
            if "_initialize" in vars(kind):
                undo.enter_context(wrapped(kind, "_initialize", _watch_first_value))


def install(undo: contextlib.ExitStack) -> None:
    patch = functools.partial(_patch, undo.enter_context(contextlib.ExitStack()))
    for name in ("keras", "tf_keras"):
        when_imported(name, patch, undo)
