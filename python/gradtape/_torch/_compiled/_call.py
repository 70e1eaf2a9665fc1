"""One call of compiled code, with what it takes to run that again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradtape._native import Recorder, RegionCall
from gradtape._torch import _tensors
from gradtape._torch._compiled import _kernels
from gradtape._torch._compiled._evaluation import Evaluation
from gradtape._torch._compiled._graph import Graph
from gradtape._torch._compiled._region import Region

ALWAYS_COPIED_BYTES = 32 << 20
"""More of what a call overwrites is copied only if its update may go wrong."""

Code = Callable[[list[Any]], Sequence[Any]]
Repeat = tuple[bool, str | None, list[int]]


def _state_of(value: Any) -> tuple[int, int] | None:
    """Sharded training frees a weight's memory with no write."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return None
    return value._version, value.untyped_storage().nbytes()


class Call:
    """Its inputs are held without their autograd graphs. Its results are not held."""

    def __init__(self, region: Region, graph: Graph, code: Code, compiled: Any, forward: "Call | None") -> None:
        self.region, self._graph, self._code, self._compiled, self.forward = region, graph, code, compiled, forward
        self.recorded: RegionCall | None = None
        self._has_derivative = not graph.is_backward and any(it.name.startswith("primals") for it in graph.nodes[:1])
        self.awaits_backward = self._has_derivative
        self.has_run_again, self.has_raised, self.age, self.held_bytes = False, False, 0, 0
        self._inputs: dict[int, Any] | None = None
        self._states: list[tuple[int, int] | None] = []
        self._generators: list[torch.Tensor] = []
        self._saved: dict[str | None, Any] | None = None
        # Autocast and the like are as they were here, wherever it comes to be run again.
        self.keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def keep(self, arguments: Sequence[Any], may_go_wrong: bool) -> None:
        """Call before the code runs."""
        inputs, updates = dict(zip(self.region.taken or [], arguments, strict=True)), set(self._graph.updates)
        inputs |= dict.fromkeys(fills := self._graph.fills or {})
        updates &= inputs.keys() - fills
        if not may_go_wrong and sum(inputs[at].nbytes for at in updates) > ALWAYS_COPIED_BYTES:
            return
        # A CUDA graph writes its next results where its last ones were.
        is_graphed = self._is_graphed()
        for at, value in inputs.items():
            is_own = type(value) is torch.Tensor
            if at in updates or (is_own and is_graphed):
                inputs[at] = value.detach().clone()
            elif is_own and value.requires_grad:
                inputs[at] = value.detach()
            self.held_bytes += value.nbytes if is_own else 0
        self._inputs, self._states = inputs, list(map(_state_of, inputs.values()))
        self._generators = list(map(_tensors.generator_state, self._graph.draws_on))

    def _is_graphed(self) -> bool:
        return self._graph.fills is not None or getattr(self._compiled, "cudagraph_info", None) is not None

    def is_intact(self) -> bool:
        is_own_intact = self._inputs is not None and list(map(_state_of, self._inputs.values())) == self._states
        return is_own_intact and (self.forward is None or self.forward.is_intact())

    def _all_inputs(self, saved: dict[str | None, Any]) -> list[Any]:
        kept = self._inputs or {}
        return [kept[at] if at in kept else saved[name] for at, name in enumerate(self._graph.input_names())]

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for device, state in zip(self._graph.draws_on, self._generators, strict=True):
                undo.enter_context(_tensors.drawing_from(device, state))
            yield

    def run_again(self, recorder: Recorder, unseen: Callable[..., Any]) -> None:
        """Its ops enter the trace. If one raises, that is in the trace too, and goes no further."""
        self.has_run_again, graph = True, self._graph
        saved = self.forward._saved if self.forward else {}
        if self.recorded is None or saved is None or not unseen(self.is_intact):
            return
        is_suspect = recorder.runs_again(self.recorded)
        evaluation = Evaluation(lambda node: recorder.run_node(self.region.site_of(node)), unseen)
        results = repeat = None
        try:
            with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
                unseen(undo.enter_context, self._same_draws())
                outputs = evaluation.run(graph, self._all_inputs(saved))
                self._saved = dict(zip(graph.result_names(), outputs, strict=True)) if self._has_derivative else None
                results = [outputs[at] for at in graph.tensors]
                updated = [evaluation.updated[at] for at in graph.updates]
                results += [new for new in updated if not any(new is result for result in results)]
                unseen(undo.close)
                if is_suspect and not unseen(any, map(_kernels.holds_garbage, [*outputs[: graph.visible], *updated])):
                    repeat = unseen(self._repeat)
            recorder.ran_again(self.recorded, results or [], repeat)
        finally:
            recorder.run_node(None)
        self.has_raised = results is None
        if self.forward:
            self.forward._saved = None

    def _compiled_results(self, watch: Any) -> tuple[Sequence[Any], list[Any]]:
        """Those of the compiled code, and what it has left in the inputs that it overwrites."""
        saved = {}
        if self.forward:
            results, _ = self.forward._compiled_results(contextlib.nullcontext())
            saved = dict(zip(self.forward._graph.result_names(), results, strict=True))
        inputs = self._all_inputs(saved)
        for at in self._graph.updates:
            inputs[at] = inputs[at].clone()
        updated = [inputs[at] for at in self._graph.updates]
        with self._same_draws(), watch:
            return self._code(inputs), updated

    def _repeat(self) -> Repeat | None:
        if self._is_graphed():
            return None
        results, updated = self._compiled_results(contextlib.nullcontext())
        if not any(map(_kernels.holds_garbage, [*results[: self._graph.visible], *updated])):
            return False, None, []
        found: list[str | None] = []
        self._compiled_results(_kernels.watched(self._compiled, found))
        kernel = next(iter(found), None)
        return True, kernel, self.region.sites_in_kernel(kernel) if kernel else []
