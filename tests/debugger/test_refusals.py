"""An exception about a tensor is followed to where that tensor went wrong, and the advice cures it."""

import pytest
import torch
import torch.nn.functional as F

from commands import diagnosed, failure_of, line_of
from support import train


def cached_with_its_graph(is_mended):
    cache = {}

    def loss(model, x, step):
        if step == 1:
            cache["table"] = model[0].weight.sin()  # here
        if is_mended and cache:
            cache["table"] = cache["table"].detach()
        return model(x).sum() + (cache["table"].sum() if cache else 0)

    return loss


def state_that_is_carried_on(is_mended):
    state = [torch.zeros(6, 1)]

    def loss(model, x, _):
        state[0] = torch.tanh(model(x) + (state[0].detach() if is_mended else state[0]))  # here
        return state[0].sum()

    return loss


def two_losses_of_one_graph(is_mended):
    def loss(model, x, _):
        y = model(x)  # here
        if is_mended:
            return y.sum() + y.square().sum()
        y.sum().backward()
        return y.square().sum()

    return loss


def made_in_inference_mode(is_mended):
    cache = []

    def loss(model, x, step):
        if step == 2:
            with torch.no_grad() if is_mended else torch.inference_mode():
                cache.append(torch.arange(6.0)[:, None].cos())  # here
                model(x)
        return (model(x) * (cache[0] if step > 2 else 1)).sum()

    return loss


def on_another_device(is_mended):
    def loss(model, x, step):
        offsets = torch.ones(6, 4, device="cpu" if is_mended or step < 2 else "meta")  # here
        return model(x + offsets * 2).sum()

    return loss


def squeezed_last_batch(is_mended):
    def loss(model, x, step):
        y = model(x[: 1 if step == 4 else 6])[:, :, None].expand(-1, 1, 3)
        y = y.squeeze(1) if is_mended else y.squeeze()  # here
        return (y * 2).sum(1).mean()

    return loss


@pytest.mark.parametrize(
    ("mistake", "mechanism", "words"),
    [
        (cached_with_its_graph, "freed_graph", "made in step 1"),
        (state_that_is_carried_on, "freed_graph", ".detach()"),
        (two_losses_of_one_graph, "freed_graph", "backward"),
        (made_in_inference_mode, "inference_tensor", "torch.no_grad()"),
        (on_another_device, "device_mismatch", "on meta"),
        (squeezed_last_batch, "shape_mismatch", "tell squeeze which dimension"),
    ],
)
def test_the_line_is_where_the_tensor_went_wrong(mistake, mechanism, words):
    answer = failure_of(lambda: train(mistake(False)), (RuntimeError, IndexError))
    assert [answer["mechanism"], answer["line"]] == [mechanism, line_of(mistake)], answer
    assert words in f"{answer['explanation']} {answer['advice']}"
    assert diagnosed(lambda: train(mistake(True)))["verdict"] == "healthy"


def no_probability(model, x, step):
    chances = model(x).sigmoid().clamp_min(0.5 + 0.375 * step)  # source
    return F.binary_cross_entropy(chances, torch.ones(6, 1))


def negative_weight(model, x, step):
    weights = torch.tensor([2.0, 1.75]) - 1.5 * step  # source
    return model(x).sum() * torch.multinomial(weights, 1)


def negative_scale(model, x, step):
    scale = torch.tensor([2.0, 1.75]) - 1.5 * step  # source
    return -torch.distributions.Normal(model(x), scale).log_prob(x[:, :2]).mean()


@pytest.mark.parametrize(
    ("loss", "value"), [(no_probability, "1.25"), (negative_weight, "-1.25"), (negative_scale, "-1.25")]
)
def test_a_value_outside_a_domain_is_said_with_its_source(loss, value):
    answer = failure_of(lambda: train(loss), (RuntimeError, ValueError))
    assert answer["mechanism"] == "out_of_domain" and f" {value}" in answer["explanation"], answer
    assert f"test_refusals.py:{line_of(loss, '# source')}" in answer["explanation"]
