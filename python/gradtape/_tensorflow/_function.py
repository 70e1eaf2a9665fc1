"""A traced function as a graph, and as ops that can be run one by one."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from gradtape._arrays._graph import BACKWARD, FORWARD, Graph, Node, Port
from gradtape._lines import Frame, describe_line
from gradtape._tensorflow import _tracing
from gradtape._tensorflow._kernels import meaning_of

BODIES = {
    "PartitionedCall": ("f",),
    "StatefulPartitionedCall": ("f",),
    "If": ("else_branch", "then_branch"),
    "StatelessIf": ("else_branch", "then_branch"),
    "Case": ("branches",),
    "StatelessCase": ("branches",),
    "While": ("cond", "body"),
    "StatelessWhile": ("cond", "body"),
}
"""The attributes that name them."""
_OVER_A_DATASET = ("ReduceDataset", "ScanDataset")
_READS = (
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "VarIsInitializedOp",
    "DisableCopyOnRead",
)
_REPEATABLE = (
    "Assert",
    "CheckNumerics",
    "CheckNumericsV2",
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "Identity",
    "IdentityN",
)
"""Of the ops that TensorFlow calls stateful."""
_ARITHMETIC: dict[str, tuple[str | int, ...]] = {
    "AddV2": ("add", 0, 1),
    "Sub": ("sub", 0, 1),
    "Mul": ("mul", 0, 1),
    "RealDiv": ("div", 0, 1),
    "Neg": ("neg", 0),
    "Cast": ("same", 0),
    # It makes an embedding's sparse gradient dense.
    "UnsortedSegmentSum": ("same", 0),
    # The last input of a node that takes a variable is the node that last wrote that.
    "ReadVariableOp": ("same", -1),
    "AssignVariableOp": ("same", 1),
    "AssignAddVariableOp": ("add", -1, 1),
    "AssignSubVariableOp": ("sub", -1, 1),
}


@dataclass(eq=False)
class Operation:
    own: Any
    node: Node
    bodies: list["Block"] = field(default_factory=list)
    is_unrepeatable: bool = False
    """It draws, takes a batch or has an effect, so it is not run again."""
    last_uses: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    graph: Any
    function: weakref.ref[Any]
    is_xla: bool
    operations: list[Operation] = field(default_factory=list)

    def all_blocks(self) -> Iterator["Block"]:
        yield self
        for operation in self.operations:
            for body in operation.bodies:
                yield from body.all_blocks()


class _Source(NamedTuple):
    node: Node
    variable: int | None = None
    """For a variable's handle, its place among the function's inputs."""


def is_random(op: Any) -> bool:
    return op.op_def.is_stateful and "seed2" in op.node_def.attr


def _in_order(graph: Any) -> list[Any]:
    """Not that of their making, since a gradient rewrites its forward loop afterwards."""
    done, order = {tensor.op for tensor in graph.inputs}, []
    waiting = [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)][::-1]
    while waiting:
        op = waiting[-1]
        if op not in done and (
            first := [it for it in (*(tensor.op for tensor in op.inputs), *op.control_inputs) if it not in done]
        ):
            waiting += first[::-1]
            continue
        order += [] if op in done else [op]
        done.add(waiting.pop())
    # A cause comes before its effects in any such order. In this one the forward pass comes first, too.
    rank: dict[Any, int] = {}
    for op in order:
        rank[op] = max(
            [op._id, *(rank.get(it, 0) for it in (*(tensor.op for tensor in op.inputs), *op.control_inputs))]
        )
    return sorted(order, key=rank.__getitem__)


@functools.lru_cache(maxsize=1 << 14)
def _frame(file: str, line: int, function: str) -> Frame:
    return describe_line(file, line, function)


def forget_lines() -> None:
    """A file may change before the next recording."""
    _frame.cache_clear()


def _frames(op: Any) -> tuple[Frame, ...]:
    frames = reversed(list(op.traceback or ()))
    return tuple(_frame(it.filename, it.lineno or 0, it.name) for it in frames if not _tracing.is_plumbing(it.filename))


def _differentiates(function: Any) -> bool:
    nodes = function.cached_definition.node_def
    return any("gradient_tape/" in node.name for node in nodes) or any(map(_differentiates, function.children))


def _maker_of(tensor: Any) -> Any:
    return _maker_of(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


def _bytes(tensor: Any) -> int:
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


class Function:
    """Its graph's outputs are the function's, then the variables that it writes, then the loss."""

    def __init__(self, atomic: Any, variables: Sequence[int]) -> None:
        """`variables` are the places of their handles among its inputs."""
        self.closed: str | None = None
        self._nodes: list[Node] = []
        self.nodes_of_ops: dict[Any, Node] = {}
        inputs = [_Source(self._port(), at if at in variables else None) for at in range(len(atomic.graph.inputs))]
        self._writers = {at: inputs[at].node for at in variables}
        self.block, outputs = self._block(atomic, inputs, is_xla=False)
        self.draws = any(map(is_random, self.nodes_of_ops))
        self.written = [at for at in variables if self._writers[at] is not inputs[at].node]
        for op, node in self.nodes_of_ops.items():
            forward = self.nodes_of_ops.get(notes.forward) if (notes := _tracing.notes_of(op)) else None
            is_built_in = forward is not None and forward.phase == FORWARD and self._is_built_in(op)
            node.forward = forward if is_built_in else None
        losses = [tape.loss for block in self.block.all_blocks() for tape in _tracing.tapes_of(block.graph)]
        made = (_maker_of(loss) for loss in reversed(losses) if loss is not None)
        self.loss = next((loss for loss in made if loss.op in self.nodes_of_ops), None)
        ends = [it.node for it in outputs] + [self._writers[at] for at in self.written]
        ends += [] if self.loss is None else [self.nodes_of_ops[self.loss.op]]
        self.graph = Graph(
            self._nodes, [Port(it.node, None, ()) for it in inputs], [Port(node, None, ()) for node in ends]
        )

    @staticmethod
    def _is_built_in(op: Any) -> bool:
        """No frame of the user's lies between the op and the call for the gradient."""
        for frame in reversed(list(op.traceback or ())):
            if frame.filename == _tracing.__file__ and frame.name == "differentiate":
                break
            if not _frame(frame.filename, frame.lineno or 0, frame.name).library and not _tracing.is_plumbing(
                frame.filename
            ):
                return False
        return True

    def _port(self, *inputs: Node) -> Node:
        self._nodes.append(node := Node(None, list(inputs)))
        return node

    def _block(self, function: Any, inputs: Sequence[_Source], *, is_xla: bool) -> tuple[Block, list[_Source]]:
        attributes, graph = function.cached_definition.attr, function.graph
        block = Block(
            graph,
            weakref.ref(function),
            is_xla or ("_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b),
        )
        sources = {tensor.op: [source] for tensor, source in zip(graph.inputs, inputs, strict=True)}
        operations: dict[Any, Operation] = {}
        readers: dict[Any, Operation] = {}
        for op in _in_order(graph):
            operations[op], sources[op] = self._operation(
                op, [sources[it.op][it.value_index] for it in op.inputs], block
            )
            readers |= dict.fromkeys([op, *(tensor.op for tensor in op.inputs)], operations[op])
        kept = {tensor.op for tensor in graph.outputs}
        for op, reader in readers.items():
            reader.last_uses += [operations[op]] if op in operations and op not in kept else []
        block.operations = list(operations.values())
        return block, [sources[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _bodies(self, op: Any) -> list[Any]:
        named = (op.get_attr(attribute) for attribute in BODIES[op.type])
        return [
            op.graph._get_function(it.name) for each in named for it in (each if isinstance(each, list) else [each])
        ]

    def _loop(self, op: Any, inputs: list[_Source], is_xla: bool) -> tuple[list[Block], list[_Source]]:
        (test, body), ports = self._bodies(op), [it._replace(node=self._port(it.node)) for it in inputs]
        carried = {
            at: self._port(writer) for at, writer in self._writers.items() if any(it.variable == at for it in inputs)
        }
        before, self._writers = self._writers, self._writers | carried
        (first, _), (second, outputs) = (self._block(it, ports, is_xla=is_xla) for it in (test, body))
        for port, output in zip(ports, outputs, strict=True):
            port.node.inputs.append(output.node)
        for at, entry in carried.items():
            entry.inputs.append(self._writers[at])
            self._writers[at] = before[at] if self._writers[at] is entry else self._writers[at]
        return [first, second], outputs

    def _choice(self, op: Any, inputs: list[_Source], is_xla: bool) -> tuple[list[Block], list[_Source]]:
        blocks, each = zip(*(self._block(body, inputs[1:], is_xla=is_xla) for body in self._bodies(op)), strict=True)
        merged = zip(*each, strict=True)
        return list(blocks), [
            it[0]._replace(node=self._port(inputs[0].node, *(source.node for source in it))) for it in merged
        ]

    def _operation(self, op: Any, inputs: list[_Source], block: Block) -> tuple[Operation, list[_Source]]:
        notes = _tracing.notes_of(op) or _tracing.Notes(
            (), "gradient_tape/" in op.name or "gradients/" in op.name, None
        )
        phase, nodes = BACKWARD if notes.is_backward else FORWARD, [it.node for it in inputs]
        node = Node(
            f"tf.{op.type}", nodes, _frames(op), notes.layers, phase, meaning_of(op.type), has_callers_frames=True
        )
        if op.type.endswith("PartitionedCall"):
            body, outputs = self._block(self._bodies(op)[0], inputs, is_xla=block.is_xla)
            return Operation(op, node, [body]), outputs
        if op.type in BODIES:
            bodies, outputs = (self._loop if op.type.endswith("While") else self._choice)(op, inputs, block.is_xla)
            return Operation(op, node, bodies), outputs
        if op.type in ("Identity", "IdentityN", "NoOp"):
            return Operation(op, node), inputs
        variables = [it.variable for it in inputs if it.variable is not None]
        if op.type in _OVER_A_DATASET and variables:
            self.closed = "it has a loop over a dataset. A loop over iter(dataset) can be seen"
            node.phase = BACKWARD if _differentiates(op.graph._get_function(op.get_attr("f").name)) else node.phase
        node.inputs, node.bytes = nodes + [self._writers[at] for at in variables], sum(map(_bytes, op.outputs))
        node.arithmetic = _ARITHMETIC.get(op.type, ())
        if op.type == "Const" and op.outputs[0].shape.rank == 0 and op.outputs[0].dtype.is_floating:
            node.constant = float(tf.make_ndarray(op.get_attr("value")))
        self._writers |= dict.fromkeys(() if op.type in _READS else variables, node)
        self._nodes.append(node)
        self.nodes_of_ops[op] = node
        is_unrepeatable = op.op_def.is_stateful and not variables and op.type not in _REPEATABLE
        is_unrepeatable |= op.type in ("PyFuncStateless", "EagerPyFunc")
        return Operation(op, node, [], is_unrepeatable), [_Source(node)] * len(op.outputs)


def variables_of(graph: Any) -> dict[int, Any]:
    """By the ids of their handles."""
    return {id(variable.handle): variable for variable in graph.variables if isinstance(variable, tf.Variable)}
