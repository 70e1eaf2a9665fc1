"""Steps that are kept though nothing was non-finite: spikes, and those that the user asks for."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import gradtape
from commands import command, line_of, recorded
from support import assert_replays, large_model, train


def slow_sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-5)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_bad_batch_is_listed_with_its_rows_and_replays(shuffled):
    def program():
        data, order = torch.randn(40 * 32, 4), torch.arange(40 * 32)
        data[25 * 32 : 26 * 32] *= 50

        def loss(model, _, step):
            gradtape.mark(f"shard {step // 10}")
            rows = slice(step * 32, step * 32 + 32)
            return (model(data[order[rows] if shuffled else rows]) - 1).square().mean()

        train(loss, steps=40, model=nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), optimizer=slow_sgd)

    answer = recorded(program).diagnose()
    [spike] = answer["spikes"]
    assert (answer["verdict"], spike["step"], spike["mark"]) == ("healthy", 25, "shard 2")
    assert spike["loss"]["value"] > 10 * spike["loss"]["usual"]
    assert (spike["began"]["module"], spike["began"]["phase"]) == ("0", "forward")
    assert spike["batch"][0]["rows"].startswith("800, 801, " if shuffled else "800:832")
    assert_replays("--step", 25, reproduced=None)
    text = command("diagnose").stdout
    assert "Spike at step 25: the loss leapt from" in text
    assert "gradtape replay run.tape --step 25" in text


def test_the_batch_of_a_spike_leaves_out_what_the_model_only_acted_on():
    def loss(model, _, step):
        for _ in range(5):
            model(torch.randn(1, 4)).argmax().item()
        return (model(torch.randn(32, 4) * (50 if step == 25 else 1)) - 1).square().mean()

    [spike] = recorded(lambda: train(loss, steps=30, model=nn.Linear(4, 1), optimizer=slow_sgd)).diagnose()["spikes"]
    assert [it["tensor"] for it in spike["batch"]] == ["f32[32, 4]"]


def test_a_spike_of_the_gradient_alone_is_placed_in_backward():
    class Steep(nn.Module):
        offset = 1.0

        def forward(self, x):
            return (x - x.detach() + self.offset).sqrt() * 0.1 + x  # here

    def loss(model, _, step):
        model[1].offset = 1e-8 if step == 20 else 1.0
        return (model(torch.randn(64, 4)) - 5).square().mean()

    model = nn.Sequential(nn.Linear(4, 8), Steep(), nn.Linear(8, 1))
    [spike] = recorded(lambda: train(loss, steps=30, model=model, optimizer=slow_sgd)).diagnose()["spikes"]
    began = spike["began"]
    assert (spike["step"], spike["loss"]) == (20, None)
    assert (began["module"], began["phase"], began["line"]) == ("1", "backward", line_of(Steep.forward))


def test_a_huge_mark_leaves_the_trace_whole():
    answer = recorded(lambda: (gradtape.mark("€ " * (17 << 20)), train())).diagnose()
    assert (answer["verdict"], answer["missing"], answer["coverage"]["steps"]) == ("healthy", [], 5)


def test_a_new_trial_or_a_noisy_loss_is_no_spike():
    def program():
        for scale in (1, 100):
            train(lambda model, x, _, scale=scale: model(x).square().mean() * scale, steps=100, optimizer=slow_sgd)

    assert recorded(program).diagnose()["spikes"] == []


def test_keep_keeps_the_step_that_is_under_way():
    def program():
        model = large_model()
        optimizer = slow_sgd(model.parameters())
        for step in range(9):
            calls = iter([step == 2, step == 4, step == 6])
            if next(calls):
                gradtape.keep()
            model(torch.ones(2, 4)).mean().backward()
            if next(calls):
                gradtape.keep()
            optimizer.step()
            optimizer.zero_grad()
            if next(calls):
                gradtape.keep()

    gradtape.keep()
    assert recorded(program).info()["replayable_steps"] == [0, 2, 4, 7]
    assert_replays("--step", 4, reproduced=None)


def test_a_step_that_cannot_be_kept_is_told_of_once(capsys):
    def loss(model, x, step):
        gradtape.keep()
        return model(x).mean()

    assert recorded(lambda: train(loss, model=large_model()), max_size="1MB").info()["replayable_steps"] == []
    assert capsys.readouterr().err.count("too large to keep") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("has_handler", [False, True])
def test_sigusr1_keeps_a_step_unless_the_program_has_a_use_for_it(has_handler):
    def loss(model, x, step):
        if step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return model(x).mean()

    calls = []
    previous = signal.signal(signal.SIGUSR1, (lambda *_: calls.append(1)) if has_handler else signal.SIG_DFL)
    try:
        steps = recorded(lambda: train(loss)).info()["replayable_steps"]
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (steps, calls) == (([0, 4], [1]) if has_handler else ([0, 3, 4], []))


def test_touching_the_keep_file_keeps_one_step():
    def program():
        train(steps=2)
        Path("run.tape/keep").touch()
        give_up = time.monotonic() + 120
        while len(gradtape.open().info()["replayable_steps"]) < 2 and time.monotonic() < give_up:
            train(steps=1)
            time.sleep(0.2)
        train(steps=2)

    # The first and the last are kept anyway.
    assert len(recorded(program).info()["replayable_steps"]) == 3
