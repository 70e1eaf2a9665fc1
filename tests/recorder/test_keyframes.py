"""The step that holds the origin replays, also for a model too large to copy, and its values can be read."""

import math
import shutil

import pytest
import torch
from torch import nn

import gradtape
from commands import ask, command, recorded
from gradtape._torch import _bridge
from support import assert_replays, large_model, train


def fails_at_three(model, x, step):
    return (model(x) * 0 + (step != 3)).sqrt().mean() + model(x).square().mean()


def test_a_large_model_replays_the_whole_failing_step_and_keeps_no_other():
    trace = recorded(lambda: train(fails_at_three, steps=8, model=large_model(), optimizer=torch.optim.Adam))
    assert trace.info()["replayable_steps"] == [0, 3]
    computing = [op for op in trace.steps[3].ops() if any(output.stats for output in op.outputs)]
    assert assert_replays()["ops"] == len([op for op in computing if op.name.startswith("aten.")])
    done = command("replay", "--step", 5)
    assert done.returncode == 2
    assert "step 5 was not saved; steps 0 and 3 can be replayed" in done.stderr


@pytest.mark.parametrize("foreach", [False, True])
def test_a_failure_inside_a_large_update_replays_from_its_op(foreach):
    def program():
        model = large_model().append(nn.Linear(1, 3).half().requires_grad_(False))

        def loss(model, x, step):
            model[-1].requires_grad_(step >= 3)
            return model[-1](model[:-1](x).half())[:, 0].float().mean()

        train(loss, model=model, optimizer=lambda parameters: torch.optim.Adam(parameters, foreach=foreach))

    answer = recorded(program).diagnose()
    assert (answer["step"], answer["phase"], answer["mechanism"]) == (3, "optimizer", "zero_over_zero")
    assert "only" in assert_replays()["notes"][0]


def test_values_that_did_not_change_are_stored_once():
    def program():
        model = large_model()
        model[2].requires_grad_(False)
        train(fails_at_three, model=model)

    info = recorded(program).info()
    assert info["replayable_steps"] == [0, 3]
    assert info["bytes"] < 1.1 * 1600 * 1600 * 4


def test_a_large_data_set_that_is_written_in_part_still_replays():
    def program():
        data = torch.rand(200_000, 4)

        def loss(model, _, step):
            batch = data[torch.randint(len(data), (6,))]
            data[: 100_000 + step].add_(0.5)
            return fails_at_three(model, batch + data[-6:], step)

        train(loss)

    recorded(program)
    assert_replays()


def test_a_late_repeat_of_a_harmless_nan_replays_when_it_does_harm():
    def program():
        cache = torch.zeros(8)

        def loss(model, x, step):
            cache[step] = -x.abs().sum().sqrt().neg().log() if step in (1, 4) else 0
            return model(x).mean() + cache[4] * (step == 6) if step == 6 else model(x).mean()

        train(loss, steps=8)

    assert recorded(program).diagnose()["step"] == 4
    assert_replays()


def test_any_tensor_of_a_kept_step_has_its_values():
    seen = {}

    def loss(model, x, step):
        hidden = model[:2](x)
        hidden.register_hook(lambda gradient: seen.setdefault(("gradient", step), gradient.clone()))
        seen["hidden", step], seen["weight", step] = hidden.detach().clone(), model[0].weight.tolist()
        return fails_at_three(lambda _: model[2:](hidden), x, step)

    trace = recorded(lambda: train(loss, model=large_model()))
    ops = list(trace.steps[3].ops())
    transpose, dropout, gradient = (
        next(op for op in ops if op.name == "aten.t.default"),
        next(op for op in ops if op.name == "aten.mul.Tensor" and op.module == "1"),
        next(op for op in ops if op.module == "1" and op.phase == "backward"),
    )
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(gradient.inputs[0].values(), seen["gradient", 3], **exactly)
    torch.testing.assert_close(dropout.outputs[0].values(), seen["hidden", 3], **exactly)
    torch.testing.assert_close(transpose.outputs[0].values().T, torch.tensor(seen["weight", 3]), **exactly)
    assert dropout.outputs[0].stats.zeros == (seen["hidden", 3] == 0).sum()
    with pytest.raises(gradtape.TraceError, match="step 2 was not saved"):
        next(trace.steps[2].ops()).outputs[0].values()


def test_the_route_for_other_devices_gives_the_same_diagnosis_and_replays(monkeypatch):
    def answer():
        torch.manual_seed(0)
        found = recorded(lambda: train(fails_at_three, optimizer=torch.optim.Adam)).diagnose()
        return [found[key] for key in ("step", "op", "line", "explanation", "elements")], found["output"]["stats"]

    direct = answer()
    monkeypatch.setattr(_bridge.Bridge, "reads_main_memory", False)
    assert answer() == direct
    assert_replays()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_run_on_cuda_is_diagnosed_and_replays():
    model = large_model().cuda()
    answer = recorded(
        lambda: train(lambda model, x, step: fails_at_three(model, x.cuda(), step), model=model)
    ).diagnose()
    assert (answer["step"], answer["phase"], answer["op"]) == (3, "backward", "aten.div.Tensor")
    assert assert_replays()["device"] == "cuda:0"


def test_the_settings_that_change_bits_are_restored():
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    torch.set_default_dtype(torch.float64)
    try:
        recorded(lambda: train(lambda model, x, _: model(x).sum() * torch.randn(1 << 20).sum()))
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
    assert_replays(reproduced=None)
    assert ask("replay")["digest"] == ask("replay", "--device", "cpu")["digest"]


@pytest.mark.parametrize("rate", [math.nan, 1e30])
def test_a_learning_rate_that_ruins_a_large_model_replays(rate):
    def program():
        model = large_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def loss(model, x, step):
            optimizer.param_groups[0]["lr"] = rate if step == 3 else 0.0
            return model(x).mean() * 1e12

        train(loss, model=model, optimizer=lambda _: optimizer, steps=4)

    answer = recorded(program).diagnose()
    assert (answer["step"], answer["phase"]) == (3, "optimizer")
    assert_replays()


def test_a_batch_is_stored_without_the_data_set_that_it_was_drawn_from():
    def program():
        data = torch.rand(2_000_000, 4)
        train(lambda model, _, step: fails_at_three(model, data[torch.randint(len(data), (6,))] + data[:6], step))

    assert recorded(program).info()["bytes"] < 100_000
    assert_replays(substituted=1)


def test_a_harmless_nan_that_keeps_returning_stays_within_its_budget():
    def loss(model, x, step):
        return model((x * 0 / (step % 2)).nan_to_num() + x).square().mean()

    info = recorded(lambda: train(loss, steps=70, model=large_model(), optimizer=torch.optim.Adam)).info()
    shutil.rmtree("run.tape")
    assert info["replayable_steps"][:2] == [0, 2]
    assert info["bytes"] < 600 << 20
