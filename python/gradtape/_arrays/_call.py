"""One call of a compiled function, with what it takes to run that again."""

import abc
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

from gradtape._arrays._array import Array
from gradtape._arrays._graph import OPTIMIZER, Graph, Node
from gradtape._arrays._memory import is_finite
from gradtape._arrays._ops import Budget, CannotLowerError, Ops, StoppedError
from gradtape._arrays._sites import Op, Sites, assignment
from gradtape._arrays._value import Value
from gradtape._native import ArrayRecorder, ArrayView, RecordedOp


class Region:
    """A function, as it is called from one place."""

    def __init__(self, recorder: ArrayRecorder, graph: Graph, caller: Node, closed: str | None) -> None:
        """`closed` completes the sentence "It was not run again, since ..."."""
        self.graph, self.caller, self.closed = graph, caller, closed
        self.sites = Sites(recorder, caller, is_run_again=True)
        self._update = Node(None, frames=caller.frames, phase=OPTIMIZER)
        self._after = Sites(recorder, self._update, is_run_again=False)
        self.site_of_call = functools.cache(lambda results: self.sites.of_call(graph, results, closed))

    def site(self, name: str) -> int:
        return self.sites.of(self.caller, Op(name))

    def site_of_assignment(self, name: str) -> int:
        return self._after.of(self._update, assignment(name))


class Call(abc.ABC):
    """A front end fills in what its own call has shown."""

    def __init__(self, region: Region, inputs: Sequence[Array]) -> None:
        self.region, self.inputs = region, inputs
        self.pins = [array.memory.pin() for array in inputs]
        self.is_of_program = True
        """It is no function of the framework's own, as a single op is."""
        self.is_differentiated = False
        """It runs under a derivative that is taken outside it."""
        self.recorded: RecordedOp | None = None
        self.has_run_again = False
        self.draws = False
        """From a generator's state, so that the compiled code cannot be given the same numbers again."""
        self._results: tuple[int, ...] = ()

    @abc.abstractmethod
    def run(self, ops: Ops, inputs: list[Value]) -> Sequence[Value | None]:
        """Op by op."""

    @abc.abstractmethod
    def squares(self, arrays: list[Any], factors: list[float], constant: float) -> tuple[float, float]:
        """The sum of squares of `constant + factors @ arrays`, and that of the first array, on their device."""

    def recurs(self) -> bool | None:
        """Whether the compiled code gives a NaN or an Inf again. `None` if it cannot be run with no effect."""
        return None

    def _arguments(self) -> tuple[ArrayView, ...]:
        return tuple(array.view for array in self.inputs if array.view is not None)

    def record(self, recorder: ArrayRecorder, outputs: Sequence[Array | None], error: str | None = None) -> None:
        """An output that is no new array is `None`."""
        views = {at: array.view for at, array in enumerate(outputs) if array is not None and array.view is not None}
        self._results = tuple(views)
        site = self.region.site_of_call(self._results)
        self.recorded = recorder.op(site, self._arguments(), list(views.values()), None, error)

    def record_refusal(self, recorder: ArrayRecorder, node: Node | None, message: str) -> None:
        """It has run out of memory, at this node or else most likely at the one with the largest result."""
        nodes = (it for it in self.region.graph.nodes if it.name is not None)
        node = node or max(nodes, key=lambda it: it.bytes, default=self.region.caller)
        site = Sites(recorder, self.region.caller, is_run_again=False).of(node, Op(node.name or ""))
        self.recorded = recorder.op(site, self._arguments(), [], None, message)

    def run_again(self, recorder: ArrayRecorder, budget: Budget) -> Value | None:
        """Its ops enter the trace. Returns a non-finite gradient, if they gave one."""
        self.has_run_again = True
        input_bytes = sum(array.memory.bytes for array in self.inputs)
        if self.recorded is None or self.region.closed or input_bytes > budget.bytes:
            return None
        inputs = [array.value() for array in self.inputs]
        if any(value.array is None for value in inputs):
            return None
        ops = Ops(recorder, self.region.sites, budget._replace(bytes=budget.bytes - input_bytes))
        results, recurs = list[Value | None](), None
        recorder.runs_again()
        with contextlib.suppress(StoppedError, CannotLowerError, MemoryError):
            outputs = self.run(ops, inputs)
            if ops.gradient_squares:
                recorder.gradient_norm_is(math.sqrt(sum(ops.gradient_squares.values())))
            # An op must have made each.
            own = (outputs[at] for at in self._results)
            results = [ops.clone(it) if it is not None and it.storage is None else it for it in own]
            if recorder.is_suspect(self.recorded) and all(it is None or is_finite(it.array) for it in results):
                ops.has_other_draws |= self.draws
                recurs = False if ops.has_other_draws else self.recurs()
        recorder.ran_again(self.recorded, [it.view() if it else None for it in results], recurs, ops.has_other_draws)
        return ops.bad_gradient
