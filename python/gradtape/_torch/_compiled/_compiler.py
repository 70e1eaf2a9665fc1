"""The hooks in PyTorch's compiler. They are private, so the recording does without any that is gone."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from gradtape._imports import when_imported
from gradtape._native import VERSION
from gradtape._torch import _tensors
from gradtape._torch._compiled import _graph
from gradtape._torch._compiled._calls import GRAPH_ATTRIBUTE, Calls
from gradtape._torch._patching import Function, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session

_calls: list[Calls] = []
"""Those of the recording that is on. Compiled code outlives it."""


def _pickled(module: Any) -> bytes | None:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    try:
        facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
        with unset_fake_temporarily(), _tensors.own_work():
            return _graph.to_bytes(_graph.copy_of(module, getattr(facts, "num_forward", None)))
    except Exception:
        return None


def _in_order(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A call's arguments, whether it names them or not."""
    named = (kwargs[name] for name in list(inspect.signature(function).parameters)[len(args) :] if name in kwargs)
    return [*args, *named]


def _watch_inductor(original: Function) -> Function:
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        # Inductor rewrites the module in place.
        graph, compiled = _pickled(_in_order(original, args, kwargs)[0]), original(*args, **kwargs)
        with contextlib.suppress(AttributeError):
            setattr(compiled, GRAPH_ATTRIBUTE, graph)
        return compiled

    return compile_graph


def _watch_calls(original: Function) -> Function:
    def call(compiled: Any, inputs: list[Any]) -> Any:
        code = functools.partial(original, compiled)
        return _calls[-1].call(compiled, code, inputs) if _calls else code(inputs)

    return call


def _watch_aot_eager(original: Function) -> Function:
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        code = original(*args, **kwargs)

        @functools.wraps(code)
        def call(inputs: list[Any]) -> Any:
            return _calls[-1].call(code, code, inputs) if _calls else code(inputs)

        setattr(code, GRAPH_ATTRIBUTE, _pickled(_in_order(original, args, kwargs)[0]))
        return call

    return compile_graph


def _watch_key(original: Function) -> Function:
    """AOTAutograd's cache takes two programs for one if only their files, lines or modules' names differ."""

    def key_with_lines(*args: Any, **kwargs: Any) -> Any:
        (key, *rest), module = original(*args, **kwargs), _in_order(original, args, kwargs)[0]
        graphs = (it.graph for it in getattr(module, "gm", module).modules() if isinstance(it, torch.fx.GraphModule))
        notes = [node.meta for graph in graphs for node in graph.nodes]
        places = [(it.get("stack_trace"), [path for path, _ in it.get("nn_module_stack", {}).values()]) for it in notes]
        return key + hashlib.sha256(ascii([VERSION, places]).encode()).hexdigest()[:16], *rest

    return key_with_lines


def _hand_on(source: Any, target: Any) -> None:
    if target is not None and not hasattr(target, "result"):
        vars(target)[GRAPH_ATTRIBUTE] = getattr(source, GRAPH_ATTRIBUTE, None)


def _watch_entries(original: Function) -> Function:
    def make_entry(*args: Any, **kwargs: Any) -> Any:
        entry = original(*args, **kwargs)
        with contextlib.suppress(Exception):
            forward, backward, *_ = _in_order(original, args, kwargs)
            _hand_on(forward, entry.compiled_fw)
            _hand_on(backward, entry.compiled_bw)
        return entry

    return make_entry


def _watch_loads(original: Function) -> Function:
    def load(entry: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(entry, *args, **kwargs)
        with contextlib.suppress(Exception):
            _hand_on(entry, compiled)
        return compiled

    return load


_HOOKS: dict[str, dict[str, Callable[[Function], Function]]] = {
    "torch._inductor.compile_fx": {"_compile_fx_inner": _watch_inductor},
    "torch._inductor.output_code": {"CompiledFxGraph.__call__": _watch_calls},
    "torch._dynamo.backends.debugging": {"boxed_nop": _watch_aot_eager},
    "torch._functorch._aot_autograd.autograd_cache": {
        "autograd_cache_key": _watch_key,
        "AOTAutogradCache.make_entry": _watch_entries,
        "CompiledForward.load": _watch_loads,
        "CompiledBackward.load": _watch_loads,
    },
}


def _patch(session: "Session", undo: contextlib.ExitStack, module: ModuleType) -> None:
    """All of a module's hooks or none: a cache without the key would give the lines of another program."""
    try:
        with contextlib.ExitStack() as own:
            for path, wrap in _HOOKS[module.__name__].items():
                *owners, name = path.split(".")
                own.enter_context(wrapped(functools.reduce(getattr, owners, module), name, wrap))
            undo.enter_context(own.pop_all())
    except AttributeError as error:
        session.notice(f"gradtape may not see inside compiled code in this version of PyTorch: {error}.")


def install(session: "Session", undo: contextlib.ExitStack) -> None:
    _calls.append(session.calls)
    undo.callback(_calls.remove, session.calls)
    patch = functools.partial(_patch, session, undo.enter_context(contextlib.ExitStack()))
    for name in _HOOKS:
        when_imported(name, patch, undo)
