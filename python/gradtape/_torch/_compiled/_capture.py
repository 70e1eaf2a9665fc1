"""The graph of a CUDA graph, from the ops that are called while it is captured. Tensors go by their storages."""

import operator
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from gradtape._torch import _collectives, _frames, _naming, _schema, _tensors
from gradtape._torch._compiled._graph import Graph, Node, Result, name_of, view_of
from gradtape._torch._mode import TransparentMode


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _whole(storage: torch.UntypedStorage, layout: tuple[Any, ...]) -> tuple[Any, ...]:
    """That layout if it covers the storage, and else a flat one."""
    dtype, shape, strides, offset = layout
    count, like = storage.nbytes() // dtype.itemsize, torch.empty_strided(shape, strides, device="meta")
    is_whole = like.numel() == count and offset == 0 and torch._prims_common.is_non_overlapping_and_dense_or_false(like)
    return layout if is_whole else (dtype, (count,), (1,), 0)


class Capture(TransparentMode):
    def __init__(self, naming: _naming.Naming) -> None:
        super().__init__()
        self._naming = naming
        self._nodes: list[Node] = []
        self._inputs: dict[int, torch.Tensor] = {}
        """By the places of their nodes."""
        self._written: set[int] = set()
        self._makers = WeakIdKeyDictionary()
        """For each storage, the place of the node that gives it, and the layout that it gives."""
        self._forward: dict[int, Node] = {}
        self._devices: set[torch.device] = set()
        self.closed: str | None = None
        self.after_each_replay: list[Callable[[], None]] = []

    def _add(self, node: Node) -> int:
        node.inputs = [it.at for it in tree_leaves((node.args, node.kwargs)) if isinstance(it, Result)]
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _argument(self, tensor: torch.Tensor) -> Result:
        storage = tensor.untyped_storage()
        if storage not in self._makers:
            at, layout = self._add(Node("input", None)), _whole(storage, _layout(tensor))
            # A parameter is known by its own object.
            self._inputs[at] = tensor if layout == _layout(tensor) else view_of(tensor, *layout)
            self._makers[storage] = at, layout
        at, layout = self._makers[storage]
        return Result(
            at if layout == _layout(tensor) else self._add(Node("view", view_of, (Result(at), *_layout(tensor)), {}))
        )

    def _placed(self, node: Node) -> Node:
        running = torch._C._current_autograd_node()
        if running is not None and (forward := self._forward.get(running._sequence_nr())):
            node.stack, node.module, node.number, node.is_derivative = (
                forward.stack,
                forward.module,
                forward.number,
                True,
            )
            return node
        frames = list(traceback.walk_stack(sys._getframe()))
        shown = [frame for frame in reversed(frames) if not _frames.is_plumbing(frame[0])]
        node.stack = "".join(
            f'File "{it.f_code.co_filename}", line {line}, in {it.f_code.co_name}\n' for it, line in shown
        )
        calls = (frame for frame, _ in frames if frame.f_code is _naming.MODULE_CALL_CODE)
        named = next((self._naming.name_module(call.f_locals["self"], call) for call in calls), None)
        node.module = named[:2] if named else None
        node.origin, node.is_derivative = name_of(node.target), running is not None
        if running is None:
            node.number = torch._C._autograd._get_sequence_nr() - 1
            self._forward.setdefault(node.number, node)
        return node

    def _follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(op, torch._ops.OpOverload) or _collectives.is_collective(op):
            self.closed = f"it calls {name_of(op)}"
            return
        schema = _schema.describe(op)
        if not schema.recorded or set(schema.produces) == {"view"}:
            return
        given = tree_map_only(torch.Tensor, self._argument, (args, kwargs))
        at = self._add(node := self._placed(Node(op._opname, op, *given)))
        named = dict(zip(schema.parameters, args, strict=False)) | kwargs
        for name, access in zip(schema.parameters, schema.access, strict=True):
            written = _tensors.strided_tensors(named.get(name)) if access in ("update", "overwrite") else ()
            self._written.update(self._makers[tensor.untyped_storage()][0] for tensor in written)
        self._note_results(result, at, node)
        self._devices.update(it.device for it in _tensors.strided_tensors(result) if schema.random)

    def _note_results(self, result: Any, at: int, op: Node) -> None:
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._note_results(
                    item, self._add(Node("item", operator.getitem, (Result(at), index), {}, stack=op.stack)), op
                )
        elif isinstance(result, torch.Tensor):
            self._makers.setdefault(result.untyped_storage(), (at, _layout(result)))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        try:
            with torch._C.DisableTorchFunction():
                self._follow(op, args, kwargs or {}, result)
        except Exception as error:
            self.closed = f"its capture could not be followed ({error})"
        return result

    def finish(self) -> tuple[Graph, list[torch.Tensor]]:
        """Returns the tensors that each replay takes, too. What the capture has left alive, each replay fills again."""
        fills = {}
        for storage, (at, layout) in list(self._makers.items()):
            if at not in self._inputs:
                fills[place := self._add(Node("result", None))] = at
                self._inputs[place] = torch.empty(0, dtype=layout[0], device=storage.device).set_(
                    storage, layout[3], *layout[1:3]
                )
        order = sorted(range(len(self._nodes)), key=lambda at: at not in self._inputs)
        places, nodes = {old: new for new, old in enumerate(order)}, [self._nodes[at] for at in order]
        for node in nodes[len(self._inputs) :]:
            node.args, node.kwargs = tree_map_only(Result, lambda it: Result(places[it.at]), (node.args, node.kwargs))
            node.inputs = [places[at] for at in node.inputs]
        updates = sorted(places[at] for at in self._written & self._inputs.keys() | fills.keys())
        graph = Graph(nodes, len(self._inputs), [], [], 0, updates, list(self._devices), False, self.closed)
        graph.fills = {places[place]: places[at] for place, at in fills.items()}
        graph.free_early({*graph.updates, *graph.fills.values()})
        return graph, [self._inputs[at] for at in order[: len(self._inputs)]]
