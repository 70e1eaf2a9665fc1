"""Programs with 8-bit floats, complex numbers, transforms, grids and solvers replay whole, alike on each device."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from commands import ask, assert_close_on_engine, recorded
from devices import DEVICES
from support import train

pytestmark = pytest.mark.filterwarnings("ignore")


def rotary_attention(model, x, _):
    angles = torch.outer(torch.arange(6.0), 100 ** -torch.arange(2.0))
    turns = torch.polar(torch.ones_like(angles), angles)

    def rotated(it):
        return torch.view_as_real(torch.view_as_complex(it.reshape(6, 2, 2)) * turns).flatten(1)

    query, key, value = model(x).chunk(3, 1)
    return ((rotated(query) @ rotated(key).t()).softmax(1) @ value).square().mean()


def fourier_layer(model, x, _):
    hidden = model(x)
    spectrum, weight = torch.fft.rfft2(hidden), torch.view_as_complex(model.weight.view(4, 6, 2))
    mixed = torch.zeros_like(spectrum)
    mixed[:4, :6] = spectrum[:4, :6] * weight @ (weight.mH @ weight)
    # These write through a lazy conjugation, and read through a lazy negation.
    mixed[4:].conj().copy_(spectrum[4:])
    return (torch.fft.irfft2(mixed, hidden.shape) - hidden).square().mean() + spectrum.conj().imag.exp2().mean()


def spatial_transformer(model, x, _):
    hidden = model(x)
    grid = functional.affine_grid(hidden[:2, :6].view(2, 2, 3), (2, 3, 3, 2), align_corners=False)
    sampled = [
        functional.grid_sample(hidden.view(2, 3, 3, 4), grid, mode, padding, align_corners=False)
        for mode, padding in [("bilinear", "zeros"), ("bicubic", "reflection")]
    ]
    return torch.stack(sampled).square().mean()


def gaussian_process(model, x, _):
    hidden, targets = model(x), x[:, :1]
    kernel = (-(hidden[:, None] - hidden).square().mean(2)).exp() + torch.eye(6) / 2
    factor = torch.linalg.cholesky(kernel)
    fit = targets.t() @ torch.cholesky_solve(targets, factor) + factor.diagonal().log().sum()
    skewed = kernel + hidden[:, :6] / 8
    others = [torch.linalg.solve(skewed, targets), skewed.inverse(), skewed.logdet(), torch.linalg.qr(skewed).Q]
    return fit.sum() + sum(it.sum().square() for it in others)


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def product(left, right, dtype):
        scales = [it.abs().max() / 448 for it in (left, right)]
        left, right = (left / scales[0]).to(dtype), (right / scales[1]).to(torch.float8_e4m3fn)
        return torch._scaled_mm(left.contiguous(), right.t().contiguous().t(), *scales, out_dtype=torch.float32)

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return ScaledProduct.product(x, weight.t(), torch.float8_e4m3fn)

    @staticmethod
    def backward(ctx, grad):
        return None, ScaledProduct.product(grad.t(), *ctx.saved_tensors, torch.float8_e5m2)


def float8_layer(model, x, _):
    return ScaledProduct.apply(x, model.weight).square().mean()


@pytest.mark.parametrize("loss", [rotary_attention, fourier_layer, spatial_transformer, gaussian_process, float8_layer])
def test_a_program_replays_with_the_same_bits_on_every_device(loss):
    recorded(lambda: train(loss, model=nn.Linear(4, 12), steps=1))
    answer = assert_close_on_engine(reproduced=None)
    for device, environment in DEVICES.items():
        other = ask("replay", "--device", device, env=environment())
        assert (other["device"], other["result"], other["digest"]) == (device, answer["result"], answer["digest"])
    wider = ask("replay", "--dtype", "f64")
    assert (wider["substituted"], wider["skipped"]) == (0, 0)
    assert 0 < max(it["after"] for it in wider["precision"]["growth"]) < (0.2 if loss is float8_layer else 1e-3)


def test_an_overflow_of_8_bit_floats_is_reproduced_and_goes_away_in_f32():
    def loss(model, x, step):
        narrow, one = (x * 1e5 ** (step == 3)).to(torch.float8_e5m2), torch.ones(())
        frozen = torch.randn(4, 4).to(torch.float8_e4m3fn)
        return model(torch._scaled_mm(narrow, frozen.t(), one, one, out_dtype=torch.float32)).mean()

    assert recorded(lambda: train(loss)).diagnose()["op"] == "aten._to_copy.default"
    assert assert_close_on_engine()["step"] == 3
    assert ask("replay", "--dtype", "f32")["precision"]["helps"]


def test_a_nan_is_reproduced_through_transforms_and_solvers():
    def loss(model, x, step):
        hidden = model(x) * torch.tensor([1, 1, 2.5 - step, 1, 1, 1]).sqrt()
        return torch.fft.irfft(torch.fft.rfft(hidden) * 2j).mean() + torch.linalg.qr(hidden).R.sum()

    recorded(lambda: train(loss, model=nn.Linear(4, 6)))
    answer = ask("replay", "--backend", "engine")
    assert (answer["step"], answer["reproduced"], answer["substituted"], answer["skipped"]) == (3, True, 0, 0)
    assert answer["result"] == "close", answer


def test_a_matrix_that_is_singular_only_in_f32_fails_again_and_not_in_f64():
    def loss(model, x, step):
        return torch.linalg.cholesky(model(x).sum() * 0 + torch.ones(40, 40) + torch.eye(40) * 1e-3**step).sum()

    with pytest.raises(torch.linalg.LinAlgError):
        recorded(lambda: train(loss))
    assert assert_close_on_engine()["step"] == 3
    assert ask("replay", "--dtype", "f64")["precision"]["helps"]
