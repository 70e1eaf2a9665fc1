"""The engine's random ops, whose numbers are its own: their distributions, and that a seed decides them."""

import math
import re

import pytest
import torch

from engine.calls import overload

COUNT = 40_000
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def uniform(low, high):
    return lambda x: ((x - low) / (high - low)).clamp(0, 1)


def normal(mean, deviation):
    return lambda x: torch.special.ndtr((x - mean) / deviation)


def steps(*values):
    return lambda x: (x[:, None] >= torch.tensor(values)).double().mean(1)


def draws(dtype):
    """For each op, its arguments and the distribution function of its first result."""
    sized, like = {"size": [COUNT], "dtype": dtype}, {"self": torch.ones(COUNT, dtype=dtype)}
    return {
        "aten.rand.default": (sized, uniform(0, 1)),
        "aten.rand_like.default": (like, uniform(0, 1)),
        "aten.uniform_.default": (like | {"from": -2.0, "to": 3.0}, uniform(-2, 3)),
        "aten.randn.default": (sized, normal(0, 1)),
        "aten.randn_like.default": (like, normal(0, 1)),
        "aten.normal_.default": (like | {"mean": 1.0, "std": 3.0}, normal(1, 3)),
        "aten.randint.low": (sized | {"low": -2, "high": 3}, steps(-2, -1, 0, 1, 2)),
        "aten.bernoulli_.float": (like | {"p": 0.25}, steps(0, 0, 0, 1)),
        "aten.native_dropout.default": ({"input": like["self"], "p": 0.75, "train": True}, steps(0, 0, 0, 4)),
        "aten.bernoulli.default": ({"self": like["self"] / 4}, steps(0, 0, 0, 1)),
        "aten.normal.Tensor_Tensor": ({"mean": like["self"], "std": like["self"] * 3}, normal(1, 3)),
        "aten.multinomial.default": (
            {"self": torch.tensor([1, 0, 3], dtype=dtype), "num_samples": COUNT, "replacement": True},
            steps(0, 2, 2, 2),
        ),
        "aten.randperm.default": ({"n": COUNT}, uniform(0, COUNT)),
    }


def test_every_random_op_is_listed(engine):
    random = {name for name in engine.schemas if torch.Tag.nondeterministic_seeded in overload(name).tags}
    # These have the tag for a dropout or a noise that the engine refuses to draw.
    assert {name for name in random if not re.search("attention|_rnn|rrelu", name)} == draws(torch.float32).keys()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", draws(torch.float32))
def test_distribution_and_determinism(engine, name, dtype):
    arguments, distribution = draws(dtype)[name]
    first, following, again, other = (engine.values(name, arguments, seed=seed)[0].double() for seed in (1, None, 1, 2))
    assert torch.equal(first, again)

    # Kolmogorov-Smirnov at a level of 0.001, with room for the dtype's rounding.
    values, counts = first.unique(return_counts=True)
    distance = (counts.cumsum(0) / COUNT - distribution(values)).abs().max()
    assert distance < 1.95 / math.sqrt(COUNT) + torch.finfo(dtype).eps
    correlations = torch.stack([first, following, other, first.roll(1), first.roll(4)]).corrcoef()[0, 1:]
    assert correlations.abs().max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_numbers_stay_below_the_upper_end(engine, dtype):
    for low, high in [(0.0, 1.0), (1.0, 2.0), (-3.0, -1.0)]:
        drawn = engine.values(
            "aten.uniform_.default", {"self": torch.ones(COUNT, dtype=dtype), "from": low, "to": high}
        )
        assert low <= drawn[0].min() < drawn[0].max() < high


def test_a_permutation_has_each_number_once(engine):
    assert engine.values("aten.randperm.default", {"n": 999})[0].sort().values.tolist() == list(range(999))


def test_strides_do_not_change_the_numbers(engine):
    rows, columns = (
        engine.values("aten.normal_.default", {"self": x}, seed=3) for x in (torch.ones(9, 7), torch.ones(7, 9).T)
    )
    assert torch.equal(rows[0], columns[0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_and_its_gradients_use_one_mask(engine, dtype):
    x, seed, second_seed = (torch.randn(50, dtype=dtype) for _ in range(3))
    arguments = {"input": x.requires_grad_(), "p": 0.5, "train": True}
    answer = engine.call(
        "aten.native_dropout.default", arguments, seeds=[seed.requires_grad_()], second_seeds=[second_seed]
    )
    output, mask = answer["values"]
    ours = [output, *answer["gradients"], *answer["second gradients"]]
    torch.testing.assert_close(ours, [2 * mask * tensor for tensor in (x, seed, 0 * x, second_seed)], rtol=0, atol=0)
