"""Every op of the engine against PyTorch: schemas, values, gradients, second gradients and errors."""

import collections
import contextlib
import dataclasses
import itertools
import math
import random
import re

import pytest
import torch

from engine import judge, variants
from engine.calls import PLACEMENT, Call, overload, parameters, restored, tensors
from engine.differences.excuse import Finding, excuses_for, pytorchs
from engine.differences.known import KNOWN, ONLY_ON_GPUS, UNDERIVED
from engine.driver import DTYPES, Engine
from engine.samples import harvest
from engine.shadow import SHADOWED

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


def judged(call, variant, answer, theirs):
    is_backward = "backward" in call.name
    found = list(judge.differences(answer, theirs, {}, call.dtype, is_backward))
    if found and not is_random(call):
        with contextlib.suppress(*REJECTIONS):
            found = list(judge.differences(answer, theirs, pytorchs(call.widened()), call.dtype, is_backward))
    return [Finding(**vars(difference), call=call, variant=variant, answer=answer) for difference in found]


def compare(engine, call, variant, counts, has_derivatives):
    """What is wrong with the engine's answer."""
    try:
        call, (results, written) = requiring_grad(call) if has_derivatives else (call, call.run())
    except REJECTIONS as rejection:
        answer = engine.call(call.name, call.arguments, written=call.written)
        context = dict(call=call, variant=variant, answer=answer)
        if "error" in answer and not answer["error"].startswith(call.name.rsplit(".", 1)[0]):
            return [Finding("values", "nameless", answer["error"], **context)]
        is_binding = not NO_SHAPE_ERROR.search(str(rejection))
        counts["errors"] += is_binding
        is_wrong = is_binding and "error" not in answer
        return [Finding("values", "accepted", str(rejection)[:200], **context)] if is_wrong else []
    if variant == "misshapen":
        return []
    theirs, seeds = judge.stages_of(results, call.leaves(), written)
    answer = engine.call(call.name, call.arguments, written=call.written, **seeds)
    if "values" in answer and not call.written:
        answer["values"] = call.without_scratch(answer["values"])
    if is_random(call):
        answer, theirs = (
            {**s, "values": list(map(torch.zeros_like, s["values"]))} if "values" in s else s for s in (answer, theirs)
        )
    counts.update(stage for stage in theirs if stage in answer)
    return judged(call, variant, answer, theirs)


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
        # The mask of a kernel's own dropout is the engine's to add.
        ours = [parameter for parameter in ours if parameter[0] != "kept"]
        if [(key, default) for key, _, default in ours] != theirs:
            wrong[name] = theirs
        assert all(is_keyword for key, is_keyword, _ in ours if parameters(name)[key].kwarg_only), name
    assert not wrong, str(wrong)


@pytest.fixture(scope="module")
def samples():
    """For each op, the calls that PyTorch accepts and those that it rejects."""
    with Engine() as engine:
        accepted, rejected = harvest(list(itertools.filterfalse(SHADOWED.match, engine.schemas)))
    return {name: (accepted[name], rejected[name]) for name in accepted}


def findings_of(engine, name, cases, counts):
    for variant, call in cases:
        counts.update(["calls", NAMES[call.dtype], variant])
        yield from compare(engine, call, variant, counts, name not in engine.replayed)


def gaps_in(engine, name, counts):
    """What the comparisons of an op left out."""
    if not counts["values"] or not all(counts[dtype] for dtype in DTYPES):
        yield f"{name} was not compared in every dtype"
    has_gradients = name not in engine.replayed and not CONSTANT.match(name.removeprefix("aten."))
    if has_gradients and not counts["second gradients"] and name not in UNDERIVED:
        yield f"{name} underived"
    if counts["second gradients"] and name in UNDERIVED:
        yield f"{name} is no longer underived"


def test_ops_match_pytorch(engine, samples, request, capsys):
    whole = request.config.getoption("--full")
    names = sorted(itertools.filterfalse(ONLY_ON_GPUS.match, samples))
    if not whole:
        names = [name for name in names if name not in engine.replayed or random.Random(name).random() < 0.2]
    total, problems, known, needed = collections.Counter(), [], 0, set()
    for name in names:
        counts = collections.Counter()
        for finding in findings_of(engine, name, cases(name, *samples[name], whole), counts):
            if excuses := excuses_for(finding, KNOWN):
                known += 1
                needed.update(excuses)
            else:
                problems.append(f"{finding}\n    {finding.call}")
        problems += gaps_in(engine, name, counts)
        total += counts
    if whole:
        problems += [
            f"no longer a difference: {excuse}" for excuse in KNOWN if not (excuse in needed or excuse.by_luck)
        ]
        with capsys.disabled():
            print(f"\n{len(engine.schemas)} ops: {dict(total)}; {known} known differences")
    assert not problems, f"{len(problems)} problems:\n" + "\n".join(problems[:100])


def example_of(excuse, engine, samples):
    """The first finding of the whole sweep that needs it."""
    for name in excuse.names:
        # Most in-place calls are a variant of the plain op's.
        name = name if name in samples else name.replace("_.", ".")
        calls = cases(name, *samples[name], whole=True)
        calls = ((variant, call) for variant, call in calls if excuse.is_for(call, variant))
        for finding in findings_of(engine, name, calls, collections.Counter()):
            if excuse in excuses_for(finding, KNOWN):
                return finding
    return None


def wrong_answers(finding, excuse):
    """The engine's result with another shape or dtype, or with one wrong element where the excuse applies."""
    ours = finding.ours
    yield ours.unsqueeze(0)
    yield ours.to(torch.int16 if ours.dtype != torch.int16 else torch.int8)
    if not ours.numel() or is_random(finding.call):
        return
    covered = excuse.covered(finding).expand(ours.shape)
    place = tuple((covered if finding.wrong is None else covered & finding.wrong).nonzero()[0])
    value = ours[place].item()
    if not ours.is_floating_point():
        values = [not value] if ours.dtype == torch.bool else [value ^ 64]
    elif math.isfinite(value):
        rounding = max(judge.TOLERANCES[ours.dtype], judge.TOLERANCES.get(finding.call.dtype, 0))
        size = abs(value) + max(ours.double().abs().nan_to_num(0, 0).mean().item(), 1)
        values = [value + 3 * (excuse.bound or rounding * max(judge.SLACK.values())) * size]
        # Some ops have another excuse for an infinity in place of PyTorch's NaN.
        values += [math.inf] * (finding.wrong is None or not finding.theirs[place].isnan())
    else:
        values = [7.25]
    for value in values:
        wrong = ours.clone()
        wrong[place] = value
        yield wrong


def is_excused_with(finding, ours):
    """Whether this would pass in place of the engine's result. PyTorch's is reused, as it may be unwritten memory."""
    stage, call = finding.stage, finding.call
    found = judge.differences({stage: [ours]}, {stage: [finding.theirs]}, {}, call.dtype, "backward" in call.name)
    others = (dataclasses.replace(finding, **vars(other) | {"result": finding.result}) for other in found)
    return all(excuses_for(other, KNOWN) for other in others)


def test_no_excuse_covers_an_invented_answer(engine, samples):
    problems = []
    for excuse in (excuse for excuse in KNOWN if excuse.kind in ("value", "shape", "dtype")):
        if not (finding := example_of(excuse, engine, samples)):
            problems += [f"nothing needs: {excuse}"] * (not excuse.by_luck)
            continue
        problems += [
            f"{ours} passes: {excuse}" for ours in wrong_answers(finding, excuse) if is_excused_with(finding, ours)
        ]
        call = finding.call
        elsewhere = [{"call": dataclasses.replace(call, name="aten.add.Tensor")}, {"result": 99}, {"kind": "error"}]
        elsewhere += [{"call": dataclasses.replace(call, dtype=d)} for d in set(NAMES) - set(excuse.dtypes)]
        elsewhere += [{"stage": stage} for stage in judge.STAGES if stage not in excuse.stages]
        problems += [f"{to} passes: {excuse}" for to in elsewhere if excuse.fits(dataclasses.replace(finding, **to))]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("name", "arguments", "ours", "invented"),
    [
        ("topk", {"k": 2}, [0, 2], [[2, 0], [0, 0], [0, 1], [0, 3]]),
        ("sort", {}, [1, 0, 2, 3], [[1, 0, 0, 3], [0, 1, 2, 3]]),
        ("kthvalue", {"k": 3}, 2, [1, -1, 4]),
        ("mode", {}, 3, [1, -1, 4]),
    ],
)
def test_a_tie_excuses_only_the_right_places(name, arguments, ours, invented):
    call = Call(f"aten.{name}.default", {"self": torch.tensor([5.0, 1.0, 5.0, 5.0])} | arguments, torch.float32)
    values = pytorchs(call)["values"][0]

    def passes(places):
        places = torch.tensor(places)
        theirs = {"values": [values, torch.full_like(places, 99)]}
        (finding,) = judge.differences({"values": [values, places]}, theirs, {}, call.dtype)
        answer = {"values": [values, places]}
        return excuses_for(Finding(**vars(finding), call=call, variant="as_given", answer=answer), KNOWN)

    assert passes(ours)
    assert not list(filter(passes, invented))
