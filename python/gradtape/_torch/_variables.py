"""The program's names for its tensors. Looking for them runs none of the program's code, and keeps nothing alive."""

import contextlib
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_MOST_OBJECTS = 20_000
_MOST_VARIABLES = 256
_ITEMS_SAMPLED = 6
_MOST_NAMED_KEYS = 16
_CONTAINERS = (list, tuple, deque, set, dict)
_NO_DATA = (str, bytes, int, float, type, types.NoneType, types.ModuleType, torch.optim.Optimizer)


class Variable(NamedTuple):
    name: str
    tensors: int
    sample: list[torch.Tensor]


def _is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _is_data(value: Any) -> bool:
    return _is_a(value, torch.Tensor) and not _is_a(value, torch.nn.Parameter)


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    view, code = frame.f_locals, frame.f_code
    if view is frame.f_globals or not code.co_flags & 1:
        return {}
    copy = dict(view)
    # Before Python 3.13 the frame keeps this snapshot, and with it whatever the program goes on to drop.
    if type(view) is dict and sys.getrefcount(view) <= 3:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            view.pop(name, None)
    return copy


def _program_frames() -> list[types.FrameType]:
    """No variable may be left holding a frame of ours, since the cycle would keep the program's tensors alive."""
    frames = []
    frame: types.FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "gradtape"):
                frames.append(frame)
            frame = frame.f_back
    return frames[::-1]


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


def _roots() -> Iterator[tuple[str, Any]]:
    """Globals, then locals from the outermost call in."""
    frames = _program_frames()
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    scopes = {id(scope): scope for scope in [main, *(frame.f_globals for frame in frames)]}
    for scope in [*scopes.values(), *map(_locals_of, frames)]:
        yield from ((name, value) for name, value in list(scope.items()) if type(name) is str and name[:2] != "__")


def _attributes(value: Any) -> dict[Any, Any]:
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    if _is_a(value, torch.nn.Module):
        own.pop("_parameters", None)
        own |= own.pop("_buffers", {}) | own.pop("_modules", {})
    return own


def _sample(container: Any) -> tuple[int, list[Any]]:
    """Its length, and a few items from end to end."""
    kind: Any = next(kind for kind in _CONTAINERS if _is_a(container, kind))
    count = kind.__len__(container)
    items = dict.values(container) if kind is dict else kind.__iter__(container)
    return count, list(itertools.islice(items, 0, None, max(count // _ITEMS_SAMPLED, 1)))


def _is_namespace(value: Any) -> bool:
    """A module's globals, which go by their own names."""
    return type(value) is dict and "__builtins__" in value


def _tensors_in(value: Any, depth: int) -> list[torch.Tensor]:
    if _is_a(value, torch.Tensor):
        return [value] if _is_data(value) else []
    if depth == 0 or _is_a(value, _NO_DATA) or _is_namespace(value):
        return []
    _, items = _sample(value if _is_a(value, _CONTAINERS) else _attributes(value))
    return [tensor for item in items for tensor in _tensors_in(item, depth - 1)]


def _is_record(value: Any) -> bool:
    """A dict whose keys are names, and not data."""
    is_small = _is_a(value, dict) and dict.__len__(value) <= _MOST_NAMED_KEYS
    return is_small and all(type(key) is str and key.isidentifier() for key in dict.keys(value))


def _search() -> Iterator[Variable]:
    queue = deque(_roots())
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if _is_data(value):
            yield Variable(name, 1, [value])
        if _is_a(value, (torch.Tensor, *_NO_DATA)) or _is_namespace(value) or id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is types.FunctionType:
            queue.extend(_closure(value))
        elif _is_record(value):
            queue.extend((f"{name}[{key!r}]", item) for key, item in dict.items(value))
        elif _is_a(value, _CONTAINERS):
            count, items = _sample(value)
            if sample := [tensor for item in items for tensor in _tensors_in(item, 1)]:
                yield Variable(name, count, sample)
            if count <= _ITEMS_SAMPLED and _is_a(value, (list, tuple)):
                queue.extend((f"{name}[{at}]", item) for at, item in enumerate(items) if not _is_data(item))
        else:
            queue.extend((f"{name}.{key}", item) for key, item in _attributes(value).items() if type(key) is str)


def variables() -> list[Variable]:
    found: list[Variable] = []
    # Another thread may change a container meanwhile.
    with contextlib.suppress(RuntimeError):
        found.extend(itertools.islice(_search(), 8 * _MOST_VARIABLES))
    return sorted(found, key=lambda variable: -variable.tensors)[:_MOST_VARIABLES]
