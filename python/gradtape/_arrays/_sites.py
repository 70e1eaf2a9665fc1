"""A graph's nodes as the sites of a trace."""

from collections.abc import Sequence
from typing import NamedTuple

from gradtape import _keras
from gradtape._arrays._graph import FORWARD, Graph, Node
from gradtape._lines import Frame
from gradtape._native import ArrayRecorder


class Op(NamedTuple):
    name: str
    lowered: str | None = None
    parameters: tuple[str, ...] = ()
    pointwise: bool = False
    graph: int | None = None


def assignment(name: str) -> Op:
    """The op that puts new arrays in the place of the state."""
    return Op(name, "aten._foreach_copy_.default", ("self", "src"))


class Site(NamedTuple):
    op: Op
    stack: int
    module: tuple[str, str] | None
    phase: str
    forward: int | None = None
    is_recomputed: bool = False
    is_run_again: bool = False


class Sites:
    """Of the nodes of a function that is called from one place. `caller` is a node for that call."""

    def __init__(self, recorder: ArrayRecorder, caller: Node, *, is_run_again: bool) -> None:
        self._recorder, self._caller, self._is_run_again = recorder, caller, is_run_again
        self._stacks: dict[tuple[Frame, ...], int] = {}
        self._sites: dict[tuple[Node, Op], int] = {}

    def _stack(self, frames: tuple[Frame, ...]) -> int:
        if (stack := self._stacks.get(frames)) is None:
            stack = self._stacks[frames] = self._recorder.stack(frames)
        return stack

    def _describe(self, node: Node, op: Op) -> Site:
        caller, is_again = self._caller, self._is_run_again and node is not self._caller
        phase = node.phase if caller.phase == FORWARD else caller.phase
        # As in PyTorch, a built-in derivative has no frames but those of its forward op.
        if node.forward is not None:
            return Site(op, self._stack(()), None, phase, self.of(node.forward), is_run_again=is_again)
        is_whole = node is caller or node.has_callers_frames
        frames, path = (
            node.frames + (() if is_whole else caller.frames),
            (() if node is caller else caller.path) + node.path,
        )
        module = _keras.module_of(path) if _keras.is_among(frames) else (".".join(path), "") if path else None
        return Site(op, self._stack(_keras.placed(frames, path)), module, phase, None, node.is_recomputed, is_again)

    def of(self, node: Node, op: Op | None = None) -> int:
        """`op` is the node's own, or a part that it is lowered to."""
        op = op or Op(node.name or "", node.meaning)
        if (site := self._sites.get((node, op))) is None:
            site = self._sites[node, op] = self._recorder.site(self._describe(node, op))
        return site

    def of_call(self, graph: Graph, results: Sequence[int], closed: str | None) -> int:
        """Stores the graph. `results` are the outputs that a call has in the trace."""
        nodes: list[tuple[int, list[int]]] = []
        places: dict[Node, list[int]] = {}
        for node in graph.nodes:
            # The last turn of a loop is no earlier node.
            places[node] = sorted({place for source in node.inputs for place in places.get(source, ())})
            if node.name is not None:
                nodes.append((self.of(node), places[node]))
                places[node] = [len(nodes) - 1]
        makers = [max(places.get(graph.outputs[at].node, ()), default=None) for at in results]
        name = self._recorder.graph(nodes, makers, closed)
        return self.of(self._caller, Op(self._caller.name or "", graph=name))
