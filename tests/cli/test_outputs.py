"""No command replaces a file that gradtape did not write, and each takes its arguments as people type them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from commands import TRACES, ask, command, recorded, script
from support import train

WRITERS = {
    "python": ["export", "--format", "python", "-o"],
    "perfetto": ["export", "--format", "perfetto", "-o"],
    "memory-viz": ["export", "--format", "memory-viz", "-o"],
    "safetensors": ["export", "--format", "safetensors", "-o"],
    "report": ["report", "-o"],
    "screenshot": ["view", "--size", "900x560", "--screenshot"],
    "weights": ["train", "gcn", "--steps", "1", "--save"],
}


@pytest.fixture
def failed():
    recorded(lambda: train(lambda model, x, step: (model(x) * 0 + (step != 2)).sqrt().mean(), steps=3))


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_only_gradtapes_own_file_is_replaced_unless_forced(failed, writer):
    Path("train.py").write_text("mine")
    done = command(*writer, "train.py")
    assert (done.returncode, Path("train.py").read_text()) == (2, "mine") and "--force" in done.stderr, done.stderr
    for flags in (["--force"], []):
        done = command(*writer, "train.py", *flags)
        assert done.returncode == 0, done.stderr
    edited = Path("train.py").read_bytes() + b"# my own fix\n"
    Path("train.py").write_bytes(edited)
    assert (command(*writer, "train.py").returncode, Path("train.py").read_bytes()) == (2, edited)
    assert sorted(path.name for path in Path().iterdir()) == ["run.tape", "train.py"]


def test_devices_and_dtypes_read_as_people_type_them(failed):
    for device in ("CPU", "cpu:0"):
        assert ask("replay", "--device", device)["device"] == "cpu"
        assert command("train", "gcn", "--steps", 1, "--device", device).returncode == 0
    assert ask("replay", "--backend", "torch", "--device", "CPU:0")["result"] == "identical"
    done = command("replay", "--device", "gpu", "--json")
    assert '"reproduced": true' in done.stdout or "for CUDA" in done.stderr, done.stderr
    for dtype in ("fp32", "float32", "F32"):
        done = command("replay", "--dtype", dtype)
        assert "computes nothing narrower than f32" in done.stderr, done.stderr
    for dtype in ("fp64", "double", "F64"):
        done = command("replay", "--dtype", dtype)
        assert done.returncode == 0 and "In f64" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("typed", "size"), [("8g", 8 << 30), ("8G", 8 << 30), ("512m", 512 << 20), ("8 GB", 8 * 10**9), ("1.5GiB", 3 << 29)]
)
def test_sizes_read_as_docker_and_slurm_mean_them(typed, size):
    answer = ask("diagnose", TRACES / "healthy.tape", "--memory-limit", typed)
    assert answer["memory"]["capacity_bytes"] == size


@pytest.mark.parametrize(("kind", "tool"), [("zip", "unzip"), ("gztar", "tar xf"), ("tar", "tar xf")])
def test_an_archive_is_to_be_unpacked(failed, kind, tool):
    done = command("diagnose", shutil.make_archive("run", kind, base_dir="run.tape"))
    assert done.returncode == 2 and f"unpack it first, as with `{tool}`" in done.stderr, done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_the_replay_process_of_a_notebook_outlasts_an_interrupt_and_ends_quietly(failed):
    script("""
        import os, signal, gradtape

        signal.signal(signal.SIGINT, lambda *_: None)
        first, second, *_ = (op for op in gradtape.open().steps[2].ops() if op.name == "aten.addmm.default")
        first.outputs[0].values()
        os.killpg(0, signal.SIGINT)
        print(list(second.outputs[0].values().shape))
    """)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, start_new_session=True)
    assert (done.stdout, done.stderr) == ("[6, 1]\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
@pytest.mark.parametrize("name", ["my run.tape", "$HOME `id`.tape", 'it\'s "new".tape', "a|b>c*.tape", "größe.tape"])
def test_a_command_that_is_offered_can_be_pasted_into_a_shell(name):
    shutil.copytree(TRACES / "nan.tape", name)
    offered = next(line for line in command("diagnose", name).stdout.splitlines() if "gradtape view" in line)
    pasted = 'gradtape() { printf %s "$2"; }; ' + offered.removesuffix("see it in the graph")
    assert subprocess.check_output(["sh", "-c", pasted], encoding="utf-8") == name


def test_a_memory_limit_that_goes_unused_is_said_to():
    def is_said(trace, *flags):
        return "replay --memory-limit" in " ".join(ask("diagnose", TRACES / trace, *flags)["notes"])

    assert is_said("oom-peak.tape", "--memory-limit", "1GB")
    assert not is_said("oom-peak.tape") and not is_said("healthy.tape", "--memory-limit", "1GB")
