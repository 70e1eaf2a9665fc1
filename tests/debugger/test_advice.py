"""Advice follows from the evidence, and doing as it says cures the run."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from commands import diagnosed, failure_of, script
from support import train

INF = math.inf
NONE = torch.zeros(6, dtype=torch.bool)
IGNORED = torch.full([6], -100)
ROW = torch.ones(3, dtype=torch.bool)


def wide(y):
    return y * torch.tensor([1.0, 2.0, 3.0])


def aligned(y, **options):
    return F.ctc_loss(wide(y).log_softmax(1)[:2, None], torch.tensor([[1, 2, 1]]), [2], [3], **options)


# What goes wrong with the model's output of shape [6, 1], words of the advice, and the same after following it.
CURES = [
    (lambda y: y / (y * 0), "y.clamp_min(1e-6)", lambda y: (y * 0) / (y * 0).clamp_min(1e-6)),
    (lambda y: y % (y * 0), "keep the divisor from 0", lambda y: y % (y * 0).clamp_min(1e-6)),
    (lambda y: (y * 0).reciprocal(), "1 / x.clamp_min", lambda y: 1 / (y * 0).clamp_min(1e-6)),
    (lambda y: (y - 500).sigmoid().log(), "logsigmoid", lambda y: F.logsigmoid(y - 500)),
    (lambda y: (y * 0).log(), "x.clamp_min(1e-12).log()", lambda y: (y * 0).clamp_min(1e-12).log()),
    (lambda y: torch.xlogy(y, y * 0), "argument of the log", lambda y: torch.xlogy(y, (y * 0).clamp_min(1e-12))),
    (lambda y: (y * 0 - 1).log1p(), "above -1", lambda y: (y * 0 - 1).clamp_min(-1 + 1e-6).log1p()),
    (lambda y: (y * 0).sqrt(), "x.clamp_min(1e-12).sqrt()", lambda y: (y * 0).clamp_min(1e-12).sqrt()),
    (lambda y: (y * 0 - 1e-7).sqrt(), "x.clamp_min(1e-12).sqrt()", lambda y: (y * 0 - 1e-7).clamp_min(1e-12).sqrt()),
    (lambda y: (y * 0).rsqrt(), "(x + eps).rsqrt()", lambda y: (y * 0 + 1e-6).rsqrt()),
    (lambda y: (y * 0 + 1.000001).acos(), "past 1", lambda y: (y * 0 + 1.000001).clamp(-1 + 1e-6, 1 - 1e-6).acos()),
    (lambda y: (y * 0 + 1).acos(), "1e-6 away", lambda y: (y * 0 + 1).clamp(-1 + 1e-6, 1 - 1e-6).acos()),
    (lambda y: (y * 0 + 1).atanh(), "1 - 1e-6", lambda y: (y * 0 + 1).clamp(-1 + 1e-6, 1 - 1e-6).atanh()),
    (lambda y: (y * 0 + 0.99999).acosh(), "1 + 1e-6", lambda y: (y * 0 + 0.99999).clamp_min(1 + 1e-6).acosh()),
    (lambda y: (y * 0).logit(), "inside (0, 1)", lambda y: (y * 0).clamp(1e-6, 1 - 1e-6).logit()),
    (lambda y: (y * 0).lgamma(), "softplus(x) + 1e-6", lambda y: (F.softplus(y * 0) + 1e-6).lgamma()),
    (lambda y: (y * 0 - 1e-7) ** 0.3, "absolute value", lambda y: (y * 0 - 1e-7).abs() ** 0.3),
    (lambda y: (y * 0) ** 0.3, "(x + 1e-12).pow(p)", lambda y: (y * 0 + 1e-12) ** 0.3),
    (lambda y: (y + 200).exp().log1p(), "softplus", lambda y: F.softplus(y + 200)),
    (lambda y: (y + 1e6).half(), "in f32 or bf16", lambda y: (y + 1e6).bfloat16()),
    (lambda y: (y + 3e4).half().sum(), "f32", lambda y: (y + 3e4).half().float().sum()),
    (lambda y: y[NONE].mean(), "max(count, 1)", lambda y: y[NONE].sum() / max(int(NONE.sum()), 1)),
    (lambda y: y.var(dim=1), "correction=0", lambda y: y.var(dim=1, correction=0)),
    (lambda y: y + (y > 99) * -INF, "masked_fill", lambda y: y.masked_fill(y > 99, -INF)),
    (aligned, "zero_infinity=True", lambda y: aligned(y, zero_infinity=True)),
    (
        lambda y: wide(y).masked_fill(ROW, -INF).softmax(1),
        "finfo(dtype).min",
        lambda y: wide(y).masked_fill(ROW, torch.finfo(y.dtype).min).softmax(1),
    ),
    (
        lambda y: F.cross_entropy(wide(y), IGNORED),
        'reduction="sum"',
        lambda y: F.cross_entropy(wide(y), IGNORED, reduction="sum") / 1,
    ),
    (
        lambda y: F.layer_norm(wide(y * 0), [3], eps=0),
        "use an eps",
        lambda y: F.layer_norm(wide(y * 0), [3], eps=1e-5),
    ),
    (
        lambda y: (y * 0 + torch.ones(6, 6)).logdet(),
        "multiple of the identity",
        lambda y: (y * 0 + torch.ones(6, 6) + 1e-3 * torch.eye(6)).logdet(),
    ),
    (
        lambda y: torch.where(y > 99, (y * 0).log(), y),
        "before the log",
        lambda y: torch.where(y > 99, (y * 0).clamp_min(1e-12).log(), y),
    ),
    (
        lambda y: torch.where(y > 99, y / (y * 0), y),
        "before dividing",
        lambda y: torch.where(y > 99, y / (y * 0).clamp_min(1e-6), y),
    ),
    (
        lambda y: (y + torch.full([3], -INF)).logsumexp(1).exp(),
        "such as -1e4",
        lambda y: (y + torch.full([3], -1e4)).logsumexp(1).exp(),
    ),
]


def diagnosis_of(term):
    return diagnosed(lambda: train(lambda model, x, step: (term if step == 2 else abs)(model(x)).float().mean()))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("fault", "words", "cure"), CURES, ids=[it[1] for it in CURES])
def test_advice_on_a_nan_cures_it(fault, words, cure):
    assert words in diagnosis_of(fault)["advice"]
    assert diagnosis_of(cure)["verdict"] == "healthy"


@pytest.mark.parametrize("fault", [lambda y: (y - 9).log(), lambda y: (y - 9).sqrt(), lambda y: (y + 9).acos()])
def test_a_clamp_is_not_advised_where_it_would_hide_a_wrong_formula(fault):
    assert "a clamp would only hide" in diagnosis_of(fault)["advice"]


def test_no_clamp_is_advised_inside_a_library(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    script("def mean(y, count):\n    return (y * count).sum() / count\n", "site-packages/their_losses.py")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    import their_losses

    answer = diagnosis_of(lambda y: their_losses.mean(y, NONE.sum()))
    assert answer["library"]["line"] == 2 and "clamp" not in (answer["advice"] or "")


def test_a_lower_rate_is_advised_only_for_peaks_that_rise_and_it_cures_those():
    def linear(rate, size_at=lambda step: 1):
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        loss = lambda model, x, step: model(x * size_at(step)).square().mean()  # noqa: E731
        return diagnosed(lambda: train(loss, steps=40, model=model, optimizer=lambda it: torch.optim.SGD(it, rate)))

    assert "lower the learning rate" in linear(1.5)["advice"]
    assert linear(0.01)["verdict"] == "healthy"
    jumpy = linear(1e-30, lambda step: 1e30 if step == 30 else 1e8 if step % 3 == 0 else 1)
    assert jumpy["verdict"] == "nonfinite" and "learning rate" not in (jumpy["advice"] or "")


def leaking_graph(is_mended):
    kept = []

    def loss(model, x, _):
        kept.append(model(x.repeat(2000, 1)).mean().detach() if is_mended else model(x.repeat(2000, 1)).mean())
        return model(x).mean()

    return loss


def leaking_view(is_mended):
    kept = []

    def loss(model, x, _):
        corner = x.repeat(4000, 1)[:1]
        kept.append(corner.clone() if is_mended else corner)
        return model(x).mean()

    return loss


def leaking_collection(is_mended):
    kept = []

    def loss(model, x, _):
        kept.append(x.repeat(4000, 1).sum() if is_mended else x.repeat(4000, 1))
        return model(x).mean()

    return loss


def leaking_context(is_mended):
    class Squash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.tanh()
            ctx.save_for_backward(result) if is_mended else setattr(ctx, "result", result)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - (ctx.saved_tensors[0] if is_mended else ctx.result).square())

    return lambda model, x, _: Squash.apply(model(x).repeat(4000, 4)).mean()


@pytest.mark.parametrize(
    ("leak", "words"),
    [
        (leaking_graph, ".detach()"),
        (leaking_view, ".clone()"),
        (leaking_collection, "such as a sum"),
        (leaking_context, "save_for_backward"),
    ],
)
def test_advice_on_a_leak_cures_it(leak, words):
    gc.disable()
    try:
        answer = failure_of(lambda: train(leak(False), steps=40), torch.OutOfMemoryError, memory_limit="8MB")
        assert words in answer["advice"]
        assert diagnosed(lambda: train(leak(True), steps=40), memory_limit="8MB")["verdict"] == "healthy"
    finally:
        gc.enable()
