"""Recording inside Lightning and an Optuna study. Trainer and Accelerate are in test_fine_tuning."""

import os

import optuna
import pytest
import torch
from torch import nn

import gradtape
from commands import TESTS, ask, assert_close_on_engine, command, line_of, python, recorded
from ranks import LOOPBACK
from support import assert_replays

LIGHTNING = TESTS / "programs" / "lightning_fit.py"


def test_lightning_ends_with_the_same_weights_and_is_healthy():
    watched, unwatched = command("record", LIGHTNING), python(LIGHTNING)
    assert (watched.returncode, unwatched.returncode) == (0, 0), watched.stderr
    assert watched.stdout.splitlines()[-1] == unwatched.stdout.splitlines()[-1]
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["steps"]) == ("healthy", 8)


def test_a_nan_under_lightning_is_placed_in_its_training_step():
    assert command("record", LIGHTNING, "fault").returncode == 0
    answer = ask("diagnose")
    assert (answer["step"], answer["phase"], answer["function"]) == (5, "backward", "training_step")
    assert answer["source"].endswith("# here")
    assert_replays()
    assert_close_on_engine()


def test_the_ranks_that_lightning_starts_itself_are_in_the_trace():
    done = command("record", LIGHTNING, "fault", "ddp", env=os.environ | LOOPBACK)
    assert done.returncode == 0, done.stderr
    answer = ask("diagnose")
    assert (answer["step"], answer["rank"], answer["spread_to"], answer["coverage"]["ranks"]) == (5, 1, [0], 2)
    assert answer["source"].endswith("# here")


def objective(trial):
    flaw = trial.suggest_categorical("flaw", ["none", "log", "width", "label", "in place"])
    model = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        now = flaw if step == 2 else "none"
        logits = model(torch.randn(1 << 20 if now == "width" else 6, 4)).tanh()  # width
        if now == "in place":
            logits += 1  # in place
        if now == "log":
            logits = (logits - 2).log()  # log
        loss = nn.functional.cross_entropy(logits, torch.full((len(logits),), 3 if now == "label" else 0))  # label
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


VERDICTS = {"log": "nonfinite", "width": "oom", "label": "error", "in place": "error"}


def run_study(objective, flaws):
    study = optuna.create_study()
    for flaw in flaws:
        study.enqueue_trial({"flaw": flaw})
    study.optimize(objective, len(flaws), catch=Exception)
    assert [trial.state.name for trial in study.trials] == [
        "FAIL" if flaw in VERDICTS else "COMPLETE" for flaw in flaws
    ]


def assert_is_diagnosed(flaw, *which):
    answer = ask("diagnose", *which)
    assert (answer["verdict"], answer["line"]) == (VERDICTS[flaw], line_of(objective, f"# {flaw}"))
    assert ask("replay", *which)["reproduced"], flaw


def test_in_a_recorded_study_each_failed_trial_is_a_failure():
    flaws = ["none", "log", "width", "label", "none", "in place", "log"]
    trace = recorded(lambda: run_study(objective, flaws), memory_limit="32MiB")
    assert len(trace.diagnose()["failures"]) == 5
    for number, flaw in enumerate(filter(VERDICTS.get, flaws), 1):
        assert_is_diagnosed(flaw, "--failure", number)


@pytest.mark.parametrize("flaw", ["width", "label", "in place"])
def test_the_error_that_ends_a_study_is_one_failure(flaw):
    study = optuna.create_study()
    study.enqueue_trial({"flaw": flaw})
    with pytest.raises((IndexError, RuntimeError)), gradtape.record(quiet=True, memory_limit="32MiB"):
        study.optimize(objective, 1)
    assert len(ask("diagnose")["failures"]) == 1
    assert_is_diagnosed(flaw)


def test_a_recorded_objective_makes_each_trial_an_attempt():
    run_study(gradtape.record(quiet=True, memory_limit="32MiB")(objective), ["none", *VERDICTS])
    assert ask("diagnose", "--attempt", 0)["verdict"] == "healthy"
    for attempt, flaw in enumerate(VERDICTS, 1):
        assert_is_diagnosed(flaw, "--attempt", attempt)
