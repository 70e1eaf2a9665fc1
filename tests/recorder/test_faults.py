"""A run that dies, and a disk that fails it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradtape
from commands import COMMAND, TESTS, ask, command, eventually, python, script
from support import assert_replays, train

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
    assert command("diagnose").returncode == 2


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


LATE_NAN = """
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(800):
        optimizer.zero_grad()
        (model(torch.randn(6, 4)).square() - 9 * (step == 700)).sqrt().mean().backward()
        optimizer.step()
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files as POSIX does")
@pytest.mark.parametrize(
    "program", [["record", "train.py"], ["train", "gcn", "--steps", "300", "--record", "run.tape"]]
)
def test_a_run_whose_recorder_gave_up_is_not_judged(program):
    script(LATE_NAN)
    done = subprocess.run(
        ["sh", "-c", 'ulimit -f 40; exec "$@"', "sh", COMMAND, *program], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Healthy" not in done.stderr + done.stdout, done.stderr
    done = command("diagnose")
    assert (done.returncode, done.stdout) == (2, "") and "File too large" in done.stderr, done.stderr


@needs_linux
def test_a_trace_leaves_room_on_a_small_disk_and_gives_it_back():
    script("""
        import pathlib, time
        import torch
        import gradtape

        def trace_bytes():
            return sum(path.stat().st_size for path in pathlib.Path("run.tape").rglob("*.chunks"))

        model = torch.nn.Linear(200, 200)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(300):
            gradtape.keep()
            optimizer.zero_grad()
            model(torch.randn(6, 200)).square().mean().backward()
            optimizer.step()
        print(trace_bytes())
        torch.save(torch.zeros(7_000_000), "first.pt")
        deadline = time.monotonic() + 60
        while trace_bytes() > 3_000_000 and time.monotonic() < deadline:
            time.sleep(0.2)
        torch.save(torch.zeros(2_000_000), "second.pt")
    """)
    Path("disk").mkdir()
    on_disk = 'mount -t tmpfs -o size=40000000 none disk && cd disk && "$0" record ../train.py && "$0" diagnose'
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", on_disk, COMMAND], capture_output=True, text=True
    )
    assert done.returncode == 0 and "its part of the disk's free space" in done.stderr, done.stderr
    assert 7_000_000 < int(done.stdout.split()[0]) <= 10_000_000


@needs_linux
def test_a_failure_is_synced_before_the_program_goes_on_and_a_healthy_run_is_not(disk):
    script(
        LATE_NAN.replace("800", "4").replace("700", "int(__import__('sys').argv[1])")
        + "    __import__('os').kill(0, 9)"
    )
    synced = []
    for step in (9, 2):
        done = command("record", "train.py", step, env=disk(DISK_TELLS_OF_SYNCS=1), start_new_session=True)
        synced.append(
            {Path(line).name.split(".")[0] for line in done.stderr.splitlines() if line.startswith("synced ")}
        )
    assert synced == [set(), {"events", "keyframes", "summary", "rank-0", "attempt-1", "run"}]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file's folder be removed")
def test_a_folder_that_vanishes_costs_one_warning(capsys):
    def loss(model, x, step):
        if step == 2:
            eventually(lambda: list(Path("run.tape").rglob("summary*")))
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
