"""Every op of the engine against PyTorch: schemas, values, gradients, second gradients and errors."""

import collections
import contextlib
import itertools
import random
import re

import pytest
import torch

from engine import judge, variants
from engine.calls import PLACEMENT, overload, parameters, restored, tensors
from engine.differences import KNOWN, ONLY_ON_GPUS, reason_for
from engine.driver import DTYPES
from engine.samples import harvest

pytestmark = pytest.mark.filterwarnings("ignore")

REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError)
# PyTorch's reasons to reject a call that are not about shapes or indices. The engine may accept such a call.
NO_SHAPE_ERROR = re.compile(
    r"not implemented|dtype|type|[Bb]ool|[Ii]nteg|float|memory location|overflow|representable|ZeroDivision"
)
# The ops that have no gradients to compare. Those of random ops are in test_random.py.
CONSTANT = re.compile(
    r"_amp|_fused|_local_scalar|a(ll|ny|range|rgm)|bitwise|detach|eye|full|is|ones|zeros|(eq|ne|[lg][te])\.|logical|"
    r"bernoulli|native_dropout\.|normal|rand|uniform"
)
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_random(call):
    """Or else its values are arbitrary in another way."""
    is_seeded = torch.Tag.nondeterministic_seeded in overload(call.name).tags
    return (is_seeded and not re.search("attention|rrelu", call.name)) or "empty" in call.name


def requiring_grad(call):
    """With every float tensor that PyTorch can differentiate by as a leaf, and its outcome."""
    keys = [key for key in call.arguments if any(t.is_floating_point() for t in tensors(call.arguments[key]))]
    keys = [key for key in keys if not key.startswith(("running_", "save_")) and key not in ("mean", "rstd")]
    keys = [key for key in keys if not (key.endswith("weight") and re.search("nll_loss|binary_cross", call.name))]
    with contextlib.suppress(*REJECTIONS):
        if not is_random(call) and not re.search("_fused|_amp", call.name):
            marked = call.changed(lambda t: restored(t).requires_grad_(t.is_floating_point()), keys)
            return marked, marked.run()
    return call, call.run()


def stages_of(call, outcome):
    results, written = outcome
    stages, seeds = judge.differentiated(results, call.leaves())
    return {"values": results + written} | stages, seeds


def compare(engine, call, counts, only_errors, has_derivatives):
    """What is wrong with the engine's answer, as pairs of a stage and a text."""
    try:
        call, outcome = requiring_grad(call) if has_derivatives else (call, call.run())
    except REJECTIONS as rejection:
        answer = engine.call(call.name, call.arguments, written=call.written)
        if "error" in answer and not answer["error"].startswith(call.name.rsplit(".", 1)[0]):
            return [("values", f"nameless: {answer['error']}")]
        is_binding = not NO_SHAPE_ERROR.search(str(rejection))
        counts["errors"] += is_binding
        return [("values", f"accepted: {rejection}"[:200])] if is_binding and "error" not in answer else []
    if only_errors:
        return []
    theirs, seeds = stages_of(call, outcome)
    answer = engine.call(call.name, call.arguments, written=call.written, **seeds)
    if "values" in answer and not call.written:
        answer["values"] = call.without_scratch(answer["values"])
    if is_random(call):
        answer, theirs = (
            {**s, "values": list(map(torch.zeros_like, s["values"]))} if "values" in s else s for s in (answer, theirs)
        )
    counts.update(stage for stage in theirs if stage in answer)
    is_backward = "backward" in call.name
    findings = list(judge.differences(answer, theirs, {}, call.dtype, is_backward))
    if findings and not is_random(call):
        with contextlib.suppress(*REJECTIONS):
            wide = call.widened()
            exact, _ = stages_of(wide, wide.run())
            findings = list(judge.differences(answer, theirs, exact, call.dtype, is_backward))
    return findings


def cases(name, accepted, rejected, whole):
    """Pairs of a variant's name and a call."""
    chooser = random.Random(name)

    def some(calls, count):
        return chooser.sample(calls, min(len(calls), count))

    for dtype in DTYPES.values():
        for variant in [*variants.VARIANTS, *[variants.misshapen] * (dtype == torch.float64)]:
            is_main = variant in (variants.as_given, variants.non_finite) and dtype.is_floating_point
            if whole:
                count = 1000 if is_main and dtype == torch.float64 else 12 if dtype.is_floating_point else 4
            else:
                count = 3 if dtype == torch.float64 else int(variant is variants.as_given or chooser.random() < 0.4)
            for sample in some(accepted, count):
                if call := variant(sample.cast(dtype), chooser):
                    yield variant.__name__, call
    yield from (("rejected", call) for call in rejected)


def test_schemas_are_atens(engine):
    def default(parameter):
        """A repeated size is given once, and a dtype is left to the op."""
        value = None if parameter.name == "dtype" else parameter.default_value
        value = value[0] if isinstance(value, list) and len(set(value)) == 1 else value
        return [value] if parameter.has_default_value() else []

    wrong = {}
    for name, ours in engine.schemas.items():
        assert overload(name), f"ATen has no {name}"
        theirs = [
            (key, default(parameter))
            for key, parameter in parameters(name).items()
            if key != "generator" and not (parameter.kwarg_only and key in PLACEMENT)
        ]
        if [(key, default) for key, _, default in ours] != theirs:
            wrong[name] = theirs
        assert all(is_keyword for key, is_keyword, _ in ours if parameters(name)[key].kwarg_only), name
    assert not wrong, str(wrong)


def findings_of(engine, name, cases, counts):
    """Pairs of a finding and the call that showed it."""
    for variant, call in cases:
        counts.update(["calls", NAMES[call.dtype], variant])
        for stage, text in compare(engine, call, counts, variant == "misshapen", name not in engine.replayed):
            yield f"{call.name} {NAMES[call.dtype]} {variant} {stage} {text}", call
    if not counts["values"] or not all(counts[dtype] for dtype in DTYPES):
        yield f"{name} was not compared in every dtype", ""
    if (
        not counts["second gradients"]
        and name not in engine.replayed
        and not CONSTANT.match(name.removeprefix("aten."))
    ):
        yield f"{name} underived", ""


def test_ops_match_pytorch(engine, request, capsys):
    whole = request.config.getoption("--full")
    names = sorted(itertools.filterfalse(ONLY_ON_GPUS.match, engine.schemas))
    if not whole:
        names = [name for name in names if name not in engine.replayed or random.Random(name).random() < 0.2]
    accepted, rejected = harvest(engine.schemas)
    total, problems, known = collections.Counter(), [], collections.Counter()
    for name in names:
        counts = collections.Counter()
        for finding, call in findings_of(engine, name, cases(name, accepted[name], rejected[name], whole), counts):
            if reason := reason_for(finding.removeprefix("aten.")):
                known[reason] += 1
            else:
                problems.append(f"{finding}\n    {call}")
        total += counts
    if whole:
        problems += [f"no longer a difference: {reason}" for reason in KNOWN if not known[reason]]
        with capsys.disabled():
            print(f"\n{len(engine.schemas)} ops: {dict(total)}; {known.total()} known differences")
    assert not problems, f"{len(problems)} problems:\n" + "\n".join(problems[:100])
