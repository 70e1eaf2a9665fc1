"""Running a jaxpr equation by equation. JAX computes each, on the default device."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from gradtape._arrays._graph import OPTIMIZER
from gradtape._arrays._ops import Ops
from gradtape._arrays._value import Value
from gradtape._jax import _primitives
from gradtape._jax._program import CALLS, Block, Equation

_SILENT = ("debug_callback", "debug_print")
"""The user has seen what they show."""
_PLACEMENTS = ("sharding", "out_sharding")
_QUICKLY = {"xla_backend_optimization_level": 0}
"""To compile an equation takes far longer than to run it."""
_SHORTEST_VECTOR, _LONGEST_VECTOR = 1 << 10, 1 << 16


def _on_host(array: Any) -> Any:
    return array if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended) else np.array(array, order="C")


def _compiled(primitive: Any, params: tuple[tuple[str, Any], ...]) -> Callable[[list[Any]], list[Any]]:
    def bind(*arrays: Any) -> Any:
        bound = primitive.get_bind_params(dict(params))
        # Before JAX 0.10 functions come apart from the other parameters.
        functions, named = bound if isinstance(bound, tuple) else ((), bound)
        return primitive.bind(*functions, *arrays, **named)

    run = jax.jit(bind, compiler_options=_QUICKLY)
    return lambda arrays: [_on_host(it) for it in (run(*arrays) if primitive.multiple_results else [run(*arrays)])]


_stacked_keys = jax.jit(jax.numpy.stack)
_cached = functools.lru_cache(maxsize=1 << 12)(_compiled)


def _runner(own: Any, **changes: Any) -> Callable[[list[Any]], list[Any]]:
    params = tuple((name, None if name in _PLACEMENTS else value) for name, value in (own.params | changes).items())
    try:
        return _cached(own.primitive, params)
    except TypeError:
        return _compiled(own.primitive, params)


def _on_vectors(run: Callable[[list[Any]], list[Any]], shape: tuple[int, ...], arrays: list[Any]) -> list[Any]:
    """An elementwise primitive on one of two lengths, so that it need not be compiled for each shape."""
    size = math.prod(shape)
    length = _SHORTEST_VECTOR if size <= _SHORTEST_VECTOR else _LONGEST_VECTOR
    vectors = [np.ones(length, array.dtype) for array in arrays]
    for vector, array in zip(vectors, arrays, strict=True):
        vector[:size].reshape(shape)[...] = array
    return [result[:size].reshape(shape).copy() for result in run(vectors)]


@contextlib.contextmanager
def _in_loop(ops: Ops) -> Iterator[None]:
    outer = ops.iteration
    yield
    ops.iteration = outer


def _scan(ops: Ops, equation: Equation, inputs: list[Value]) -> list[Value]:
    params, rows = equation.own.params, {}
    first, count = params["num_consts"], params["num_carry"]
    carried, scanned = inputs[first : first + count], inputs[first + count :]
    with _in_loop(ops):
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            ops.iteration = turn
            outputs = run(ops, equation.bodies[0], [*inputs[:first], *carried, *(value[turn] for value in scanned)])
            carried, rows[turn] = outputs[:count], outputs[count:]
    if not rows:
        return carried + [Value(np.zeros(it.aval.shape, it.aval.dtype)) for it in equation.own.outvars[count:]]
    return carried + [
        _stacked(ops.at(equation.node), column) for column in zip(*(rows[it] for it in sorted(rows)), strict=True)
    ]


def _stacked(ops: Ops, column: Sequence[Value]) -> Value:
    if isinstance(column[0].array, np.ndarray):
        return ops.stacked(column)
    return Value(_stacked_keys([value.array for value in column]))


def _while(ops: Ops, equation: Equation, inputs: list[Value]) -> list[Value]:
    (test, body), first = equation.bodies, equation.own.params["cond_nconsts"]
    end = first + equation.own.params["body_nconsts"]
    carried, turn = inputs[end:], 0
    with _in_loop(ops):
        while (goes_on := run(ops, test, inputs[:first] + carried)[0]).array.any():
            ops.iteration, turn = turn, turn + 1
            after = run(ops, body, inputs[first:end] + carried)
            # Under vmap each row has a test of its own.
            masks = (goes_on.unsqueezed(tuple(range(len(goes_on.shape), len(it.shape)))) for it in carried)
            carried = after if goes_on.array.all() else list(map(ops.at(equation.node).where, masks, after, carried))
    return carried


def _primitive(ops: Ops, equation: Equation, inputs: list[Value]) -> list[Value]:
    own = equation.own
    name, runner = own.primitive.name, functools.partial(_runner, own)
    op = _primitives.Primitive(ops.at(equation.node), own.params, runner, [it.aval for it in own.outvars])
    if name in _primitives.SAME:
        return inputs
    execute = runner()
    if all(isinstance(value.array, np.ndarray) for value in inputs):
        if views := _primitives.views(name, op, inputs):
            return views
        if name in _primitives.ELEMENTWISE and op.results[0].size <= _LONGEST_VECTOR:
            execute = functools.partial(_on_vectors, execute, op.results[0].shape)

    def expected() -> list[Any]:
        return [np.empty(it.shape, it.dtype) for it in op.results]

    return ops.run(inputs, execute, _primitives.lowering(name, op, inputs), expected)


def _equation(ops: Ops, equation: Equation, inputs: list[Value]) -> list[Value]:
    name = equation.own.primitive.name
    if name in CALLS:
        return run(ops, equation.bodies[0], inputs)
    if name == "cond":
        return run(ops, equation.bodies[min(max(int(inputs[0].array), 0), len(equation.bodies) - 1)], inputs[1:])
    if name in _SILENT:
        return []
    return {"scan": _scan, "while": _while}.get(name, _primitive)(ops, equation, inputs)


def run(ops: Ops, block: Block, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = block.jaxpr
    constants = (
        Value(_on_host(it) if isinstance(it, jax.Array) else np.asarray(it, own.aval.dtype))
        for it, own in zip(block.consts, jaxpr.constvars, strict=True)
    )
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Value:
        return (
            Value(np.asarray(variable.val, variable.aval.dtype)) if isinstance(variable, Literal) else values[variable]
        )

    for equation in block.equations:
        own, node = equation.own, equation.node
        given = [read(it) for it in own.invars]
        if node.phase == OPTIMIZER and not equation.bodies:
            for source, value in zip(node.inputs, given, strict=True):
                ops.optimizer_reads(source, value)
        values.update(zip(own.outvars, _equation(ops, equation, given), strict=True))
        for variable in equation.last_uses:
            del values[variable]
    return [read(it) for it in jaxpr.outvars]
