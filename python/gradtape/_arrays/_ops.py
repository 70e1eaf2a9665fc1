"""Running a framework's ops one by one, and recording each as the engine's ops that it is lowered to."""

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape._arrays._graph import BACKWARD, OPTIMIZER, Node
from gradtape._arrays._memory import Memory, dtype_name, is_finite, is_float
from gradtape._arrays._parts import GIVE_FLAGS, GIVE_PLACES, PARTS, TAKE_A_NUMBER
from gradtape._arrays._sites import Op, Sites
from gradtape._arrays._value import Value
from gradtape._native import ArrayRecorder, RecordedOp
from gradtape._options import as_text

Lowering = Callable[[list[Value]], object]
"""It is given the framework's results, and records the parts that lead to each."""


class CannotLowerError(Exception):
    """The op is recorded whole, and a replay takes its results from the trace."""


class StoppedError(Exception):
    """An op has raised, or the budget is spent."""


class Budget(NamedTuple):
    deadline: float = math.inf
    bytes: float = math.inf
    """For the results that are alive at once."""


UNLIMITED = Budget()


def _add(count: list[int], more: int) -> None:
    """No method of `Ops`, since a finalizer that held that would keep its values alive."""
    count[0] += more


class Ops:
    """Each part is a method, as in `ops.mul(x, y, out=result)`. Without `out`, NumPy computes it."""

    def __init__(self, recorder: ArrayRecorder, sites: Sites, budget: Budget = UNLIMITED) -> None:
        self._recorder, self._sites, self._budget = recorder, sites, budget
        self._live_bytes = [0]
        self._node = Node(None)
        self._unwritten: dict[object, Value] = {}
        self._error: str | None = None
        self.iteration: int | None = None
        self.latest: RecordedOp | None = None
        self.bad_gradient: Value | None = None
        """The first non-finite value of backward that the optimizer read."""
        self.gradient_squares: dict[tuple[Node, int], float] = {}
        """The sum of squares of each result of backward that the optimizer read."""
        self.has_other_draws = False

    def stored(self, array: Any) -> Value:
        if dtype_name(array.dtype) is None:
            return Value(array)
        memory = Memory.of(array)
        if self._budget.bytes < math.inf:
            _add(self._live_bytes, memory.bytes)
            weakref.finalize(memory, _add, self._live_bytes, -memory.bytes)
        return Value(memory.on_host(), self._recorder.storage(memory, memory.bytes, None))

    def constant(self, number: float, like: Value) -> Value:
        return Value(np.asarray(number, like.dtype))

    def in_trace(self, value: Value) -> Value:
        """The same values, with a storage."""
        if value.storage is None and value.stand_in is None:
            if not isinstance(value.array, np.ndarray) or dtype_name(value.dtype) is None:
                raise CannotLowerError
            if value.is_uniform() and value.dtype.kind != "c":
                own = self._record(
                    "full", [[], value.array.flat[0].item(), value.dtype], self.stored(value.array.flat[:1].reshape(()))
                )
            else:
                own = self.stored(
                    np.array(value.array[tuple(slice(None if step else 1) for step in value.array.strides)])
                )
            value.stand_in = own.expanded(value.shape)
        return value.stand_in or value

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.in_trace(argument).view()
        if isinstance(argument, list | tuple):
            return [self._argument(item) for item in argument]
        return argument.item() if isinstance(argument, np.generic) else argument

    def _record(self, name: str, arguments: Sequence[Any], out: Value) -> Value:
        part, args = PARTS[name], tuple(map(self._argument, arguments))
        site = self._sites.of(self._node, Op(self._node.name or "", part.lowered, part.parameters, part.pointwise))
        if self._unwritten.pop(out.storage, None) is not None and self._error is not None:
            self.latest = self._recorder.op(site, args, [], self.iteration, self._error)
            raise StoppedError
        self.latest = self._recorder.op(site, args, [out.view()], self.iteration)
        return out

    def _computed(self, name: str, arguments: Sequence[Any]) -> Any:
        def plain(argument: Any) -> Any:
            if isinstance(argument, list):
                return [plain(item) for item in argument]
            return argument.array if isinstance(argument, Value) else argument

        if (compute := PARTS[name].compute) is None:
            raise CannotLowerError
        like = arguments[{"where": 1, "cast": 1, "full": 2}.get(name, 0)]
        like = like[0] if isinstance(like, list) else like
        dtype = np.bool_ if name in GIVE_FLAGS else np.int64 if name in GIVE_PLACES else getattr(like, "dtype", like)
        with np.errstate(all="ignore"):
            return np.array(compute(*map(plain, arguments)), dtype, order="C")

    def part(self, name: str, *arguments: Any, out: Value | None = None) -> Value:
        if name in TAKE_A_NUMBER:
            first, second = arguments
            if name in ("add", "mul") and first.storage is None and isinstance(second, Value):
                first, second = second, first
            if (
                isinstance(second, Value)
                and second.storage is None
                and second.is_uniform()
                and second.dtype.kind != "c"
            ):
                first, second = (
                    first.expanded(np.broadcast_shapes(first.shape, second.shape)),
                    second.array.flat[0].item(),
                )
            arguments = first, second
        return self._record(name, arguments, self.stored(self._computed(name, arguments)) if out is None else out)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in PARTS:
            raise AttributeError(name)
        return functools.partial(self.part, name)

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        array = value.array.reshape(shape)
        if value.storage is None or not array.size or np.may_share_memory(array, value.array):
            return value.viewed(array)
        return self.reshaped(self.clone(value), shape)

    def stacked(self, rows: Sequence[Value]) -> Value:
        if any(row.storage is not None for row in rows):
            return self.stack(list(rows), 0)
        return Value(np.stack([row.array for row in rows]))

    def into(self, out: Value, shape: Sequence[int]) -> Value:
        """A result in another shape. That of an op which raised may have any."""
        return out if self._error else self.reshaped(out, shape)

    def at(self, node: Node) -> "Ops":
        """The parts that follow are this node's."""
        self._node = node
        if time.monotonic() > self._budget.deadline or self._live_bytes[0] > self._budget.bytes:
            raise StoppedError
        return self

    def _whole(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        args = tuple(value.view() for value in inputs)
        site = self._sites.of(
            self._node, Op(self._node.name or "", None, tuple(f"input{at}" for at in range(len(args))))
        )
        views = [] if self._error else [value.view() for value in outputs]
        self.latest = self._recorder.op(site, args, views, self.iteration, self._error)

    def _lower(self, lowering: Lowering | None, outputs: list[Value]) -> bool:
        """A lowering may be given arguments that the op itself has refused."""
        with contextlib.suppress(CannotLowerError, IndexError, KeyError, TypeError, ValueError):
            if lowering is not None and self._unwritten:
                lowering(outputs)
                return self._error is None
        return False

    def record(self, inputs: Sequence[Value], results: Sequence[Any], lowering: Lowering | None) -> list[Value]:
        """An op that has given these results."""
        followed = [value for value in inputs if value.storage is not None]
        makes_garbage = not followed and not all(map(is_finite, results)) and all(is_finite(it.array) for it in inputs)
        if not (followed or makes_garbage or self._error):
            return [Value(array) for array in results]
        outputs = [self.stored(array) for array in results]
        self._unwritten = {value.storage: value for value in outputs if value.storage is not None}
        is_lowered = self._lower(lowering, outputs)
        # What the engine lacks for integers is done to random bits, as a rule. Its results only arrive in the trace.
        takes_floats = makes_garbage or any(is_float(value.dtype) for value in followed)
        gives_floats = any(is_float(value.dtype) for value in self._unwritten.values())
        if not is_lowered and (self._error or (takes_floats and gives_floats)):
            self._whole(followed, list(self._unwritten.values()))
        else:
            outputs = [Value(value.array) if value.storage in self._unwritten else value for value in outputs]
        self._unwritten = {}
        if self.bad_gradient is None and self._node.phase == OPTIMIZER:
            self._look_for_bad_gradient(inputs)
        return outputs

    def optimizer_reads(self, source: Node, value: Value, output: int = 0) -> None:
        if source.phase == BACKWARD and (source, output) not in self.gradient_squares and is_float(value.dtype):
            with np.errstate(all="ignore"):
                self.gradient_squares[source, output] = float(np.square(value.array, dtype=np.float64).sum())

    def _look_for_bad_gradient(self, inputs: Sequence[Value]) -> None:
        if any(source.phase == BACKWARD for source in self._node.inputs):
            bad = (it for it in inputs if it.storage is not None and is_float(it.dtype) and not is_finite(it.array))
            self.bad_gradient = next(bad, None)

    def run(
        self,
        inputs: Sequence[Value],
        execute: Callable[[list[Any]], Sequence[Any]],
        lowering: Lowering | None,
        expected: Callable[[], Sequence[Any]],
    ) -> list[Value]:
        """If the framework raises, the op is recorded with its error. `expected` then gives arrays like its results."""
        try:
            results = execute([value.array for value in inputs])
        except Exception as error:
            self.fail(inputs, as_text(str(error)), lowering, expected())
            raise StoppedError from None
        return self.record(inputs, results, lowering)

    def fail(self, inputs: Sequence[Value], message: str, lowering: Lowering | None, like: Sequence[Any]) -> None:
        self._error = message
        try:
            self.record(inputs, like, lowering)
        except StoppedError:
            pass
        finally:
            self._error = None
