"""The gradient norm of a call that gives no gradient, as a whole step that XLA has compiled does not.

To add a result could change how XLA fuses, and so the bits. But most optimizers leave each gradient in a plain sum,
as Adam does in `0.9 * m + 0.1 * g`. The graph has the factors, so the state before and after gives the gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes

from gradtape._arrays._array import Array
from gradtape._arrays._call import Call
from gradtape._arrays._graph import BACKWARD, Node
from gradtape._arrays._memory import Memory, dtype_name

_MOST_ROUNDING = 0.1
"""A gradient that is small beside the rest of its sum is lost in that sum's rounding."""

Sum = dict[Node | None, float]
"""A factor for each input or gradient. `None` stands for the number 1."""


class Solved(NamedTuple):
    """A gradient as a sum. The first term is the output that holds it."""

    terms: list[tuple[float, Memory]]
    constant: float


def _scaled(terms: Sum, factor: float) -> Sum:
    return {node: own * factor for node, own in terms.items()}


def _combined(kind: str, left: Sum, right: Sum) -> Sum | None:
    if kind in ("add", "sub"):
        sign = 1 if kind == "add" else -1
        return {node: left.get(node, 0) + sign * right.get(node, 0) for node in left | right}
    if right.keys() == {None}:
        return _scaled(left, right[None]) if kind == "mul" else _scaled(left, 1 / right[None]) if right[None] else None
    return _scaled(right, left[None]) if kind == "mul" and left.keys() == {None} else None


class _Sums:
    """A call's nodes as sums of its inputs and gradients, where they are such."""

    def __init__(self, call: Call) -> None:
        self.inputs = {port.node: array for port, array in zip(call.region.graph.inputs, call.inputs, strict=True)}
        self._known: dict[Node, Sum | None] = {}

    def of(self, node: Node) -> Sum | None:
        if node not in self._known:
            self._known[node] = self._find(node)
        return self._known[node]

    def _find(self, node: Node) -> Sum | None:
        if (array := self.inputs.get(node)) is not None:
            if (dtype_name(array.memory.dtype) or "c").startswith("c"):
                return None
            return {node: 1.0} if array.memory.shape else {None: array.number()}
        if node.constant is not None:
            return {None: node.constant}
        if node.phase == BACKWARD:
            return {node: 1.0}
        match node.arithmetic:
            case ("same" | "neg" as kind, int(at)) if (terms := self.of(node.inputs[at])) is not None:
                return _scaled(terms, -1 if kind == "neg" else 1)
            case (str(kind), int(first), int(second)):
                left = self.of(node.inputs[first])
                right = left and self.of(node.inputs[second])
                return _combined(kind, left, right) if left and right else None
        return None

    def solved(self, output: Node, new: Array) -> Solved | None:
        terms = {node: factor for node, factor in (self.of(output) or {}).items() if factor}
        gradients = [node for node in terms if node is not None and node not in self.inputs]
        if len(gradients) != 1 or not math.isfinite(own := terms.pop(gradients[0])):
            return None
        constant = -terms.pop(None, 0.0) / own
        others = [(-factor / own, self.inputs[node].memory) for node, factor in terms.items() if node is not None]
        is_elementwise = all(memory.shape == new.memory.shape for _, memory in others)
        return Solved([(1 / own, new.memory), *others], constant) if is_elementwise else None


def gradient_norm(
    call: Call, outputs: Sequence[Array | None], parameters: Sequence[Array], state: Sequence[Array]
) -> float | None:
    """`parameters` and the optimizer's `state` are among the outputs. `None` unless they show every gradient."""
    sums, nodes = (
        _Sums(call),
        {array: port.node for array, port in zip(outputs, call.region.graph.outputs, strict=False)},
    )
    shapes = sorted(array.memory.shape for array in parameters)
    for group in (state, parameters):
        solved = [it for array in group if (it := sums.solved(nodes[array], array))]
        if shapes and sorted(terms[0][1].shape for terms, _ in solved) == shapes:
            squares = rounding = 0.0
            for terms, constant in solved:
                (factor, new), values = terms[0], [memory.where_it_lies() for _, memory in terms]
                if any(it is None for it in values):
                    return None
                own, of_new = call.squares(values, [factor for factor, _ in terms], constant)
                squares += own
                rounding += of_new * (factor * float(ml_dtypes.finfo(new.dtype).eps)) ** 2
            return math.sqrt(squares) if rounding <= _MOST_ROUNDING**2 * squares < math.inf else None
    return None
