"""A difference between the engine and PyTorch, and what it takes to excuse one."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from engine import judge
from engine.calls import Call, parameters


@dataclasses.dataclass(kw_only=True)
class Finding(judge.Difference):
    """A difference with the call that showed it. `finding["dim"]` is an argument of that call."""

    call: Call
    variant: str
    answer: dict

    def __str__(self):
        return f"{self.call.name} {self.call.dtype} {self.variant} {super().__str__()}"

    def __getitem__(self, key):
        return self.call.arguments.get(key, parameters(self.call.name)[key].default_value)

    def agrees_with(self, expected):
        stage = judge.held_as(self.stage, "backward" in self.call.name)
        return judge.agreement(self.ours, expected.to(self.ours.dtype), expected, stage, self.call.dtype)

    def as_in(self, call):
        """PyTorch's corresponding result for another call."""
        return pytorchs(call)[self.stage][self.result]

    def as_from(self, *results):
        """The corresponding one of these results, or of their gradients."""
        return judge.stages_of(results, self.call.leaves())[0][self.stage][self.result]


@dataclasses.dataclass(frozen=True, eq=False)
class Excuse:
    """A finding must fit every field. An excuse for a result must also say what the engine gives instead."""

    reason: str
    # With spaces between them, and without "aten." and ".default".
    ops: str
    dtypes: tuple[torch.dtype, ...]
    kind: str = "value"
    _: dataclasses.KW_ONLY
    # None for any.
    variant: str | None = None
    stages: tuple[str, ...] = ("values",)
    results: tuple[int, ...] = (0,)
    # A part of the engine's error, or of PyTorch's for a call that the engine accepted.
    says: str | None = None
    # What must hold, for the finding or for each element that differs.
    where: Callable[[Finding], bool | torch.Tensor] | None = None
    # What the engine must give, up to the usual rounding: a number, or the whole result.
    gives: Callable[[Finding], float | torch.Tensor] | None = None
    # The largest error, as a share of the element.
    bound: float | None = None
    # Whether it shows depends on the CPU's instructions or on what memory held, so a sweep may not need it.
    by_luck: bool = False

    def __post_init__(self):
        needed = {"value": self.gives or self.bound or self.where, "shape": self.gives, "dtype": self.gives}
        assert needed.get(self.kind, self.says), f"too wide: {self}"

    def __str__(self):
        return f"{self.reason} ({self.kind} of {self.ops})"

    @functools.cached_property
    def names(self):
        return [f"aten.{op}" if "." in op else f"aten.{op}.default" for op in self.ops.split()]

    def is_for(self, call, variant):
        return call.name in self.names and call.dtype in self.dtypes and self.variant in (None, variant)

    def fits(self, finding):
        return (
            self.is_for(finding.call, finding.variant)
            and finding.kind == self.kind
            and finding.stage in self.stages
            and finding.result in (None, *self.results)
            and (self.says or "") in finding.text
        )

    def covered(self, finding):
        """Which elements of a finding that fits it explains, or one flag for all."""
        covered = torch.as_tensor(self.where(finding) if self.where else True)
        if self.bound:
            covered = covered & ((finding.ours.double() / finding.theirs - 1).abs() <= self.bound)
        if self.gives and covered.any():
            expected, ours = self.gives(finding), finding.ours
            expected = expected.detach() if torch.is_tensor(expected) else torch.full_like(ours, expected)
            if expected.shape != ours.shape or (self.kind != "value" and expected.dtype != ours.dtype):
                return torch.tensor(False)
            agrees = finding.agrees_with(expected)
            # Places are right only together: taking some from each rule could name one element twice.
            covered = covered & (agrees if ours.is_floating_point() else agrees.all())
        return covered


def excuses_for(finding, excuses):
    """Those that together explain every element that differs, or none."""
    left, used = torch.tensor(True) if finding.wrong is None else finding.wrong, []
    for excuse in excuses:
        if excuse.fits(finding):
            covered = excuse.covered(finding)
            covered = covered.all() if finding.wrong is None else covered
            used += [excuse] * bool((left & covered).any())
            if not (left := left & ~covered).any():
                return used
    return []


def pytorchs(call):
    """Its results, stage by stage."""
    results, written = call.run()
    return judge.stages_of(results, call.leaves(), written)[0]
