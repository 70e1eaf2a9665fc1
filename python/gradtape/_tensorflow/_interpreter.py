"""Running a traced function op by op. TensorFlow computes each, and the program's variables stay as they are."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import ops as framework

from gradtape._arrays._graph import BACKWARD, OPTIMIZER
from gradtape._arrays._ops import CannotLowerError, Ops
from gradtape._arrays._value import Value
from gradtape._tensorflow import _batches, _kernels, _variants
from gradtape._tensorflow._function import Block, Operation, is_random
from gradtape._tensorflow._kernels import Kernel
from gradtape._tensorflow._memory import on_host

_SEEDS = itertools.count(1)


@dataclass
class Variable:
    value: Value


def as_tensor(array: Any, dtype: Any) -> Any:
    return array if isinstance(array, tf.Tensor) else tf.constant(array, dtype)


def _executed(op: Any, attributes: dict[str, Any], tensors: Sequence[Any]) -> list[Any]:
    flat = tuple(item for pair in attributes.items() for item in pair)
    return execute.quick_execute(op.type, len(op.outputs), list(tensors), flat, context.context()) or []


class Interpreter:
    def __init__(self, ops: Ops, tapped: dict[Any, deque[list[Any]]], loss: Any) -> None:
        """`tapped` has what each unrepeatable op gave in the call."""
        self._ops, self._tapped, self._loss = ops, tapped, loss
        self.losses: list[Value] = []
        self._attributes = functools.cache(
            lambda op: {it.name: op.get_attr(it.name) for it in op.op_def.attr if it.name in op.node_def.attr}
        )
        self._constant = functools.cache(lambda op: Value(np.asarray(tf.make_ndarray(op.get_attr("value")))))
        self._alone = functools.cache(self._compiled_alone)

    def run(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        graph = block.graph
        values = {tensor.op: [value] for tensor, value in zip(graph.inputs, inputs, strict=True)}
        for operation in block.operations:
            op = operation.own
            given = [values[it.op][it.value_index] for it in op.inputs]
            if operation.node.phase == OPTIMIZER and not operation.bodies:
                for source, tensor, value in zip(operation.node.inputs, op.inputs, given, strict=False):
                    if isinstance(value, Value) and tensor.dtype.is_floating:
                        self._ops.optimizer_reads(source, value, tensor.value_index)
            values[op] = self._operation(operation, given, block)
            if self._loss is not None and op is self._loss.op:
                self.losses.append(values[op][self._loss.value_index])
            for done in operation.last_uses:
                del values[done.own]
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _loop(self, operation: Operation, carried: list[Any]) -> list[Any]:
        (test, body), outer = operation.bodies, self._ops.iteration
        # The third input of a gradient's loop is how often its forward loop ran.
        is_reversed = operation.node.phase == BACKWARD and operation.own.name.endswith("_grad")
        turns = itertools.count(int(carried[2].array) - 1, -1) if is_reversed else itertools.count()
        while self.run(test, carried)[0].array:
            self._ops.iteration = next(turns)
            carried = self.run(body, carried)
        self._ops.iteration = outer
        return carried

    def _operation(self, operation: Operation, inputs: list[Any], block: Block) -> list[Any]:
        op, bodies, ops = operation.own, operation.bodies, self._ops.at(operation.node)
        if op.type.endswith("PartitionedCall"):
            return self.run(bodies[0], inputs)
        if op.type.endswith("While"):
            return self._loop(operation, inputs)
        if bodies:
            chosen = int(inputs[0].array != 0 if op.type.endswith("If") else inputs[0].array)
            return self.run(bodies[chosen if 0 <= chosen < len(bodies) else -1], inputs[1:])
        if op.type == "Const":
            return [self._constant(op)]
        if op.type in _kernels.SAME:
            return inputs[: len(op.outputs)]
        if op.type in _variants.OPS:
            return _variants.OPS[op.type](ops, op, *inputs)
        if op.type == "ZerosLike":
            return [_variants.zeros_like(inputs[0])]
        if op.type == "FakeParam":
            return [None]
        if op.type == "AddN" and not isinstance(inputs[0], Value):
            return [functools.reduce(functools.partial(_variants.added, ops), inputs)]
        if operation.is_unrepeatable:
            return self._unrepeatable(op, inputs)
        if any(isinstance(value, Variable) for value in inputs):
            return self._on_variables(op, inputs)
        if not all(isinstance(value, Value) for value in inputs):
            raise CannotLowerError
        # XLA draws other numbers from the same seeds.
        is_xla_draw = block.is_xla and op.type.startswith(("StatelessRandom", "StatelessTruncated"))
        return self._kernel(
            op, inputs, self._alone(op) if is_xla_draw else functools.partial(_executed, op, self._attributes(op))
        )

    @staticmethod
    def _compiled_alone(op: Any) -> Callable[[Sequence[Any]], list[Any]]:
        def alone(tensors: Sequence[Any]) -> Any:
            return (
                framework.get_default_graph()
                ._create_op_internal(op.type, tensors, attrs=dict(op.node_def.attr))
                .outputs
            )

        return tf.function(alone, jit_compile=True, autograph=False)  # type: ignore[no-any-return]

    def _kernel(self, op: Any, inputs: list[Value], run: Callable[[Sequence[Any]], list[Any]]) -> list[Value]:
        def execute(arrays: Sequence[Any]) -> list[Any]:
            return [on_host(it) for it in run(list(map(as_tensor, arrays, [it.dtype for it in op.inputs])))]

        if "Random" in op.type or op.type in _kernels.DRAWS_BESIDES:
            return [Value(array) for array in execute([value.array for value in inputs])]
        kernel = Kernel(self._ops, self._attributes(op))
        if views := _kernels.views(op.type, kernel, inputs):
            return views
        return self._ops.run(inputs, execute, _kernels.lowering(op.type, kernel, inputs), lambda: _expected(op))

    def _unrepeatable(self, op: Any, inputs: list[Any]) -> list[Any]:
        if self._tapped.get(op):
            tensors = self._tapped[op].popleft()
        elif not op.outputs:
            return []
        elif is_random(op):
            self._ops.has_other_draws = True
            attributes = self._attributes(op) | {"seed": 1, "seed2": next(_SEEDS)}
            tensors = _executed(
                op, attributes, [as_tensor(it.array, own.dtype) for it, own in zip(inputs, op.inputs, strict=True)]
            )
        else:
            raise CannotLowerError
        if op.type == "IteratorGetNextAsOptional":
            batch = _batches.batch_in(op, tensors)
            return [_variants.Optional(None if batch is None else [self._ops.stored(on_host(it)) for it in batch])]
        arrays = [on_host(tensor) for tensor in tensors]
        if is_random(op):
            return [Value(array) for array in arrays]
        own = [value for value in inputs if isinstance(value, Value) and value.storage is not None]
        return self._ops.record(own, arrays, None) if own else [self._ops.stored(array) for array in arrays]

    def _on_variables(self, op: Any, inputs: list[Any]) -> list[Value]:
        variables = [value for value in inputs if isinstance(value, Variable)]
        values = [value.value if isinstance(value, Variable) else value for value in inputs]
        match op.type:
            case "ReadVariableOp":
                return values
            case "AssignVariableOp":
                variables[0].value = values[1]
                return []
            case "VariableShape":
                return [Value(np.asarray(values[0].shape, op.outputs[0].dtype.as_numpy_dtype))]
            case "VarIsInitializedOp":
                return [Value(np.asarray(True))]
            case "DisableCopyOnRead":
                return []

        def execute(arrays: Sequence[Any]) -> list[Any]:
            copies = {at: tf.Variable(arrays[at]) for at, value in enumerate(inputs) if isinstance(value, Variable)}
            tensors = [
                copies[at].handle if at in copies else as_tensor(arrays[at], own.dtype)
                for at, own in enumerate(op.inputs)
            ]
            return [
                on_host(it)
                for it in _executed(op, self._attributes(op), tensors) or [it.read_value() for it in copies.values()]
            ]

        lowering = _kernels.lowering(op.type, Kernel(self._ops, self._attributes(op)), values)
        results = self._ops.run(values, execute, lowering, lambda: _expected(op) or [values[0].array])
        if op.outputs:
            return results
        for variable, result in zip(variables, results, strict=True):
            variable.value = result
        return []


def _expected(op: Any) -> list[Any]:
    shapes = ([size or 1 for size in it.shape] if it.shape.rank is not None else [] for it in op.outputs)
    return [np.empty(shape, it.dtype.as_numpy_dtype) for shape, it in zip(shapes, op.outputs, strict=True)]
