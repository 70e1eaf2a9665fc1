"""Holding the engine's answer against PyTorch's: values, gradients and second gradients."""

import dataclasses

import torch

from engine.calls import tensors

STAGES = ["values", "gradients", "graphed gradients", "second gradients"]
# Of an element's size plus the tensor's mean size. Each stage has more roundings behind it than the one before.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SLACK = dict(zip(STAGES, [1, 4, 4, 16], strict=True))


def seeds_for(results):
    """Eighths, which every float dtype holds exactly, and never 0, which would make a NaN of each infinity."""
    generator = torch.Generator().manual_seed(len(results))

    def seed(result):
        eighths = torch.randint(-8, 8, result.shape, generator=generator)
        return ((eighths + (eighths >= 0)) / 8).to(result.dtype)

    return [seed(result) if torch.is_tensor(result) and result.requires_grad else None for result in results]


def gradients(results, seeds, inputs, **mode):
    pairs = [(result, seed) for result, seed in zip(results, seeds, strict=True) if seed is not None]
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return [torch.zeros_like(tensor) for tensor in inputs]
    results, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(results, inputs, seeds, allow_unused=True, retain_graph=True, **mode)
    return [torch.zeros_like(tensor) if grad is None else grad for grad, tensor in zip(found, inputs, strict=True)]


def differentiated(results, leaves):
    """The stages of gradients that PyTorch has formulas for, and the seeds with which the engine should repeat them."""
    seeds = [seed if seed is None else seed.requires_grad_() for seed in seeds_for(results)]
    stages, second_seeds = {}, seeds_for(leaves)
    if not leaves or not tensors(seeds):
        return stages, {}
    try:
        stages["gradients"] = gradients(results, seeds, leaves)
        first = stages["graphed gradients"] = gradients(results, seeds, leaves, create_graph=True)
        stages["second gradients"] = gradients(first, second_seeds, leaves + tensors(seeds))
    except (RuntimeError, IndexError):
        pass
    return stages, {"seeds": seeds, "second_seeds": second_seeds}


def stages_of(results, leaves, written=()):
    stages, seeds = differentiated(results, leaves)
    return {"values": [*results, *written]} | stages, seeds


@dataclasses.dataclass
class Difference:
    stage: str
    # Of one result: "value", "shape" or "dtype". Of a whole stage: "error", "count", "accepted" or "nameless".
    kind: str
    text: str
    result: int | None = None
    ours: object = dataclasses.field(default=None, repr=False)
    theirs: object = dataclasses.field(default=None, repr=False)
    # The elements that differ, if it is only some.
    wrong: torch.Tensor | None = dataclasses.field(default=None, repr=False)

    def __str__(self):
        return f"{self.stage} {self.kind}: {self.text}" + f" (result {self.result})" * (self.result is not None)


def identical(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def agreement(ours, theirs, exact, stage, precision):
    """Which elements are right.

    `theirs` is PyTorch's in the same dtype, and `exact` its result in f64, if that differs. An element may agree with
    either, and may be off by as much as PyTorch's worst.
    """
    agrees = identical(ours, theirs) | identical(ours, exact.to(ours.dtype))
    if ours.is_floating_point() and not agrees.all():
        tolerance = max(TOLERANCES[ours.dtype], TOLERANCES.get(precision, 0)) * SLACK[stage]
        own, native, exact = ours.double(), theirs.double(), exact.double()
        size = exact.abs().nan_to_num(0, 0)
        typical = max(size.mean().item(), 1e-2 if stage == "values" else 1)
        allowed = tolerance * (size + typical) + 2 * (native - exact).abs().nan_to_num(0, 0).max()
        agrees |= ((own - exact).abs() <= allowed) | ((own - native).abs() <= allowed)
    return agrees


def difference(ours, theirs, exact, stage, precision):
    """What is wrong with one result, if anything: the kind, a text, and the elements."""
    if not torch.is_tensor(theirs):
        is_same = type(ours) is type(theirs) and (ours == theirs or (ours != ours and theirs != theirs))
        return None if is_same else ("value", f"{ours}, not {theirs}", None)
    if not torch.is_tensor(ours) or ours.shape != theirs.shape:
        return "shape", f"{getattr(ours, 'shape', ours)}, not {theirs.shape}", None
    if ours.dtype != theirs.dtype:
        return "dtype", f"{ours.dtype}, not {theirs.dtype}", None
    if torch.equal(ours, theirs):
        return None
    exact = exact.detach() if torch.is_tensor(exact) and exact.shape == theirs.shape else theirs
    wrong = ~agreement(ours, theirs, exact, stage, precision)
    if not wrong.any():
        return None
    own, native = ours[wrong], theirs[wrong]
    return "value", f"{own[:3].tolist()}, not {native[:3].tolist()}, in {len(own)} of {ours.numel()}", wrong


def held_as(stage, is_backward):
    """The values of a backward op are gradients already."""
    return "gradients" if is_backward and stage == "values" else stage


def differences(answer, theirs, exact, precision, is_backward=False):
    for stage, expected in theirs.items():
        if stage not in answer:
            yield Difference(stage, "error", answer["error"])
            return
        if len(answer[stage]) != len(expected):
            yield Difference(stage, "count", f"{len(answer[stage])} results, not {len(expected)}")
            return
        triples = zip(answer[stage], expected, exact.get(stage, expected), strict=True)
        for number, (ours, native, wide) in enumerate(triples):
            native = native.detach() if torch.is_tensor(native) else native
            if problem := difference(ours, native, wide, held_as(stage, is_backward), precision):
                kind, text, wrong = problem
                yield Difference(stage, kind, text, number, ours, native, wrong)
