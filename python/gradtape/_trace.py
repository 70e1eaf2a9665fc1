"""Reading a trace. Only `Tensor.values` needs PyTorch or NumPy."""

import contextlib
import itertools
import json
import math
import ntpath
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any

from gradtape._answer import Diagnosis, in_html
from gradtape._native import Reader, TraceError
from gradtape._options import as_bytes, as_list

_EVENTS_AT_A_TIME = 4096


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def _in_brief(kind: str, *parts: object) -> str:
    """A repr. Names come from the trace, and a terminal must find nothing in them to obey."""
    text = ", ".join(str(part) for part in parts if part)
    return f"<{kind} {''.join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)}>"


@dataclass(frozen=True)
class Stats:
    """What a tensor held. `min`, `max`, `mean` and `rms` are of its finite values."""

    nan: int
    pos_inf: int
    neg_inf: int
    zeros: int
    min: float
    max: float
    mean: float
    rms: float
    digest: str | None = None
    """Of its bits, in hexadecimal. Only an op's output has one."""

    @property
    def finite(self) -> bool:
        return not (self.nan or self.pos_inf or self.neg_inf)


@dataclass(frozen=True)
class Tensor:
    """One input or output of one op."""

    dtype: str
    shape: tuple[int, ...]
    label: str | None
    """What it is to the model, as in `parameter fc.weight`."""
    stats: Stats | None
    """None for a view that an op only made, for unwritten memory, and for most inputs that are part of a tensor."""
    source: InitVar[tuple[Reader, int, bool, int]]

    def __post_init__(self, source: tuple[Reader, int, bool, int]) -> None:
        # It is no field, since `dataclasses.asdict`, which pandas calls, would copy it.
        vars(self)["_source"] = source

    def _type(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def _non_finite(self) -> list[str]:
        stats = self.stats
        counts = {"NaN": stats.nan, "Inf": stats.pos_inf, "-Inf": stats.neg_inf} if stats else {}
        return [f"{count:,} {name}" for name, count in counts.items() if count]

    def __repr__(self) -> str:
        stats, figures = self.stats, None
        if stats and stats.nan + stats.pos_inf + stats.neg_inf < math.prod(self.shape):
            is_one = stats.min == stats.max
            figures = f"{stats.min:.4g}" if is_one else f"{stats.min:.4g} to {stats.max:.4g}, rms {stats.rms:.4g}"
        return _in_brief("Tensor", self._type(), self.label, *self._non_finite(), figures)

    def values(self) -> Any:
        """Computes it by replaying its step up to this op: a `torch.Tensor`, or for JAX and TensorFlow a NumPy array.

        Raises:
            TraceError: The step has no keyframe.
        """
        reader, op, is_output, index = vars(self)["_source"]
        if reader.framework in ("jax", "tensorflow"):
            from gradtape._arrays._memory import from_bytes

            return from_bytes(reader.values(op, is_output, index), self.dtype, self.shape)
        from gradtape._torch import _tensors

        data = _tensors.from_bytes(reader.values(op, is_output, index))
        dtype = _tensors.DTYPES[self.dtype]
        return data.view(dtype).reshape(self.shape) if len(data) else data.new_empty(self.shape, dtype=dtype)


@dataclass(frozen=True)
class Op:
    id: int
    name: str
    """As in `aten.addmm.default`. Names that begin with `gradtape.` are things that the recorder observed."""
    step: int
    phase: str
    module: str | None
    file: str | None
    line: int | None
    source: str | None
    arguments: dict[str, Any] = field(repr=False)
    """By name. A tensor is one of `inputs`, and a dtype or a device is its name."""
    inputs: tuple[Tensor, ...] = field(repr=False)
    outputs: tuple[Tensor, ...] = field(repr=False)
    forward: int | None = field(repr=False)
    """For a backward op, the id of the op that it differentiates."""
    error: str | None = field(repr=False)
    run_again: bool = field(repr=False)
    """The program ran it inside compiled code, and gradtape ran it again by itself."""
    iteration: int | None = field(default=None, repr=False)
    """In a loop of compiled code, the turn of the innermost, from 0."""

    def __repr__(self) -> str:
        line = self.file and f"{ntpath.basename(self.file)}:{self.line}"
        worst = max(self.outputs, key=lambda output: bool(output._non_finite()), default=None)
        gives = [f"gives {worst._type()}", *worst._non_finite()] if worst else ["raised" if self.error else ""]
        return _in_brief("Op", f"{self.id} {self.name}", f"step {self.step} {self.phase}", line, self.module, *gives)


def _plain(value: Any, inputs: tuple[Tensor, ...] = ()) -> Any:
    match value:
        case list():
            return [_plain(item, inputs) for item in value]
        case {"float": text}:
            return float(text)
        case {"complex": parts}:
            return complex(*_plain(parts))
        case {"tensor": index}:
            return inputs[index]
        case {"sparse": [_, [*_, parts]]}:
            return _plain(parts, inputs)
        case dict():
            return next(iter(value.values()))
    return value


def _ops(reader: Reader, first: int, end: int) -> Iterator[Op]:
    def tensors(op: dict[str, Any], side: str) -> Iterator[Tensor]:
        for index, facts in enumerate(op[side]):
            stats = facts["stats"] and Stats(**facts["stats"])
            source = reader, op["id"], side == "outputs", index
            yield Tensor(facts["dtype"], tuple(facts["shape"]), facts["label"], stats, source)

    for start in range(first, end, _EVENTS_AT_A_TIME):
        for op in json.loads(reader.ops(start, min(start + _EVENTS_AT_A_TIME, end))):
            inputs = tuple(tensors(op, "inputs"))
            keys = "id", "name", "step", "phase", "module", "file", "line", "source", "forward", "error", "run_again"
            arguments = {name: _plain(value, inputs) for name, value in op["arguments"]}
            facts = {key: op[key] for key in keys} | {"iteration": op.get("iteration")}
            yield Op(**facts, arguments=arguments, inputs=inputs, outputs=(*tensors(op, "outputs"),))


@dataclass(frozen=True)
class Pass:
    """A micro-batch, a skipped update, a validation batch, or the whole of a plain step."""

    step: int
    number: int
    loss: float | None
    gradient_norm: float | None
    loss_scale: float | None
    learning_rate: float | None
    skipped: bool
    source: InitVar[tuple[Reader, int, int]]

    def __post_init__(self, source: tuple[Reader, int, int]) -> None:
        vars(self)["_source"] = source

    def ops(self) -> Iterator[Op]:
        return _ops(*vars(self)["_source"])


@dataclass(frozen=True)
class Step:
    number: int
    passes: tuple[Pass, ...]

    def __repr__(self) -> str:
        def latest(name: str) -> str | None:
            known = (value for each in reversed(self.passes) if (value := getattr(each, name)) is not None)
            return next((f"{name.replace('_', ' ')} {value:.4g}" for value in known), None)

        passes, skipped = len(self.passes), sum(each.skipped for each in self.passes)
        counts = passes > 1 and _counted(passes, "pass"), skipped and f"{skipped} skipped"
        return _in_brief("Step", str(self.number), *counts, latest("loss"), latest("gradient_norm"))

    def ops(self) -> Iterator[Op]:
        return itertools.chain.from_iterable(each.ops() for each in self.passes)


@dataclass(frozen=True)
class Layer:
    """A module or a parameter in one step. None is not measured, and Inf stands for a tensor that was not finite."""

    step: int
    name: str
    kind: str
    """`module` or `parameter`."""
    output_rms: float | None = None
    zero_share: float | None = None
    weight_rms: float | None = None
    gradient_norm: float | None = None
    """Before clipping."""
    update_ratio: float | None = None
    """The size of the update, relative to the weight."""


class Trace:
    """One rank of one attempt, as it stood when it was opened. Made by `gradtape.open`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __repr__(self) -> str:
        info = self.info()
        return _in_brief("Trace", self._reader.path, _counted(info["steps"], "step"), _counted(info["ops"], "op"))

    def _repr_html_(self) -> str | None:
        return in_html(self._reader, (None, [], None))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))
        with contextlib.suppress(TraceError):
            printer.text("\n" + self._reader.text((None, [], None)).rstrip())

    def info(self) -> dict[str, Any]:
        """What `gradtape info --json` prints."""
        return dict(json.loads(self._reader.info()))

    def diagnose(
        self, *, failure: int | None = None, harmless: str | Iterable[str] = (), memory_limit: int | str | None = None
    ) -> dict[str, Any]:
        """What `gradtape diagnose --json` prints."""
        limit = None if memory_limit is None else as_bytes(memory_limit)
        return Diagnosis.of(self._reader, (failure, as_list(harmless), limit))

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """In order. Whatever ran after the last update is one more."""

        def as_pass(facts: dict[str, Any]) -> Pass:
            first, end = facts.pop("events")
            return Pass(**{key: _plain(value) for key, value in facts.items()}, source=(self._reader, first, end))

        by_step = itertools.groupby(json.loads(self._reader.passes()), lambda facts: facts["step"])
        return tuple(Step(number, tuple(map(as_pass, passes))) for number, passes in by_step)

    def ops(self) -> Iterator[Op]:
        return itertools.chain.from_iterable(step.ops() for step in self.steps)

    def passes(self) -> list[Pass]:
        """Of all the steps, in order."""
        return [each for step in self.steps for each in step.passes]

    def layers(self, *names: str) -> list[Layer]:
        """The history of the modules and parameters that have one of these in their names, or else of all."""
        rows = self._reader.layers(list(names))
        return [Layer(step, name, "parameter" if trains else "module", **known) for step, name, trains, known in rows]

    def op(self, id: int) -> Op:
        for found in _ops(self._reader, max(id, 0), id + 1):
            return found
        raise TraceError(f"the trace has no op {id}")


def open(
    path: str | os.PathLike[str] = "run.tape",
    *,
    attempt: int | None = None,
    rank: int | None = None,
    imports: str | Iterable[str] = (),
) -> Trace:
    """Opens a trace, which may be damaged or still growing.

    Args:
        path: A recording's folder or a packed trace, here or at `user@host:path`.
        attempt: By default the last.
        rank: By default the first.
        imports: Modules whose custom ops may run when values are replayed.

    Raises:
        FileNotFoundError: Nothing is at the path.
        TraceError: It is no trace, or has a newer format.
        ConnectionError: The other machine cannot be reached.
    """
    return Trace(Reader(os.path.expanduser(path), attempt, rank, sys.executable, as_list(imports)))


def diff(
    a: Trace | str | os.PathLike[str], b: Trace | str | os.PathLike[str], *, tolerance: float | str | None = None
) -> dict[str, Any]:
    """What `gradtape diff --json` prints.

    Args:
        a: A trace, or its path.
        b: Another.
        tolerance: Compare statistics and not bits: `"auto"`, or a share such as `1e-4`.
    """
    share = None if tolerance is None or tolerance == "auto" else float(tolerance)
    if share is not None and not 0 <= share < 1:
        raise ValueError(f'tolerance is "auto" or a number from 0 to below 1, not {tolerance}')
    first, second = (it if isinstance(it, Trace) else open(it) for it in (a, b))
    return dict(json.loads(first._reader.diff(second._reader, tolerance is not None, share)))
