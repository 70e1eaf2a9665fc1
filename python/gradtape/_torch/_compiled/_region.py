"""One piece of compiled code, as a recording knows it."""

from collections.abc import Sequence
from typing import Any

from gradtape._native import Recorder
from gradtape._torch._compiled import _sites
from gradtape._torch._compiled._graph import Graph, Node, Result
from gradtape._torch._schema import Schema


class Region:
    """It stands in for an op, whose arguments are the inputs that running it again would take."""

    def __init__(self, graph: Graph | None, closed: str | None, forward: "Region | None", recorder: Recorder) -> None:
        self.graph, self.closed = graph, closed or (graph.closed if graph else None)
        module, phase = recorder.place() or ("", "forward")
        self.caller = _sites.Caller.here(module)
        self.is_backward = graph.is_backward if graph else phase == "backward"
        self.is_optimizer = graph is not None and _sites.is_of_an_optimizer(graph)
        self.differentiated = _sites.differentiated_ops(graph) if graph else {}
        saved: set[str | None] = set()
        if forward is not None and forward.graph is not None:
            self.caller, self.differentiated = forward.caller, forward.differentiated
            self.closed, saved = self.closed or forward.closed, set(forward.graph.result_names())
        elif self.is_backward:
            self.closed = self.closed or "its forward pass was not recorded"
        self.taken = None if graph is None else [at for at, name in enumerate(graph.input_names()) if name not in saved]
        """The places of the inputs that are kept. The others were saved for backward, which may overwrite them."""
        self._graph_name, self._node_sites = self._define(recorder, "optimizer" if self.is_optimizer else phase)

    def _define(self, recorder: Recorder, phase: str) -> tuple[int, dict[int, int]]:
        graph = self.graph
        sites = _sites.sites_of(graph, self.caller, phase, self.differentiated) if graph else []
        results = [graph.results[at] for at in graph.tensors] if graph else []
        places = [result.at if isinstance(result, Result) else None for result in results]
        name, names = recorder.define_graph(sites, places, self.closed) or (0, [])
        return name, dict(zip(map(id, graph.all_nodes() if graph else []), names, strict=False))

    def site_of(self, node: Node) -> int | None:
        return self._node_sites.get(id(node))

    def sites_in_kernel(self, kernel: str) -> list[int]:
        """A kernel's name has those of the ops that it was fused from."""
        nodes = (node for node in self.graph.nodes if node.origin) if self.graph else ()
        own = (node for node in nodes if f"_{str(node.origin).split('.')[1].strip('_')}_" in kernel)
        return list(dict.fromkeys(self._node_sites[id(node)] for node in own))

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if self.taken is None:
            return () if self.is_backward else tuple(inputs)
        return tuple([inputs[at] for at in self.taken])

    def schema(self) -> Schema:
        graph = self.graph
        writes = dict.fromkeys(graph.updates, "update") | dict.fromkeys(graph.fills or (), "overwrite") if graph else {}
        access = [writes.get(at, "read") for at in self.taken or []]
        produces = ["result" if at < graph.visible else "scratch" for at in range(len(graph.results))] if graph else []
        kind = "cuda_graph" if graph and graph.fills is not None else "backward" if self.is_backward else "forward"
        return Schema(f"compiled.{kind}.default", self.arguments, [], access, produces, graph=self._graph_name)
