"""A compiled graph as plain data, copied before the compiler fuses it. It is pickled into PyTorch's own cache."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload

from gradtape._torch._traits import full_name

_COPIES = {"aten.copy_.default", "aten._foreach_copy_.default"}
_BETWEEN_RANKS = {"c10d", "_c10d_functional", "c10d_functional", "symm_mem", "_dtensor"}
_KNOWN_HIGHER_ORDER = {
    *("cond", "invoke_subgraph", "flex_attention", "flex_attention_backward", "auto_functionalized"),
    *("auto_functionalized_v2", "run_and_save_rng_state", "run_with_rng_state"),
}


@dataclass(frozen=True)
class Result:
    """That of the node at this place in its graph."""

    at: int


@dataclass
class Node:
    name: str
    target: Any
    """What it calls. With no `args` it is this constant or subgraph, or else an input."""
    args: Any = None
    kwargs: Any = None
    inputs: list[int] = field(default_factory=list)
    last_uses: list[int] = field(default_factory=list)
    stack: str = ""
    """As a traceback prints it."""
    module: tuple[str, str] | None = None
    """Its expression in the compiled function, and its class."""
    is_derivative: bool = False
    origin: str | None = None
    """The op that the program called, which the compiler may have taken apart."""
    number: int | None = None
    """Of its autograd node."""


@dataclass
class Graph:
    nodes: list[Node]
    input_count: int
    """So many nodes at the start are its inputs."""
    results: Any
    tensors: list[int]
    """The places among the results that hold tensors."""
    visible: int
    """The results after so many are only saved for backward."""
    updates: list[int]
    """The inputs that it overwrites."""
    draws_on: list[torch.device]
    is_backward: bool
    closed: str | None
    """Why it cannot be run again."""
    fills: dict[int, int] | None = None
    """Set for a CUDA graph, whose ops write in place and whose results are inputs too: the node that gives each."""

    def all_nodes(self) -> Iterator[Node]:
        """Its own, and then those of its subgraphs."""
        yield from self.nodes
        for node in self.nodes:
            if isinstance(node.target, Graph):
                yield from node.target.all_nodes()

    def free_early(self, kept: set[int]) -> None:
        """Has each result but these let go of at its last use."""
        last_users = {at: node for node in self.nodes for at in node.inputs if at not in kept}
        for source, user in last_users.items():
            user.last_uses.append(source)

    def input_names(self) -> list[str]:
        return [node.name for node in self.nodes[: self.input_count]]

    def result_names(self) -> list[str | None]:
        return [self.nodes[result.at].name if isinstance(result, Result) else None for result in self.results]


def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return full_name(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}.default"
    return f"python.{getattr(target, '__name__', 'value')}.default"


def view_of(tensor: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """Of the same storage."""
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, shape, strides)


def is_update(target: Any) -> bool:
    """A graph writes to its inputs only by such copies, at its end."""
    return isinstance(target, OpOverload) and name_of(target) in _COPIES


def _obstacle(node: Any) -> str | None:
    target = node.target
    if isinstance(target, HigherOrderOperator) and target.name() not in _KNOWN_HIGHER_ORDER:
        return f"it calls {target.name()}"
    if not isinstance(target, OpOverload):
        return None
    if target.namespace in _BETWEEN_RANKS:
        return "it has a collective, which one rank cannot run alone"
    written = torch.utils._pytree.tree_leaves(node.args[0]) if is_update(target) else []
    is_allowed = written and all(it.op == "placeholder" for it in written)
    return f"{name_of(target)} changes its arguments" if target._schema.is_mutable and not is_allowed else None


def _draws(node: Any) -> bool:
    ops = (it for it in [node.target, *node.args] if isinstance(it, OpOverload))
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)


def _devices(node: Any) -> set[torch.device]:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def _described(node: Any, made: Node, in_backward: bool) -> Node:
    meta = node.meta
    modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    for path, kind in list(modules.values())[-1:]:
        made.module = str(path), kind.__name__ if isinstance(kind, type) else str(kind).rpartition(".")[2]
    tag, origin = meta.get("partitioner_tag"), meta.get("original_aten")
    made.is_derivative = in_backward if tag is None else tag == "is_backward"
    made.stack, made.number = meta.get("stack_trace") or "", meta.get("seq_nr")
    made.origin = full_name(origin) if isinstance(origin, OpOverload) else None
    return made


def _fill_gaps(nodes: list[Node]) -> None:
    """A node that a rewrite put in has no line. It stands for the nodes just after it, or else just before."""
    calls = [node for node in nodes if node.args is not None]
    pairs = [(nodes[at], user) for user in reversed(calls) for at in user.inputs]
    for node, neighbour in pairs + [(user, source) for source, user in reversed(pairs)]:
        if not node.stack and node.args is not None and neighbour.args is not None:
            node.stack, node.module = neighbour.stack, neighbour.module


def copy_of(module: Any, visible: int | None = None, in_backward: bool = False) -> Graph:
    """`module` is an `fx.GraphModule` that AOTAutograd has made."""
    *own, output = sorted(module.graph.nodes, key=lambda node: node.op != "placeholder")
    places = {node: at for at, node in enumerate(own)}
    is_backward = any(node.op == "placeholder" and node.name.startswith("tangents") for node in own)
    in_backward |= is_backward

    def result_of(node: Any) -> Any:
        return Result(places[node])

    def plain(value: Any) -> Any:
        return torch.fx.node.map_arg(value, result_of)

    nodes, updates, devices = [], [], set()
    obstacles = [_obstacle(node) for node in own]
    for node in own:
        made = Node(node.name, None, inputs=[places[source] for source in node.all_input_nodes])
        if node.op == "get_attr":
            made.target = torch.fx.graph_module._get_attr(module, node.target)
            if isinstance(made.target, torch.fx.GraphModule):
                made.target = copy_of(made.target, in_backward=in_backward)
                devices.update(made.target.draws_on)
                obstacles.append(
                    made.target.closed or ("a subgraph changes its inputs" if made.target.updates else None)
                )
        elif node.op == "call_function":
            made.target, made.args, made.kwargs = node.target, plain(node.args), plain(node.kwargs)
            devices |= _devices(node) if _draws(node) else set()
            if is_update(node.target):
                updates += [places[written] for written in torch.utils._pytree.tree_leaves(node.args[0])]
        elif node.op != "placeholder":
            obstacles.append(f"it has a node of the kind {node.op}")
        nodes.append(_described(node, made, in_backward))
    _fill_gaps(nodes)
    results = output.args[0]
    listed = results if isinstance(results, list | tuple) else [results]
    tensors = [at for at, it in enumerate(listed) if isinstance(getattr(it, "meta", {}).get("val"), torch.Tensor)]
    graph = Graph(
        nodes=nodes,
        input_count=sum(node.op == "placeholder" for node in own),
        results=plain(results),
        tensors=tensors,
        visible=len(listed) if is_backward or visible is None else visible,
        updates=sorted(set(updates)),
        draws_on=sorted(devices, key=str),
        is_backward=is_backward,
        closed=next(filter(None, obstacles), None),
    )
    graph.free_early({places[node] for node in output.all_input_nodes})
    return graph


def _op_named(name: str) -> Any:
    namespace, base, overload = name.split(".")
    family = getattr(getattr(torch.ops, namespace), base)
    return family if namespace == "higher_order" else getattr(family, overload)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_op_named, (name_of(value),)) if isinstance(value, OpOverload | HigherOrderOperator) else NotImplemented


def to_bytes(graph: Graph) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(graph)
    return file.getvalue()


def from_bytes(data: bytes) -> Graph:
    # Inductor's own ops are defined only once something imports them, which a warm start may not.
    import torch._inductor.inductor_prims  # noqa: F401

    graph: Graph = pickle.loads(data)
    return graph
