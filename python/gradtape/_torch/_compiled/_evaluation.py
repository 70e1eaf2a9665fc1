"""Running a compiled graph op by op, with the random numbers that its compiled code drew. No input is changed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload

from gradtape._torch import _tensors
from gradtape._torch._compiled._graph import Graph, Node, Result, is_update, name_of, view_of

# These give other numbers as ops than in a kernel, where each depends on only a seed and a position.
_KERNEL_DRAWS = {"prims.inductor_random.default": 0, "prims.inductor_randint.default": 2}
"""The place of the size among the arguments. The seed follows it."""

# Only Inductor makes these, as for an embedding's derivative. The engine has the ops that they stand for.
_TAKEN_APART = {"aten._unsafe_masked_index.default", "aten._unsafe_masked_index_put_accumulate.default"}


@functools.lru_cache(maxsize=64)
def _drawing_kernel(op: Any, args: tuple[Any, ...], kwargs: tuple[Any, ...], count: int, device: torch.device) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    at, seed = _KERNEL_DRAWS[name_of(op)], torch.zeros((), dtype=torch.int64, device=device)
    graph = make_fx(lambda seed: (op(*args[:at], [count], seed, *args[at:], **dict(kwargs)),), tracing_mode="fake")(
        seed
    )
    return torch._inductor.compile(graph, [seed], {"triton.cudagraphs": False})


def _drawn(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    at = _KERNEL_DRAWS[name_of(op)]
    size, seed = args[at : at + 2]
    # Few kernels serve for all sizes.
    count = 1 << max(math.prod(size) - 1, 1 << 12).bit_length()
    kernel = _drawing_kernel(op, (*args[:at], *args[at + 2 :]), tuple(kwargs.items()), count, seed.device)
    drawn: torch.Tensor = kernel(seed.clone())[0][: math.prod(size)].reshape(size).clone()
    return drawn


class Evaluation:
    def __init__(self, announce: Callable[[Node], None], unseen: Callable[..., Any]) -> None:
        """`announce` is told each node before it runs. What `unseen` calls is not recorded."""
        self._announce, self._unseen = announce, unseen
        self.updated: dict[int, torch.Tensor] = {}
        """What the graph would have left in each input that it overwrites."""

    def run(self, graph: Graph, inputs: Sequence[Any]) -> Any:
        values = dict(enumerate(inputs))

        def given(argument: Any) -> Any:
            return torch.fx.node.map_aggregate(argument, lambda it: values[it.at] if isinstance(it, Result) else it)

        for at, node in enumerate(graph.nodes[graph.input_count :], graph.input_count):
            self._announce(node)
            if isinstance(node.target, Graph):
                values[at] = functools.partial(self._run_inside, node.target)
            elif node.args is None:
                values[at] = node.target
            elif is_update(node.target) and graph.fills is None:
                values[at] = self._update(node.args[0], *given(node.args[:2]))
            else:
                values[at] = self._call(node, given(node.args), given(node.kwargs))
            for source in node.last_uses:
                del values[source]
        if graph.fills is not None:
            self.updated = {at: values[graph.fills.get(at, at)] for at in graph.updates}
        return given(graph.results)

    def _run_inside(self, graph: Graph, *inputs: Any) -> Any:
        return self.run(graph, inputs)

    def _update(self, place: Any, old: Any, new: Any) -> Any:
        if not isinstance(place, Result):
            return [self._update(*each) for each in zip(place, old, new, strict=True)]
        self.updated[place.at] = torch.empty_like(old).copy_(new)
        return self.updated[place.at]

    def _call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op = node.target
        if isinstance(op, HigherOrderOperator):
            return self._call_higher_order(op, args, kwargs)
        if op is view_of:
            return self._unseen(op, *args)
        if name_of(op) in _TAKEN_APART:
            return decomposition_table[op](*(list(it) if isinstance(it, list) else it for it in args), **kwargs)
        if not isinstance(op, OpOverload) or op.namespace != "prims":
            return op(*args, **kwargs)
        if name_of(op) in _KERNEL_DRAWS:
            return self._unseen(_drawn, op, args, kwargs)
        if name_of(op) == "prims.inductor_seeds.default":
            return torch.randint(-(2**63), 2**63 - 1, [args[0]], device=args[1])
        if name_of(op) == "prims.convert_element_type.default":
            return args[0].to(args[1], copy=True)
        # The engine has the ATen ops that a primitive stands for.
        return getattr(op, "impl_aten", op)(*args, **kwargs)

    def _call_higher_order(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = _tensors.device_among([*args[1:], *kwargs.values()])
        match op.name(), args:
            case "cond", [condition, if_true, if_false, operands]:
                return (if_true if condition else if_false)(*operands)
            case "invoke_subgraph", [subgraph, _, *operands]:
                return subgraph(*operands)
            case "run_and_save_rng_state", [draw, *operands]:
                return self._unseen(_tensors.generator_state, device), draw(*operands, **kwargs)
            case "run_with_rng_state", [state, draw, *operands]:
                with _tensors.drawing_from(device, state):
                    return draw(*operands, **kwargs)
        return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
