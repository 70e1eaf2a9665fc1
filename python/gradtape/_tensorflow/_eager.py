"""Ops outside any function. TensorFlow tells of each once it has run."""

import contextlib
import re
import sys
import traceback
import weakref
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import resource_variable_ops

from gradtape import _keras
from gradtape._arrays._array import PARAMETER, Array
from gradtape._arrays._graph import BACKWARD, FORWARD, OPTIMIZER, Node
from gradtape._arrays._memory import Memory, is_float
from gradtape._arrays._ops import Ops
from gradtape._arrays._recorder import Open
from gradtape._arrays._sites import Op, Sites, assignment
from gradtape._arrays._step import Update, role_of
from gradtape._arrays._value import Value
from gradtape._endings import Frames
from gradtape._lines import describe_line
from gradtape._native import RecordedOp
from gradtape._patching import Function, wrapped
from gradtape._tensorflow import _kernels, _memory, _tracing
from gradtape._tensorflow._kernels import Kernel

if TYPE_CHECKING:
    from gradtape._tensorflow._session import Session

_OP = re.compile(r"\[Op:(\w+)\]")
_OF_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VarHandleOp", "DestroyResourceOp"}


class Eager:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.tapes = 0
        """How many are recording."""
        self._sites: Sites | None = None
        self._nodes: dict[Any, Node] = {}
        self._users = weakref.WeakKeyDictionary[Array, dict[str, Node]]()
        """Under a tape, the latest op of each type to read or give an array."""

    def _node(self, name: str, phase: str) -> Node:
        forward = _tracing.now.forward if isinstance(_tracing.now.forward, Node) else None
        stack = traceback.walk_stack(sys._getframe())
        own = takewhile(lambda call: call[0].f_code.co_filename != _tracing.__file__, stack)
        lines = _tracing.lines_of(own if forward else stack)
        key = name, phase, lines, _keras.running_layers(), forward
        if (node := self._nodes.get(key)) is None:
            frames = tuple(describe_line(*line) for line in lines)
            is_built_in = all(frame.library for frame in frames)
            node = self._nodes[key] = Node(
                f"tf.{name}", [], frames, key[3], phase, _kernels.meaning_of(name), forward if is_built_in else None
            )
        return node

    def _sites_of(self, opened: Open) -> Sites:
        self._sites = self._sites or Sites(opened.native, Node(None), is_run_again=False)
        return self._sites

    def find_forward(self, name: str, inputs: Any, outputs: Any) -> Node | None:
        """The tape keeps only the tensors that a gradient needs, so it may not be found."""
        opened = self._session.recorder.opened
        arrays = (opened and opened.arrays.get(tensor) for tensor in [*(outputs or ()), *(inputs or ())])
        return next((node for array in arrays if array and (node := self._users.get(array, {}).get(name))), None)

    def _array_of(self, opened: Open, tensor: Any) -> Array | None:
        """`None` for a shape or a number that no op has made."""
        if (array := opened.arrays.get(tensor)) is not None or not _memory.is_plain(tensor):
            return array
        is_data = tensor.shape.num_elements() > (1 if tensor.dtype.is_floating else 8)
        return opened.arrays.add(tensor, Array(opened.native, _memory.memory_of(tensor))) if is_data else None

    def _record(
        self, opened: Open, name: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: Sequence[Any]
    ) -> None:
        variables, handles = self._session.variables, [it for it in inputs if _memory.dtype_of_variable(it) is not None]
        if name == "ReadVariableOp":
            for array in variables.arrays_of(opened, handles):
                opened.arrays.add(outputs[0], array)
                if array.variable and array.variable.is_trainable:
                    opened.step.label(array, PARAMETER, "")
            return
        if outputs:
            variables.arrays_of(opened, handles)
        arrays = [self._array_of(opened, tensor) for tensor in inputs]
        written = [] if outputs else [(handle, opened.arrays.get(handle)) for handle in handles]
        if not any(arrays) or not all(old for _, old in written) or not all(map(_memory.is_plain, outputs)):
            return
        values = [
            array.value() if array else Value(_memory.on_host(tensor))
            for array, tensor in zip(arrays, inputs, strict=True)
        ]
        results = [_memory.on_host(it) for it in outputs] + [
            it.on_host() for it in _memory.read([handle for handle, _ in written])
        ]
        is_of_gradients = _tracing.now.is_backward or any(array.is_of_gradients for array in arrays if array)
        node = self._node(name, BACKWARD if _tracing.now.is_backward else OPTIMIZER if is_of_gradients else FORWARD)
        ops = Ops(opened.native, self._sites_of(opened)).at(node)
        made = [
            Array(opened.native, Memory.of(it.array), it.storage) if it.storage else None
            for it in ops.record(values, results, self._lowering(name, Kernel(ops, attributes), values))
        ]
        for new, tensor in zip(made, [*outputs, *(handle for handle, _ in written)], strict=True):
            if new is not None:
                new.is_of_gradients = is_of_gradients
                opened.arrays.add(tensor, new)
        for array in (it for it in arrays + made if it and self.tapes):
            self._users.setdefault(array, {})[name] = node
        for (_, old), new in zip(written, made[len(outputs) :], strict=True):
            if old is not None and new is not None:
                new.variable = old.variable
                if role := old.role or role_of(Update(old, new, "")):
                    opened.step.assign(
                        self._sites_of(opened).of(node, assignment(node.name or "")), [(Update(old, new, ""), role)]
                    )

    @staticmethod
    def _lowering(name: str, kernel: Kernel, values: list[Value]) -> Any:
        def lower(outputs: list[Value]) -> None:
            views = (
                values[-1:]
                if name == "AssignVariableOp"
                else values
                if name in _kernels.SAME
                else _kernels.views(name, kernel, values)
            )
            if views:
                for view, output in zip(views, outputs, strict=False):
                    kernel.ops.clone(view, out=output)
            elif own := _kernels.lowering(name, kernel, values):
                own(outputs)

        return lower

    def _op_ran(self, name: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        session = self._session
        if graph is not None or not session.is_watching() or session.calls.thread.is_in_call:
            return
        name = name.decode() if isinstance(name, bytes) else name
        if name in _OF_NO_VALUES or "Random" in name or not all(isinstance(it, tf.Tensor) for it in inputs):
            return
        with session.own_work(), record.stop_recording():
            if (opened := session.recording(trains=self.tapes > 0, is_of_program=False)) is not None:
                attributes = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
                self._record(opened, name, inputs, attributes, outputs or [])
                session.hear_news()

    def record_refused_op(self, opened: Open, message: str, frames: Frames) -> RecordedOp | None:
        """TensorFlow tells of no op that raises. But its message names one, whose inputs are lost."""
        if (said := _OP.search(message)) is None:
            return None
        node = Node(f"tf.{said[1]}", [], tuple(describe_line(*line) for line in _tracing.lines_of(frames)))
        return opened.native.op(self._sites_of(opened).of(node), (), [], None, message)

    def _is_eager(self) -> bool:
        return self._session.is_watching() and tf.executing_eagerly()

    def _watch_start(self, original: Function) -> Function:
        def push(tape: Any) -> None:
            original(tape)
            if self._is_eager():
                self.tapes += 1
                with self._session.own_work():
                    if self.tapes == 1 and (opened := self._session.recording(trains=True, is_of_program=True)):
                        opened.step.forward_begins(0, is_updated=True)

        return push

    def _watch_end(self, original: Function) -> Function:
        def pop(tape: Any) -> None:
            original(tape)
            self.tapes -= self.tapes > 0 and tf.executing_eagerly()

        return pop

    def _watch_gradient(self, original: Function) -> Function:
        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            session = self._session
            if self._is_eager():
                with session.own_work():
                    if opened := session.recorder.opened:
                        losses = [opened.arrays.get(it) for it in tf.nest.flatten(target)]
                        site = self._sites_of(opened).of(self._node("GradientTape", FORWARD), Op("gradtape.backward"))
                        opened.step.backward_begins(site, [it for it in losses if it and is_float(it.memory.dtype)])
            with _tracing.differentiating(None):
                gradients = original(tape, target, sources, *args, **kwargs)
            with session.own_work():
                if not tf.executing_eagerly():
                    _tracing.note_tape(target, sources, gradients)
                elif opened := session.recorder.opened:
                    pairs = (
                        (opened.arrays.get(handle), opened.arrays.get(own))
                        for handle, own in _tracing.pairs_of(sources, gradients)
                    )
                    opened.step.backward_ends([Update(old, new, "") for old, new in pairs if old and new])
            return gradients

        return tf.autograph.experimental.do_not_convert(gradient)  # type: ignore[no-any-return]

    def _watch_reads(self, original: Function) -> Function:
        """An op is given only a variable's handle, which has no name."""

        def accessed(variable: Any) -> None:
            with contextlib.suppress(Exception):
                if not self._session.variables.is_named(variable.handle):
                    self._session.variables.name(variable)
            original(variable)

        return accessed

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(wrapped(tf.GradientTape, "_push_tape", self._watch_start))
        undo.enter_context(wrapped(tf.GradientTape, "_pop_tape", self._watch_end))
        undo.enter_context(wrapped(tf.GradientTape, "gradient", self._watch_gradient))
        undo.enter_context(wrapped(resource_variable_ops, "variable_accessed", self._watch_reads))
        op_callbacks.add_op_callback(self._op_ran)
        undo.callback(lambda: self._session.is_on_its_thread() and op_callbacks.remove_op_callback(self._op_ran))
