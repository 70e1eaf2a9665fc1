"""Where in the program each node of a compiled graph is."""

import functools
import os
import re
import traceback
from typing import NamedTuple

import torch

from gradtape._lines import Frame, describe_line
from gradtape._torch import _frames
from gradtape._torch._compiled._graph import Graph, Node, name_of

_OPTIMIZERS = os.path.join(os.path.dirname(torch.__file__), "optim", "")


class NodeSite(NamedTuple):
    op: str
    called: str | None
    """The op that the program called, if the compiler took that apart."""
    frames: tuple[Frame, ...]
    """Innermost first."""
    module: tuple[str, str] | None
    """Its path and its class."""
    phase: str
    is_recomputed: bool
    """It is part of the forward pass, and backward computes it again."""
    derivative: tuple[str, str] | None
    """The op that it differentiates, and that op's autograd node."""
    inputs: list[int]


class Caller(NamedTuple):
    """Where compiled code was first called."""

    module: str
    frames: tuple[Frame, ...]
    """The program's own, for a node that is all inside a library."""

    @classmethod
    def here(cls, module: str) -> "Caller":
        frames = (_frames.describe(*place) for place in traceback.walk_stack(None))
        return cls(module, tuple(frame for frame in frames if not frame.library))


@functools.lru_cache(maxsize=4096)
def _frames_in(stack: str) -> tuple[Frame, ...]:
    found = re.findall(r'^\s*File "(.+)", line (\d+), in (.+)$', stack, re.MULTILINE)
    return tuple(describe_line(file, int(line), function) for file, line, function in reversed(found))


def _path(expression: str, caller: str) -> str:
    """From such as `L['self']._modules['blocks'][0].fc`, which begins at the compiled module or at a variable."""
    parts = re.findall(r"[^\W]+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", expression))
    return ".".join(
        filter(None, [caller, *(part for part in parts if part not in ("_modules", "_orig_mod", "getattr"))])
    )


def is_of_an_optimizer(graph: Graph) -> bool:
    calls = [node for node in graph.nodes if node.args is not None]
    return bool(calls) and all(_OPTIMIZERS in node.stack for node in calls)


def differentiated_ops(graph: Graph) -> dict[int | None, str]:
    """By the numbers of their autograd nodes. An op that makes none has the number of the one before."""
    ops = (node for node in reversed(graph.nodes) if node.args is not None and not node.is_derivative)
    return {node.number: node.origin for node in ops if node.origin and node.number is not None}


def sites_of(graph: Graph, caller: Caller, phase: str, ops: dict[int | None, str]) -> list[NodeSite]:
    """For all of a graph's nodes. `caller` and `ops` are the forward graph's."""
    own = {id(node) for node in graph.nodes}

    def site(node: Node) -> NodeSite:
        op, frames = ops.get(node.number) if node.is_derivative else None, _frames_in(node.stack)
        words = op.split(".")[1].split("_") if op else []
        direction = "backward" if node.is_derivative or graph.is_backward else "forward"
        return NodeSite(
            op=name_of(node.target),
            called=None if node.is_derivative or node.origin == name_of(node.target) else node.origin,
            frames=frames + caller.frames if all(frame.library for frame in frames) else frames,
            module=node.module and (_path(node.module[0], caller.module), node.module[1]),
            phase="optimizer" if phase == "optimizer" or _OPTIMIZERS in node.stack else direction,
            is_recomputed=graph.is_backward and not node.is_derivative,
            derivative=(op, "".join(map(str.capitalize, words)) + "Backward0") if op else None,
            inputs=node.inputs if id(node) in own else [],
        )

    return [site(node) for node in graph.all_nodes()]
