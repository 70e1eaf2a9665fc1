"""A run that dies, and a disk that fails it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import gradtape
from support import TESTS, ask, assert_replays, command, python, script, train

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="preloads a library that stands in for the disk")
ENGINE = ["train", "gcn", "--steps", "20", "--threads", "1", "--json"]


@pytest.fixture
def disk():
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "bad_disk.so", TESTS / "programs/bad_disk.c"], check=True)
    preload = {"LD_PRELOAD": str(Path("bad_disk.so").absolute())}
    return lambda **settings: os.environ | preload | {name: str(value) for name, value in settings.items()}


def warnings(text):
    return [line for line in text.splitlines() if line.startswith("gradtape:") and "replayable" not in line]


@pytest.mark.skipif(sys.platform == "win32", reason="forks, and sends POSIX signals")
def test_a_trace_opens_whole_however_its_run_died(pytestconfig):
    moments = 200 if pytestconfig.getoption("--full") else 2
    done = python(str(TESTS.parent / "benchmarks/kills.py"), "--moments", str(moments))
    assert done.stdout, done.stderr
    assert [way["opened"] for way in json.loads(done.stdout).values()] == [moments] * 5


@needs_linux
def test_a_kill_in_the_middle_of_a_keyframe_leaves_the_diagnosis_and_the_guilty_op(disk):
    script("""
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(5)))
        for step in range(4):
            loss = (model(torch.ones(2, 1000)).square() - int(step == 2)).sqrt().mean()
            loss.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad
    """)
    # The first step's keyframe takes 20 MB, and the failing step's as much again.
    assert command("record", "train.py", env=disk(DISK_KILLS_AT=30_000_000)).returncode == 128 + signal.SIGKILL
    answer = ask("diagnose")
    assert [answer[key] for key in ("verdict", "step", "op", "line")] == ["nonfinite", 2, "aten.sqrt.default", 6]
    assert "the trace breaks off" in answer["harm"]
    assert assert_replays()["ops"] == 1
    assert ask("report")["reproduced"]
    assert ask("diagnose", "bug.tape")["line"] == 6


def test_a_large_keyframe_for_a_nan_that_did_no_harm_is_no_failure():
    model = torch.nn.Sequential(torch.nn.Linear(4, 1500), torch.nn.Linear(1500, 1500))
    with gradtape.record(quiet=True):
        train(lambda model, x, step: model((x.abs() - 9 * (step == 4)).sqrt().nan_to_num()).mean(), model=model)
    assert (ask("diagnose")["verdict"], ask("info")["replayable_steps"]) == ("healthy", [0, 4])
    assert_replays("--step", 4, reproduced=None)


@needs_linux
def test_a_full_disk_costs_one_warning_and_leaves_a_trace_that_opens(disk):
    done = command(*ENGINE, "--record", "run.tape", env=disk(DISK_FULL_AT=9000))
    [warning] = warnings(done.stderr)
    assert "No space left" in warning
    assert (done.returncode, done.stdout) == (0, command(*ENGINE).stdout)
    assert not ask("info")["complete"]


@needs_linux
def test_a_slow_disk_holds_the_run_up_and_a_full_one_lets_it_go(disk):
    script("""
        import resource
        import torch._dynamo  # The recording would import it, as any optimizer does.
        import gradtape

        def run():
            weight = torch.nn.Parameter(torch.rand(1 << 20, generator=torch.Generator().manual_seed(0)))
            for _ in range(80):
                gradtape.keep()
                weight.grad = None
                weight.square().sum().backward()
                with torch.no_grad():
                    weight -= 0.01 * weight.grad
            print(weight.sum().item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

        run()
        with gradtape.record(quiet=True):
            run()
    """)
    # Left to itself, glibc strands hundreds of MB between such tensors, recorded or not.
    settings = disk(DISK_BYTES_A_SECOND=50_000_000, DISK_FULL_AT=250_000_000, MALLOC_MMAP_THRESHOLD_=1 << 20)
    done = python("train.py", env=settings)
    (plain, plain_kib), (watched, watched_kib) = (line.split() for line in done.stdout.splitlines())
    assert (watched, len(warnings(done.stderr))) == (plain, 1)
    assert ask("info")["bytes"] == 250_000_000
    assert int(watched_kib) - int(plain_kib) < 80_000
    shutil.rmtree("run.tape")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file's folder be removed")
def test_a_folder_that_vanishes_costs_one_warning(capsys):
    def loss(model, x, step):
        if step == 2:
            while not list(Path("run.tape").rglob("summary*")):
                time.sleep(0.05)
            os.rename("run.tape", "gone")
            shutil.rmtree("gone")
        return model(x).square().mean()

    with gradtape.record():
        watched = train(loss)
    assert len(warnings(capsys.readouterr().err)) == 1
    torch.manual_seed(0)
    assert all(map(torch.equal, watched.parameters(), train().parameters()))
    assert not Path("run.tape").exists()


def test_a_folder_that_cannot_be_made_costs_one_warning_whichever_way_recording_starts(capsys):
    Path("taken").touch()
    with gradtape.record("taken/run.tape"):
        train()
    launched = command("record", "-o", "taken/run.tape", script("print('ran')"))
    engine = command(*ENGINE, "--record", "taken/run.tape")
    assert (launched.returncode, launched.stdout) == (0, "ran\n")
    assert (engine.returncode, engine.stdout) == (0, command(*ENGINE).stdout)
    for text in (capsys.readouterr().err, launched.stderr, engine.stderr):
        assert text.count("cannot write a trace at") == len(text.strip().splitlines()) == 1, text
