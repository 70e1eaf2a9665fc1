"""A compiled function's graph, with each loop's body once, and what its shape tells of a training step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradtape._lines import Frame

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"


@dataclass(eq=False)
class Node:
    name: str | None
    """`None` for a port, which only hands on what enters or leaves a body."""
    inputs: list["Node"] = field(default_factory=list)
    frames: tuple[Frame, ...] = ()
    path: tuple[str, ...] = ()
    """Of its module."""
    phase: str = FORWARD
    meaning: str | None = None
    """The engine's op for it, where that is one alone."""
    forward: "Node | None" = None
    """The node that a built-in derivative differentiates."""
    is_recomputed: bool = False
    bytes: int = 0
    has_callers_frames: bool = False
    arithmetic: tuple[str | int, ...] = ()
    """If it is `add`, `sub`, `mul`, `div`, `neg` or `same`, that and the places of its operands among its inputs."""
    constant: float | None = None


class Port(NamedTuple):
    """An input or an output."""

    node: Node
    kind: Hashable
    """Its shape and dtype."""
    path: tuple[str, ...]


class Update(NamedTuple):
    """An output that may take an input's place in the next call."""

    old: int
    new: int
    role: str


def ancestors(nodes: Iterable[Node], enters: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and enters(node):
            found.add(node)
            waiting += node.inputs
    return found


def _shared_end(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a[::-1], b[::-1], strict=False)))


class Graph:
    """The front end has marked the backward nodes. Whatever follows from those is the optimizer."""

    def __init__(self, nodes: list[Node], inputs: list[Port], outputs: list[Port]) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self._backward = 1 << len(inputs)
        self._sources = self._reach(through_backward=True)
        for node in nodes:
            if node.phase == FORWARD and self._sources[node] & self._backward:
                node.phase = OPTIMIZER
        self.has_backward = any(node.phase == BACKWARD for node in nodes)
        self._differentiated = 0
        for node in nodes:
            self._differentiated |= self._sources[node] if node.phase == BACKWARD else 0

    def _reach(self, *, through_backward: bool) -> dict[Node, int]:
        """For each node a bit for each input that it depends on, and one more if it depends on a backward node."""
        masks = defaultdict(int, {port.node: 1 << at for at, port in enumerate(self.inputs)})
        has_changed = True
        while has_changed:
            has_changed = False
            for node in self.nodes:
                mask = masks[node] | (self._backward if node.phase == BACKWARD else 0)
                for source in node.inputs if through_backward or node.phase != BACKWARD else ():
                    mask |= masks[source]
                has_changed |= mask != masks[node]
                masks[node] = mask
        return masks

    def is_of_gradients(self, output: int, given: int) -> bool:
        """`given` has a bit for each input that is."""
        return bool(self._sources[self.outputs[output].node] & (self._backward | given))

    def is_differentiated(self, input: int) -> bool:
        return bool(self._differentiated >> input & 1)

    def _matches(self, masks: dict[Node, int], outputs: Iterable[int], skipped: int) -> list[tuple[int, int]]:
        """Each output with an input of its kind that it depends on: that whose path ends most alike, else the next."""
        alike = defaultdict[Hashable, list[int]](list)
        for at, port in enumerate(self.inputs):
            alike[port.kind] += [] if skipped >> at & 1 else [at]
        candidates = sorted(
            (-_shared_end(self.inputs[old].path, self.outputs[new].path), new, old)
            for new in outputs
            for old in alike[self.outputs[new].kind]
            if masks[self.outputs[new].node] >> old & 1
        )
        matched: dict[int, int] = {}
        taken = set()
        for _, new, old in candidates:
            if new not in matched and old not in taken:
                matched[new] = old
                taken.add(old)
        return [(old, new) for new, old in sorted(matched.items())]

    def updates(self, outputs: Sequence[int], given: int) -> list[tuple[int, int]]:
        """Inputs with the outputs that may succeed them. A weight reaches its own by no backward node."""
        return self._matches(self._reach(through_backward=False), outputs, given)

    def gradients(self, updates: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Inputs with the outputs that may be their gradients."""
        new = {new for _, new in updates}
        rest = (at for at in range(len(self.outputs)) if at not in new and self.is_of_gradients(at, 0))
        return self._matches(self._sources, rest, 0)
