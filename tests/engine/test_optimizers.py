"""The engine's optimizers, clipping and loss scaling against PyTorch's, step by step."""

import math

import pytest
import torch
from torch import nn

FACTORS = [1.0, 0.5, -0.25, 2.0, 1.0, 1.0, 3.0, 0.1]


def start(dtype):
    return [torch.randn(shape, dtype=dtype) for shape in [(), (70,), (3, 5), (2, 2, 3, 3)]]


def history(parameters, factors, optimizer, clip_norm=None, clip_value=None, scale=None, growth_interval=0, **options):
    """What `tests/driver/src/optimizers.rs` does."""
    parameters = [nn.Parameter(parameter.clone()) for parameter in parameters]
    optimizer = getattr(torch.optim, optimizer)(parameters, **options)
    scaler = torch.amp.GradScaler("cpu", scale, growth_interval=growth_interval, enabled=scale is not None)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(sum(parameter.pow(4).sum() for parameter in parameters) * factor).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            yield nn.utils.clip_grad_norm_(parameters, clip_norm)
        if clip_value:
            nn.utils.clip_grad_value_(parameters, clip_value)
        scaler.step(optimizer)
        scaler.update()
        if scale:
            yield torch.tensor(scaler.get_scale())
        yield from (parameter.detach().clone() for parameter in parameters)


def assert_same_steps(engine, arguments):
    ours = engine.values("optimize", arguments)
    tolerance = 1e-12 if arguments["parameters"][0].dtype == torch.float64 else 5e-6
    torch.testing.assert_close(ours, list(history(**arguments)), rtol=tolerance, atol=tolerance, equal_nan=True)
    return ours


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["f64", "f32"])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "SGD"},
        {"optimizer": "SGD", "momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "SGD", "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        {"optimizer": "SGD", "clip_norm": 2.0},
        {"optimizer": "SGD", "clip_norm": 1e6},
        {"optimizer": "SGD", "clip_value": 0.5},
        {"optimizer": "Adam"},
        {"optimizer": "Adam", "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1},
        {"optimizer": "AdamW"},
        {"optimizer": "AdamW", "betas": (0.8, 0.95), "weight_decay": 0.3, "clip_norm": 1.0},
    ],
    ids=str,
)
def test_steps(engine, dtype, options):
    assert_same_steps(engine, {"parameters": start(dtype), "factors": FACTORS, "lr": 0.004} | options)


def test_the_scaler_skips_backs_off_and_grows(engine):
    factors = [1.0, 1.0, 1.0, math.inf, 1.0, math.nan, 1e36, 1.0, 1.0]
    options = {"optimizer": "AdamW", "lr": 0.01, "clip_norm": 1.0, "scale": 1024.0, "growth_interval": 2}
    ours = assert_same_steps(engine, {"parameters": start(torch.float32), "factors": factors} | options)
    assert [scale.item() for scale in ours[1::6]] == [1024, 2048, 2048, 1024, 1024, 512, 256, 256, 512]


def test_adahessian_follows_the_paper(engine):
    """With a diagonal Hessian, Hutchinson's estimate has the diagonal's size whatever signs it draws."""
    parameters, rate, decay = start(torch.float64), 0.1, 0.05
    arguments = {"optimizer": "AdaHessian", "parameters": parameters, "factors": FACTORS, "lr": rate}
    ours = engine.values("optimize", arguments | {"weight_decay": decay})
    for number, weight in enumerate(parameters):
        mean = square = 0
        for step, factor in enumerate(FACTORS, 1):
            diagonal = (12 * factor * weight**2).abs()
            diagonal = diagonal.mean((2, 3), keepdim=True) if weight.ndim == 4 else diagonal
            mean, square = 0.9 * mean + 0.1 * 4 * factor * weight**3, 0.999 * square + 0.001 * diagonal**2
            direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-4)
            weight = weight - rate * (direction + decay * weight)
            torch.testing.assert_close(ours[(step - 1) * len(parameters) + number], weight, rtol=1e-12, atol=1e-12)
