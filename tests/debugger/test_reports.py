"""Reports and exports, as their reader meets them: with no trace, and no program."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import gradtape
from commands import TRACES, ask, assert_report_reproduces, command, exported_script, recorded
from support import train

SECRET = 1234.5678


def wide_model():
    return nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 700))


def zero_distance(model, x, step):
    distances = (model(x) + SECRET).square()
    distances[4, 123] *= step != 2
    return distances.sqrt().mean()


def test_one_element_is_kept_with_the_ops_that_feed_it():
    recorded(lambda: train(zero_distance, model=wide_model()))
    assert assert_report_reproduces()["values"] == "synthetic"
    made = assert_report_reproduces("--values")
    assert made["bytes"] < 10_000 and made["value_bytes"] < 100 and made["values"] == "recorded", made
    assert made["specimen"][-1] == "aten.div.Tensor(f32[1, 1], f32[1, 1])" and "sqrt" in str(made["specimen"]), made
    assert ask("replay", "bug.tape", "--backend", "torch")["reproduced"]
    assert ask("info", "bug.tape")["steps"] == 5 and len(gradtape.open("bug.tape").steps[1].passes) == 1
    assert exported_script("bug.tape", "--values") == "AssertionError: aten.div.Tensor gave Inf"
    assert len(Path("repro.py").read_text().splitlines()) < 40


def test_full_keeps_the_whole_step():
    recorded(lambda: train(zero_distance, model=wide_model()))
    whole = ask("replay", "--backend", "torch")
    made = ask("report", "--full")
    assert made["value_bytes"] > 700 * 700 * 4 and made["reproduced"], made
    again = ask("replay", "bug.tape", "--backend", "torch")
    assert [again[key] for key in ("result", "ops", "digest")] == ["identical", whole["ops"], whole["digest"]]


def bad_token(model, x, step):
    return model(x + F.embedding(torch.arange(6) * step * 4000, torch.ones(30_000, 4) * SECRET)).sum()


def bad_shape(model, x, step):
    return model(x).sum() + (torch.randn(900, 700) @ torch.randn(700 + step, 900)).sum()


def bad_label(model, x, step):
    labels = torch.randint(100, (30_000,))
    labels[12_345] = 98 + step
    return F.nll_loss(model(x)[:1].expand(30_000, 100), labels)


def singular(model, x, step):
    return torch.linalg.cholesky(model(x)[:3, :3] * 0 + torch.eye(3) * (2 - step)).sum()


def overwritten(model, x, step):
    return model(x).exp().add_(1).sum()


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (bad_token, "IndexError"),
        (bad_shape, "cannot be multiplied"),
        (overwritten, "inplace operation"),
        (bad_label, "Target 100"),
    ],
)
def test_an_error_gets_a_small_report_and_a_script(loss, words):
    with pytest.raises((IndexError, RuntimeError)):
        recorded(lambda: train(loss))
    assert assert_report_reproduces()["bytes"] < 20_000
    assert words in exported_script()


def test_a_solvers_error_comes_with_its_matrix():
    with pytest.raises(torch.linalg.LinAlgError):
        recorded(lambda: train(singular, model=wide_model()))
    assert "not positive-definite" in exported_script()
    assert "not positive-definite" in exported_script("run.tape", "--values")
    assert "aten.linalg_cholesky_ex" in Path("repro.py").read_text()


def test_a_sum_that_needs_all_its_terms_gets_made_up_ones():
    recorded(lambda: train(lambda model, x, step: model(x).sum() + (torch.rand(1 << 20) * 0.2).half().sum()))
    made = assert_report_reproduces("--values")
    assert made["bytes"] < 20_000 and made["values"] == "synthetic" and "too large" in made["notes"][0], made


@pytest.mark.parametrize("sample", sorted(path.name for path in TRACES.glob("*.tape")))
def test_the_engines_failures_get_reports(sample):
    shutil.copytree(TRACES / sample, "run.tape")
    verdict = ask("diagnose")["verdict"]
    # A driver's fault does not come again on the CPU.
    if verdict == "healthy" or sample == "cuda-error.tape":
        assert ask("report")["values"] == "none" and ask("diagnose", "bug.tape")["verdict"] == verdict
        return
    assert_report_reproduces()
    if verdict == "oom":
        assert exported_script("bug.tape").startswith("torch.OutOfMemoryError")


def test_a_long_history_is_thinned_and_keeps_its_steps():
    def program():
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.0)
        for step in range(4000):
            (weight + torch.tensor(float(step != 1500)).log()).backward()
            optimizer.step()

    recorded(program)
    assert_report_reproduces()
    assert ask("info", "bug.tape")["steps"] == 4000 and ask("diagnose", "bug.tape")["step"] == 1500
    assert Path("bug.tape").stat().st_size < 60_000


def test_a_healthy_runs_report_keeps_the_step_that_is_asked_for():
    recorded(lambda: train(steps=40))
    ask("report", "--step", 20)
    kept, whole = ([op["id"] for op in ask("ops", it, "--step", 20)["ops"]] for it in ("bug.tape", "run.tape"))
    assert kept == whole != []
    assert "aten." not in command("ops", "bug.tape", "--step", 30).stdout
    done = command("report", "--step", 99, "-o", "late.tape")
    assert done.returncode == 2 and "no ops of step 99" in done.stderr and not Path("late.tape").exists(), done.stderr


def test_a_failed_runs_report_takes_no_step():
    done = command("report", TRACES / "nan.tape", "--step", 1)
    assert done.returncode == 2 and "--failure" in done.stderr and not Path("bug.tape").exists(), done.stderr


def test_nothing_is_overwritten_and_a_cut_report_says_so():
    recorded(lambda: train(zero_distance, model=wide_model()))
    Path("notes.txt").write_text("mine")
    for output in ("notes.txt", "run.tape", "no/such/folder.tape"):
        done = command("report", "-o", output)
        assert done.returncode == 2 and output in done.stderr, done.stderr
    assert Path("notes.txt").read_text() == "mine"
    assert command("report").returncode == command("report").returncode == 0
    assert "a report already" in command("report", "bug.tape", "-o", "again.tape").stderr
    assert ask("info", "bug.tape")["missing"] == [] and sorted(os.listdir()) == ["bug.tape", "notes.txt", "run.tape"]
    Path("cut.tape").write_bytes(Path("bug.tape").read_bytes()[:-30])
    assert ask("info", "cut.tape")["missing"]


def test_safetensors_has_an_ops_tensors_or_the_batch():
    batches = []

    def loss(model, x, step):
        batches.append((x.view(2, 3, 4).clone(), torch.arange(6.0) + abs(step - 2)))
        return (model(x.view(2, 3, 4).clone()).flatten() / batches[-1][1]).sum()

    def exported(*flags):
        done = command("export", "--format", "safetensors", "-o", "out.safetensors", *flags)
        assert done.returncode == 0, done.stderr
        return load_file("out.safetensors")

    trace = recorded(lambda: train(loss))
    found = exported()
    assert torch.equal(found["input.1.other"], batches[2][1])
    assert torch.equal(found["output.0"], found["input.0.self"] / found["input.1.other"])
    torch.testing.assert_close(list(exported("--batch").values()), list(batches[2]), rtol=0, atol=0)
    tanh = next(op for op in trace.steps[0].ops() if "tanh" in op.name)
    found = exported("--op", tanh.id)
    assert torch.equal(found["input.0.self"].tanh(), found["output.0"])
    assert "--no-values does not go" in command("export", "--format", "safetensors", "-o", "x", "--no-values").stderr
    assert "no op with the id" in command("export", "--format", "safetensors", "-o", "x", "--op", 10**9).stderr


def test_the_markdown_has_each_setting_once():
    recorded(lambda: train(zero_distance, model=wide_model()))
    assert ask("report")["markdown"].count("cudnn.benchmark") == 1
