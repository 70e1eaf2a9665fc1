"""A trace keeps to its size, and what it keeps still answers."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import chunks
import gradtape
from commands import ask, assert_report_reproduces, command, eventually, line_of, python, recorded, script
from support import assert_replays, train

SIZE = 150_000


def size():
    return sum(path.stat().st_size for path in Path("run.tape").rglob("*") if path.is_file())


def has_ops(trace, step):
    return any(trace.steps[step].ops())


def fails_at(failing):
    def loss(model, x, step):
        return (model(x).square() - 9 * (step == failing)).sqrt().mean()

    return loss


def test_a_long_run_keeps_its_size_every_summary_and_its_latest_ops():
    trace = recorded(lambda: train(steps=500), max_size="150 kB")
    assert SIZE * 0.8 < size() <= SIZE
    assert all(step.passes[0].loss > 0 for step in trace.steps[:500])
    assert [has_ops(trace, step) for step in (0, 100, 480, 499)] == [True, False, True, True]
    info, answer = trace.info(), trace.diagnose()
    assert (info["steps"], info["missing"], answer["verdict"]) == (500, [], "healthy")
    assert re.search(r"The ops of steps \d+ to \d+ were rotated out", answer["notes"][0])
    assert info["notes"] == answer["notes"]

    assert_replays("--step", 0, reproduced=None)
    assert "the ops of step 100 were rotated out" in command("replay", "--step", 100).stderr
    assert "rotated out" in ask("replay", "--memory-limit", "1GB")["notes"][0]
    assert ask("diagnose", "--memory-limit", "1GB")["memory"]["lines"]
    for kind in ("perfetto", "memory-viz"):
        assert command("export", "--format", kind, "-o", kind).returncode == 0
    assert "rotated out" in command("export", "--format", "perfetto", "--steps", 100, "-o", "none").stderr
    Path("one.tape").write_bytes(chunks.pack("run.tape"))
    assert ask("info", "one.tape")["notes"] == info["notes"]
    assert "Steps not compared" in command("diff", "run.tape", "one.tape").stdout


def test_a_segment_that_was_lost_is_not_taken_for_one_that_was_rotated():
    recorded(lambda: train(steps=300), max_size=SIZE)
    sorted(Path("run.tape").rglob("events.*.chunks"))[-2].unlink()
    assert re.fullmatch(r"the ops of steps .* are missing", ask("info")["missing"][0])


def test_the_first_failure_outlasts_a_long_time_of_nans_and_many_kept_steps():
    def loss(model, x, step):
        if step > 150 and step % 3 == 0:
            gradtape.keep()
        return fails_at(150)(model, x, step)

    model = nn.Sequential(nn.Linear(4, 900), nn.Linear(900, 1))
    trace = recorded(lambda: train(loss, steps=900, model=model), max_size=SIZE)
    assert size() <= SIZE
    answer = trace.diagnose()
    assert (answer["step"], answer["op"], len(answer["failures"])) == (150, "aten.sqrt.default", 1)
    assert not has_ops(trace, 300)
    assert_replays()
    assert_report_reproduces()


def test_a_loop_with_no_model_keeps_its_size_after_a_nan():
    def program():
        for turn in range(20_000):
            (torch.rand(4) - 2 * (turn == 10)).sqrt()

    recorded(program, max_size=SIZE)
    assert size() <= SIZE


def test_a_nan_that_waits_long_is_traced_across_the_ops_that_are_gone():
    def program():
        cache = torch.zeros(4)

        def loss(model, x, step):
            cache.add_((x.sum() * 0 - int(step == 100)).sqrt())  # here
            return model(x + cache if step == 600 else x).square().mean()

        train(loss, steps=601)

    trace = recorded(program, max_size=SIZE)
    answer = trace.diagnose()
    assert not has_ops(trace, 300)
    assert (answer["step"], answer["op"], answer["line"]) == (100, "aten.sqrt.default", line_of(program))
    assert_replays()


def test_a_leak_is_named_though_most_of_it_was_made_by_ops_that_are_gone():
    kept = []

    def loss(model, x, step):
        kept.append(model(x).detach().repeat(1, 100))  # here
        return model(x).square().mean()

    with pytest.raises(torch.OutOfMemoryError), gradtape.record(quiet=True, max_size=SIZE, memory_limit=1_000_000):
        train(loss, steps=1000)
    trace = gradtape.open()
    answer = trace.diagnose()
    assert not has_ops(trace, 100)
    assert (answer["cause"], answer["holders"][0]["line"]) == ("leak", line_of(loss))
    assert answer["holders"][0]["bytes"] == len(kept) * 2400
    assert answer["memory"]["leak"]["since_step"] == 0
    assert ask("replay")["reproduced"]
    assert_report_reproduces()


def test_an_earlier_failure_keeps_its_diagnosis_and_loses_its_keyframe_last_and_with_a_warning(capsys):
    recorded(lambda: train(fails_at(3), model=nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 200), nn.Linear(200, 1))))
    command("record", script("import ctypes, torch\ntorch.ones(2).sum()\nctypes.string_at(0)"))
    before = [ask("diagnose", "--attempt", attempt) for attempt in (0, 1)]
    # There is room for the failure's keyframe, or for this run's first step, and not for both.
    trace = recorded(lambda: train(model=nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 200))), max_size="800kB")
    assert (capsys.readouterr().err, trace.info()["replayable_steps"]) == ("", [])
    recorded(lambda: train(steps=1500), max_size="800kB")
    assert size() <= 800_000 and not capsys.readouterr().err
    assert_replays("--attempt", 0)

    recorded(train, max_size="400kB")
    assert capsys.readouterr().err.count("the keyframes of attempt 0 were deleted") == 1
    assert size() <= 400_000
    keys = ("verdict", "op", "line", "explanation", "path")
    for attempt, was in enumerate(before):
        now = ask("diagnose", "--attempt", attempt)
        assert [now[key] for key in keys] == [was[key] for key in keys]


def test_a_job_that_is_still_recording_loses_nothing_to_another():
    def program():
        train(steps=50)
        assert command("train", "gcn", "--steps", 30, "--record", "run.tape", "--max-size", SIZE).returncode == 0
        train(fails_at(1), model=nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 200)))

    with gradtape.record(quiet=True):
        torch.rand(1 << 16).mul(nn.Parameter(torch.rand(1 << 16))).sum().backward()
        program()
    info = ask("info", "--attempt", 0)
    assert (info["missing"], info["notes"], info["replayable_steps"][0]) == ([], [], 0)


def test_the_size_holds_over_attempts_and_an_earlier_failure_stays():
    recorded(lambda: train(fails_at(50), steps=200), max_size=SIZE)
    for _ in range(2):
        recorded(lambda: train(steps=300), max_size=SIZE)
        assert size() <= SIZE
    assert ask("diagnose", "--attempt", 0)["step"] == 50
    assert_replays("--attempt", 0)
    earlier = gradtape.open(attempt=1)
    assert (earlier.info()["steps"], earlier.info()["missing"], has_ops(earlier, 200)) == (300, [], False)
    assert has_ops(gradtape.open(), 280)


@pytest.mark.skipif(sys.platform == "win32", reason="forks its ranks")
def test_ranks_share_the_size():
    script("""
        import multiprocessing
        import torch

        def work():
            model = torch.nn.Linear(4, 4)
            for _ in range(500):
                model(torch.randn(6, 4)).square().mean().backward()
                model.weight.data -= 0.01 * model.weight.grad
                model.zero_grad()

        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """)
    assert command("record", "--max-size", "300kB", "train.py").returncode == 0
    info = ask("info")
    assert (info["ranks"], info["steps"], info["missing"]) == (3, 500, [])
    assert 200_000 < size() <= 300_000


def test_the_summary_is_never_deleted_and_the_user_is_told(capsys):
    def loss(model, x, step):
        gradtape.mark(str(torch.randint(256, (500,)).tolist()))
        return fails_at(350)(model, x, step)

    trace = recorded(lambda: train(loss, steps=351), max_size=SIZE)
    assert capsys.readouterr().err.count("outgrowing its --max-size") == 1
    assert (len(trace.info()["marks"]), trace.diagnose()["step"]) == (351, 350)


def test_the_start_says_whether_a_failure_will_replay_and_its_advice_works(capsys):
    def run(size):
        with gradtape.record(max_size=size):
            train(fails_at(3), model=nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1)))
        return capsys.readouterr().err.splitlines()[0]

    warning = run("1MB")
    assert "will not be replayable" in warning
    assert size() <= 1_000_000
    assert "only" in assert_replays()["notes"][0]
    assert "will be replayable" in run(re.search(r"--max-size (\w+)", warning)[1])
    assert assert_replays("--step", 3)["ops"] > 10


def test_frozen_weights_are_stored_once_and_outlast_the_keyframe_that_stored_them():
    def loss(model, x, step):
        gradtape.keep()
        return model(x).square().mean()

    frozen = nn.Linear(1000, 500).requires_grad_(False)
    model = nn.Sequential(nn.Linear(4, 1000), frozen, nn.Linear(500, 50))
    steps = recorded(lambda: train(loss, steps=60, model=model), max_size="5MB").info()["replayable_steps"]
    assert size() <= 5_000_000
    assert steps == list(range(steps[0], 60))
    assert 5 < len(steps) < 40
    for step in (steps[0], 59):
        assert_replays("--step", step, reproduced=None)


def test_the_engine_rotates_and_still_runs_on_to_its_latest_steps():
    done = command("train", "vae", "--steps", 60, "--record", "run.tape", "--max-size", "3MB", "--threads", 1)
    assert (done.returncode, done.stderr.count("will be replayable")) == (0, 1), done.stderr
    info = ask("info")
    assert size() <= 3_000_000
    assert (info["steps"], info["missing"], "rotated out" in info["notes"][0]) == (60, [], True)
    assert 59 in info["replayable_steps"]
    for step in info["replayable_steps"][::5]:
        answer = ask("replay", "--step", step)
        assert (answer["result"], answer["skipped"]) == ("identical", 0)


def test_a_size_that_no_trace_fits_is_refused():
    done = python("-m", "gradtape", "record", "--max-size", "8", "x.py")
    assert (done.returncode, "at least 100" in done.stderr) == (2, True)
    with pytest.raises(ValueError, match="at least 100"), gradtape.record(max_size=0):
        pass


def test_the_small_chunks_of_a_slow_run_are_joined_and_an_open_trace_still_reads():
    def program():
        for steps in range(1, 11):
            train(steps=1)
            eventually(lambda steps=steps: gradtape.open().info()["steps"] >= steps)
        opened.append(gradtape.open())

    opened = []
    trace = recorded(program)
    headers = [header for header, _ in chunks.read(chunks.pack("run.tape"))]
    assert [header["stream"] for header in headers].count(chunks.EVENTS) == 1
    for step in (1, 9):
        assert [op.name for op in opened[0].steps[step].ops()] == [op.name for op in trace.steps[step].ops()] != []
