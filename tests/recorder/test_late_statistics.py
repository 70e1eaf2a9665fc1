"""Statistics that come late, as a GPU's do, change no diagnosis and no replay."""

import random

import pytest
import torch
from torch import nn

import gradtape
from commands import diagnosed
from comparison import differences
from corpus import corpus
from support import assert_replays, train

LATEST = 15
"""With this seed, statistics come only when they are waited for."""


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases, is_full = corpus(), metafunc.config.getoption("--full")
        cases = [it for it in cases if is_full or it.name.startswith("nan/") or random.Random(it.name).random() < 0.3]
        # Seeded as the sample is, the choice would never be the last.
        chances = (random.Random(f"delay {it.name}") for it in cases)
        seeds = [[2, 6, 9, LATEST] if is_full else [chance.choice([4, 7, 10, LATEST])] for chance in chances]
        metafunc.parametrize(("case", "seeds"), list(zip(cases, seeds, strict=True)), ids=[case.name for case in cases])


def test_a_case_gets_the_same_answers(build, case, seeds):
    on_time = build.observe(case, aspects=["diagnose", "replay"])
    assert on_time["diagnose"]["verdict"] == case.expected.get("verdict", on_time["diagnose"]["verdict"])
    for seed in seeds:
        assert differences(on_time, build.observe(case, {"GRADTAPE_TEST_DELAY": str(seed)}, on_time)) == []


def overflowing_gradient(model, x, step):
    return model(x).mean() * (1e30 if step == 4 else 1)


def vanishing_gradient(model, x, step):
    return model(x).mean() * (step != 4)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("loss_of", "settings", "op"),
    [(overflowing_gradient, {}, "addcmul_"), (vanishing_gradient, {"eps": 0, "betas": (0.0, 0.0)}, "addcdiv_")],
)
def test_a_failure_inside_the_optimizer_of_a_large_model_replays(monkeypatch, loss_of, settings, op, foreach):
    monkeypatch.setenv("GRADTAPE_TEST_DELAY", str(LATEST))
    model = nn.Sequential(nn.Linear(4, 600_000), nn.Identity())

    def adam(parameters):
        return torch.optim.Adam(parameters, foreach=foreach, **settings)

    answer = diagnosed(lambda: train(loss_of, model=model, optimizer=adam, steps=6))
    assert (answer["step"], answer["phase"]) == (4, "optimizer") and op in answer["op"]
    assert_replays()


def rmsprop(parameters, **settings):
    """Unlike Adam, it reads no number back in the middle of an update."""
    return torch.optim.RMSprop(parameters, foreach=True, **settings)


@pytest.mark.parametrize("other_write", [False, True])
@pytest.mark.parametrize(
    ("width", "settings"), [(600_000, {}), (340_000, {"centered": True, "momentum": 0.9})], ids=["large", "much state"]
)
def test_an_update_is_judged_at_its_first_write(monkeypatch, width, settings, other_write):
    monkeypatch.setenv("GRADTAPE_TEST_DELAY", str(LATEST))

    def program():
        model, bank = nn.Linear(4, width), torch.zeros(400_000)
        optimizer = rmsprop(model.parameters(), **settings)
        for step in range(6):
            overflowing_gradient(model, torch.randn(2, 4), step).backward()
            if other_write:
                bank[step] = 1
            optimizer.step()
            optimizer.zero_grad()

    answer = diagnosed(program)
    assert (answer["step"], answer["phase"]) == (4, "optimizer")
    assert_replays()


def test_a_pointer_to_a_transposed_tensor_is_no_write(monkeypatch):
    monkeypatch.setenv("GRADTAPE_TEST_DELAY", str(LATEST))

    def program():
        scores = torch.randn(4, 8)
        transposed = scores.T
        transposed.masked_fill(torch.eye(8, 4, dtype=torch.bool), -torch.inf)
        scores.data_ptr()
        transposed * 2

    diagnosed(program)
    names = [op.name for op in gradtape.open().ops()]
    assert "aten.mul.Tensor" in names and "gradtape.opaque" not in names
