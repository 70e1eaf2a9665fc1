"""A copy of a function that also sets aside what a call would not show: draws, batches, losses and gradients' norms.

The copy computes the same. Each tap is a `Stage` op, which works inside loops and branches too. XLA has no such op.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from gradtape._tensorflow import _tracing
from gradtape._tensorflow._batches import TAKE_A_BATCH
from gradtape._tensorflow._function import BODIES, Block, is_random

_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessIf": "If",
    "StatelessCase": "Case",
    "StatelessWhile": "While",
}
_CPU = "/device:CPU:0"
_MOST_ELEMENTS_IN_A_LOOP = 1 << 26
"""For one op's tap. One call may run through a whole data set."""
_LIKELY_SIZE = 64
"""Of a dimension that is not known."""
_numbers = itertools.count()


class Tap(NamedTuple):
    name: str
    dtypes: list[Any]
    is_bounded: bool
    """Each of its tensors is a stack of one, or of none once it is full."""

    def drain(self) -> deque[list[Any]]:
        where = {"dtypes": self.dtypes, "shared_name": self.name}
        with tf.device(_CPU):
            turns = [tf.raw_ops.Unstage(**where) for _ in range(int(tf.raw_ops.StageSize(**where)))]
            if not self.is_bounded:
                return deque(turns)
            kept = itertools.takewhile(lambda tensors: tensors[0].shape[0], turns)
            return deque([tf.raw_ops.Reshape(tensor=it, shape=it.shape[1:]) for it in tensors] for tensors in kept)


def _most_turns(op: Any) -> int:
    shapes = op.get_attr("output_shapes") if "output_shapes" in op.node_def.attr else [it.shape for it in op.outputs]
    known = (tf.TensorShape(shape) for shape in shapes)
    elements = sum(
        math.prod(it or _LIKELY_SIZE for it in ([None] * 3 if shape.rank is None else shape)) for shape in known
    )
    return max(_MOST_ELEMENTS_IN_A_LOOP // elements, 1)


class Derivative(NamedTuple):
    """What one run of a tape gave."""

    loss: Any
    norms: dict[int, float]
    """By the ids of their variables' handles."""

    def is_finite(self) -> bool:
        return all(map(math.isfinite, [0.0 if self.loss is None else float(self.loss), *self.norms.values()]))


def _output_names(op: Any) -> Iterator[str]:
    """As a function's definition has them."""
    for output in op.op_def.output_arg:
        listed = len(op.get_attr(output.type_list_attr)) if output.type_list_attr else 1
        count = op.get_attr(output.number_attr) if output.number_attr else listed
        yield from (f"{op.name}:{output.name}:{at}" for at in range(count))


class _Copy(AtomicFunction):  # type: ignore[misc]
    original_name: bytes

    @property
    def graph_debug_info(self) -> Any:
        """TensorFlow puts the lines in it into an error's message."""
        return context.context().get_graph_debug_info(self.original_name)


class _Definition:
    """Of one block, while taps are added."""

    def __init__(self, block: Block) -> None:
        self._original = cast(Any, block.function())
        self.own = copy.deepcopy(self._original.cached_definition)
        self.own.signature.name += f"_tapped_{next(_numbers)}"
        self.nodes = {node.name: node for node in self.own.node_def}
        self.must_run: list[str] = []

    def has(self, op: Any) -> bool:
        return op.name in self.nodes and self.nodes[op.name].op == op.type

    def _add(self, op: str, inputs: Sequence[str], **dtypes: Any) -> Any:
        node = self.own.node_def.add(name=f"gradtape/{op}_{len(self.own.node_def)}", op=op, input=inputs)
        for name, dtype in dtypes.items():
            node.attr[name].type = dtype.as_datatype_enum
        return node

    @staticmethod
    def name_of(tensor: Any) -> str:
        return str(list(_output_names(tensor.op))[tensor.value_index])

    def half_squares(self, tensor: Any) -> str:
        name = self.name_of(tensor)
        if tensor.dtype != tf.float32:
            name = self._add("Cast", [name], SrcT=tensor.dtype, DstT=tf.float32).name + ":y:0"
        return f"{self._add('L2Loss', [name], T=tf.float32).name}:output:0"

    def _on_stage(self, op: str, inputs: Sequence[str], tap: Tap) -> Any:
        node = self._add(op, inputs)
        node.device, node.attr["shared_name"].s = _CPU, tap.name.encode()
        node.attr["dtypes"].list.type.extend(dtype.as_datatype_enum for dtype in tap.dtypes)
        return node

    def _constant(self, value: int | list[int]) -> str:
        node = self._add("Const", [], dtype=tf.int32)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int32))
        return f"{node.name}:output:0"

    def _stack_of_one(self, name: str, dtype: Any) -> str:
        """`ExpandDims` refuses an optional batch, and the optimizer turns `Pack` into that."""
        shape = self._add("Shape", [name], T=dtype, out_type=tf.int32).name + ":output:0"
        longer = self._add("ConcatV2", [self._constant([1]), shape, self._constant(0)], T=tf.int32, Tidx=tf.int32)
        longer.attr["N"].i = 2
        stack = self._add("Reshape", [name, f"{longer.name}:output:0"], T=dtype, Tshape=tf.int32)
        stack.device = _CPU
        return f"{stack.name}:output:0"

    def _while_there_is_room(self, names: Sequence[str], tap: Tap, most: int) -> Iterator[str]:
        zero, one, turns = self._constant(0), self._constant(1), self._on_stage("StageSize", [], tap).name + ":size:0"
        has_room = self._add("Less", [turns, self._constant(most)], T=tf.int32).name + ":z:0"
        count = self._add("Cast", [has_room], SrcT=tf.bool, DstT=tf.int32).name + ":y:0"
        rows = self._add("Range", [zero, count, one], Tidx=tf.int32).name + ":output:0"
        for name, dtype in zip(names, tap.dtypes, strict=True):
            inputs = [self._stack_of_one(name, dtype), rows, zero]
            kept = self._add("GatherV2", inputs, Tparams=dtype, Tindices=tf.int32, Taxis=tf.int32)
            kept.device = _CPU
            yield f"{kept.name}:output:0"

    def tap(self, names: Sequence[str], dtypes: list[Any], most: int | None = None) -> Tap:
        """It keeps the `most` first of a loop's turns."""
        tap = Tap(f"gradtape_{next(_numbers)}", dtypes, most is not None)
        inputs = names if most is None else list(self._while_there_is_room(names, tap, most))
        self.must_run.append(self._on_stage("Stage", inputs, tap).name)
        return tap

    def finish(self, children: list[Any]) -> Any:
        own, original = self.own, self._original
        own.signature.is_stateful = True
        for name in self.must_run:
            if name not in own.control_ret.values():
                own.control_ret[name] = name
                own.signature.control_output.append(name)
        # The next turn of a loop must not get ahead of this one's taps.
        read = {name.lstrip("^").partition(":")[0] for node in own.node_def for name in node.input}
        for node in (self.nodes.get(name.partition(":")[0]) for name in own.ret.values()):
            if node is not None and node.op == "Identity" and node.name not in read:
                node.input.extend(f"^{name}" for name in self.must_run)
        context.context().add_function_def(own)
        kept = [*original.children, *children]
        function = _Copy(
            own.signature.name, context.context(), original.function_type, kept, original._call_options, original.graph
        )
        function.original_name = original.name
        return function


class Twin:
    def __init__(self, block: Block) -> None:
        self._taps: dict[Any, Tap] = {}
        """By their ops."""
        self._tapes: list[tuple[Tap, bool, list[int]]] = []
        self._copies: dict[Any, Any] = {}
        ops = [it.own for each in block.all_blocks() for it in each.operations]
        self.draws = any(map(is_random, ops))
        # A copy's generators start afresh, which changes the draws of a function that has been called.
        is_old = self.draws and not all(map(_tracing.notes_of, ops))
        self.function = None if is_old else self._copy_of(block, is_in_loop=False)

    def _copy_of(self, block: Block, *, is_in_loop: bool) -> Any:
        """`None` if it needs no tap."""
        if block.graph not in self._copies:
            self._copies[block.graph] = None if block.is_xla else self._tapped(block, is_in_loop=is_in_loop)
        return self._copies[block.graph]

    def _tapped(self, block: Block, *, is_in_loop: bool) -> Any:
        definition, children = _Definition(block), []
        for operation in (it for it in block.operations if definition.has(it.own)):
            op, node = operation.own, definition.nodes[operation.own.name]
            if operation.is_unrepeatable and op.outputs:
                is_bounded = is_in_loop and (is_random(op) or op.type in TAKE_A_BATCH)
                dtypes, most = [tensor.dtype for tensor in op.outputs], _most_turns(op) if is_bounded else None
                self._taps[op] = definition.tap(list(_output_names(op)), dtypes, most)
            attributes = (node.attr[name] for name in BODIES.get(op.type, ()))
            named = [each for it in attributes for each in (it.list.func if it.HasField("list") else [it.func])]
            for body, attribute in zip(operation.bodies, named, strict=True):
                if (tapped := self._copy_of(body, is_in_loop=is_in_loop or op.type.endswith("While"))) is not None:
                    attribute.name, node.op = tapped.name, _STATEFUL.get(node.op, node.op)
                    definition.must_run.append(node.name)
                    children.append(tapped)
        for loss, gradients in _tracing.tapes_of(block.graph):
            losses = [loss] if loss is not None and definition.has(loss.op) else []
            own = {key: gradient for key, gradient in gradients if definition.has(gradient.op)}
            if names := [*map(definition.name_of, losses), *map(definition.half_squares, own.values())]:
                tap = definition.tap(names, [it.dtype for it in losses] + [tf.float32] * len(own))
                self._tapes.append((tap, bool(losses), list(own)))
        return definition.finish(children) if definition.must_run else None

    def drain(self) -> tuple[dict[Any, deque[list[Any]]], list[Derivative]]:
        """What each unrepeatable op gave in the latest call, and its derivatives."""
        return {op: tap.drain() for op, tap in self._taps.items()}, self._derivatives()

    def _derivatives(self) -> list[Derivative]:
        """One for each step. A step with several tapes has the last one's loss."""
        found: list[Derivative] = []
        for tap, has_loss, keys in self._tapes:
            for at, values in enumerate(tap.drain()):
                norms = {key: math.sqrt(2 * float(half)) for key, half in zip(keys, values[has_loss:], strict=True)}
                earlier = found[at] if at < len(found) else Derivative(None, {})
                found[at : at + 1] = [Derivative(values[0] if has_loss else earlier.loss, earlier.norms | norms)]
        return found
