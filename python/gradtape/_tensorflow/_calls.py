"""The calls of traced functions. A variable is an input, and if the function writes to it, an output too."""

import contextlib
import functools
import re
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from gradtape._arrays import _call
from gradtape._arrays._array import Array
from gradtape._arrays._call import Region
from gradtape._arrays._graph import BACKWARD, FORWARD, OPTIMIZER, Node
from gradtape._arrays._memory import Memory, is_finite
from gradtape._arrays._ops import Ops
from gradtape._arrays._recorder import Failure, Open, is_out_of_memory
from gradtape._arrays._step import Backward, Update
from gradtape._arrays._value import Value
from gradtape._lines import describe_line
from gradtape._options import as_text
from gradtape._patching import Function as Callee
from gradtape._tensorflow import _batches, _memory, _tracing, _variables
from gradtape._tensorflow._function import Function, forget_lines, variables_of
from gradtape._tensorflow._interpreter import Interpreter, Variable
from gradtape._tensorflow._twin import Derivative, Twin

if TYPE_CHECKING:
    from gradtape._tensorflow._session import Session

_NODE = re.compile(r"\{\{node (\S+?)\}\}")
_twins = weakref.WeakKeyDictionary[Any, Twin]()
"""They outlast a recording, since a twin that draws has the function's generators from then on."""


class _Thread(threading.local):
    is_in_call = False


class Call(_call.Call):
    def __init__(
        self, region: Region, inputs: Sequence[Array], function: Function, args: Sequence[Any], compiled: Callee
    ) -> None:
        super().__init__(region, inputs)
        self.function, self.args, self._compiled = function, args, compiled
        self.tapped: dict[Any, deque[list[Any]]] = {}
        self.failing, self.draws = 0, function.draws
        self._is_variable = [_memory.dtype_of_variable(it) is not None for it in args]

    def run(self, ops: Ops, inputs: list[Value]) -> list[Value | None]:
        tapped = {op: deque(each) for op, each in self.tapped.items()}
        function, interpreter = self.function, Interpreter(ops, tapped, self.function.loss)
        given = [Variable(value) if is_it else value for value, is_it in zip(inputs, self._is_variable, strict=True)]
        outputs = [it if isinstance(it, Value) else None for it in interpreter.run(function.block, given)]
        written = (it.value for at in function.written if isinstance(it := given[at], Variable))
        return [*outputs, *written, *interpreter.losses[self.failing : self.failing + 1], None]

    def squares(self, arrays: list[Any], factors: list[float], constant: float) -> tuple[float, float]:
        wide = [tf.cast(array, tf.float64 if array.dtype == np.float64 else tf.float32) for array in arrays]
        total = sum((factor * array for factor, array in zip(factors, wide, strict=True)), constant)
        return tuple((2 * tf.stack([tf.nn.l2_loss(total), tf.nn.l2_loss(wide[0])])).numpy().tolist())

    def recurs(self) -> bool | None:
        operations = (it for block in self.function.block.all_blocks() for it in block.operations)
        takers, args = [it.own for it in operations if it.is_unrepeatable], list(self.args)
        if takers:
            handles = [at for at, it in enumerate(args) if it.dtype == tf.resource and not self._is_variable[at]]
            takes_only_batches = len(handles) == 1 and all(op.type in _batches.TAKE_A_BATCH for op in takers)
            if not takes_only_batches or (iterator := _batches.iterator_over(takers, self.tapped)) is None:
                return None
            args[handles[0]] = iterator._iterator_resource
        copies = {
            at: tf.Variable(self.inputs[at].memory.on_host()) for at, is_it in enumerate(self._is_variable) if is_it
        }
        results = self._compiled(*(copies[at].handle if at in copies else own for at, own in enumerate(args))) or []
        tensors = [*results, *(copies[at].read_value() for at in self.function.written)]
        return not all(is_finite(_memory.on_host(it)) for it in tensors if _memory.is_plain(it))


class Calls:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._functions = weakref.WeakKeyDictionary[Any, tuple[Function, dict[Any, Region]]]()
        self.thread = _Thread()

    def _function_of(self, atomic: Any, args: Sequence[Any]) -> tuple[Function, dict[Any, Region]]:
        if (known := self._functions.get(atomic)) is None:
            variables = [at for at, tensor in enumerate(args) if _memory.dtype_of_variable(tensor) is not None]
            known = self._functions[atomic] = Function(atomic, variables), {}
            if atomic not in _twins:
                _twins[atomic] = Twin(known[0].block)
            for variable in variables_of(atomic.graph).values():
                self._session.variables.name(variable)
        return known

    def _prepare(self, atomic: Any, args: Sequence[Any], compiled: Callee) -> Call | None:
        function, regions = self._function_of(atomic, args)
        is_differentiated = self._session.eager.tapes > 0 or _tracing.now.is_backward
        trains = function.graph.has_backward or is_differentiated
        if (opened := self._session.recording(trains=trains, is_of_program=True)) is None:
            return None
        inputs = self._session.variables.arrays_of(opened, args)
        updates = not trains and any(array.is_of_gradients for array in inputs)
        lines = _tracing.lines_of(traceback.walk_stack(sys._getframe()))
        key = lines, BACKWARD if _tracing.now.is_backward else OPTIMIZER if updates else FORWARD
        if (region := regions.get(key)) is None:
            frames = tuple(describe_line(*line) for line in lines)
            region = regions[key] = Region(
                opened.native, function.graph, Node("tf.function", [], frames, (), key[1]), function.closed
            )
            if function.closed:
                self._session.notice(f"gradtape cannot see inside {atomic.graph.name}, since {function.closed}.")
        call = Call(region, inputs, function, args, compiled)
        call.is_differentiated = is_differentiated
        opened.step.will_call(call)
        _variables.make_room([inputs[at].memory for at in function.written])
        call.pins = [array.memory.pin() for array in inputs]
        return call

    def _backward(
        self, opened: Open, call: Call, derivatives: list[Derivative], outputs: list[Array | None]
    ) -> Backward:
        """It adds the loss to the outputs."""
        function = call.function
        if not derivatives:
            # Under XLA it is seen only if the function returns it.
            own = (
                at
                for at, port in enumerate(function.graph.outputs[: len(outputs)])
                if port.node is function.graph.outputs[-1].node
            )
            return Backward(outputs[at] if function.loss is not None and (at := next(own, None)) is not None else None)
        call.failing = next((at for at, it in enumerate(derivatives) if not it.is_finite()), len(derivatives) - 1)
        loss, norms = derivatives[call.failing]
        array = (
            None if loss is None or function.loss is None else Array(opened.native, _memory.memory_of(loss, holds=True))
        )
        outputs += [array] if array else []
        gradients = [
            Update(parameter, Array(opened.native, Memory.of(np.asarray(norms[id(handle)], np.float32))), "")
            for handle, parameter in zip(call.args, call.inputs, strict=True)
            if id(handle) in norms
        ]
        losses = [np.nan if it.loss is None else float(it.loss) for it in derivatives] if len(derivatives) > 1 else []
        return Backward(array, gradients, losses, call.failing)

    def _finish(self, opened: Open, call: Call, results: Sequence[Any], derivatives: list[Derivative]) -> None:
        outputs = [
            None
            if not _memory.is_plain(it) or opened.arrays.get(it)
            else opened.arrays.add(it, Array(opened.native, _memory.memory_of(it)))
            for it in results
        ]
        written = call.function.written
        new = self._session.variables.have_changed(opened, [call.args[at] for at in written])
        updates = [Update(call.inputs[at], array, "") for at, array in zip(written, new, strict=True)]
        for old, array, _ in updates:
            array.variable = old.variable
        outputs += new
        opened.step.called(call, outputs, updates, self._backward(opened, call, derivatives, outputs))
        opened.step.apply_update()

    def _failed(self, opened: Open, call: Call, error: Any) -> None:
        message, nodes = as_text(str(error.message)), call.function.nodes_of_ops
        if is_out_of_memory(message):
            named = (node for op, node in nodes.items() if any(it.endswith(op.name) for it in _NODE.findall(message)))
            call.record_refusal(opened.native, next(named, None), message)
        elif not isinstance(error, tf.errors.OutOfRangeError):
            opened.step.failed(call, message)
        self._session.recorder.failure = Failure(call.recorded, message)

    def _after(self, call: Call, twin: Twin, results: Sequence[Any], error: Exception | None) -> None:
        with self._session.own_work(), record.stop_recording():
            call.tapped, derivatives = twin.drain()
            if (opened := self._session.recorder.opened) is not None:
                self._finish(opened, call, results, derivatives) if error is None else self._failed(opened, call, error)
                self._session.hear_news()

    def call(self, original: Callee, atomic: Any, args: Sequence[Any]) -> Any:
        session, call = self._session, None
        if session.is_watching() and not self.thread.is_in_call:
            with session.own_work(), record.stop_recording():
                call = self._prepare(atomic, args, lambda *copies: original(atomic, *copies))
        if call is None:
            return _call_unwatched(original, atomic, args)
        twin, self.thread.is_in_call = _twins[atomic], True
        try:
            results = original(twin.function or atomic, *args)
        except tf.errors.OpError as error:
            self._after(call, twin, [], error)
            raise
        finally:
            self.thread.is_in_call = False
        self._after(call, twin, results or [], None)
        return results

    def install(self, undo: contextlib.ExitStack) -> None:
        _patch_for_good()
        _watching.append(self)
        undo.callback(_watching.remove, self)
        undo.callback(self._functions.clear)
        undo.callback(forget_lines)


_watching: list[Calls] = []


def _call_unwatched(original: Callee, atomic: Any, args: Sequence[Any]) -> Any:
    if (twin := _twins.get(atomic)) is None or not twin.draws:
        return original(atomic, *args)
    try:
        return original(twin.function or atomic, *args)
    finally:
        with record.stop_recording():
            twin.drain()


@functools.cache
def _patch_for_good() -> None:
    original = AtomicFunction.call_flat

    @functools.wraps(original)
    def call_flat(atomic: Any, *args: Any) -> Any:
        if not tf.executing_eagerly():
            return original(atomic, *args)
        return _watching[-1].call(original, atomic, args) if _watching else _call_unwatched(original, atomic, args)

    AtomicFunction.call_flat = call_flat
