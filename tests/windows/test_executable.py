"""The command, with no Python."""

import contextlib
import subprocess
from pathlib import Path

import pytest
from wine import EXECUTABLE, ask, run, start

import commands as linux
import gradtape
from commands import eventually

TRACE = "läufe 1\\模型.tape"
ON_LINUX = TRACE.replace("\\", "/")
LONG_RUN = "train gru --width 8 --layers 1 --batch 4 --length 4 --steps 10000000 --threads 1"
SAME = ["verdict", "step", "phase", "op", "module", "line", "mechanism"]


def steps():
    with contextlib.suppress(OSError, ValueError):
        return gradtape.open(ON_LINUX).info()["steps"]
    return 0


@contextlib.contextmanager
def training(*flags):
    """It is killed at the end, as by the Task Manager."""
    with start(EXECUTABLE, *LONG_RUN.split(), "--record", TRACE, *flags) as process:
        try:
            eventually(lambda: steps() > 20)
            yield
            assert process.poll() is None
        finally:
            run("taskkill", "/f", "/im", "gradtape.exe", status=(0, 128))
        assert "recording stopped" not in process.communicate()[1]


def test_the_demo_is_diagnosed_replayed_and_reported_as_on_linux():
    output, _ = run(EXECUTABLE, "demo", "-o", TRACE)
    assert "Identical. Step 0 ran again" in output and "self.norm.forward(&hidden)" in output
    assert linux.command("demo").returncode == 0
    found, expected = ask("diagnose", TRACE), linux.ask("diagnose", "demo.tape")
    assert [found[key] for key in SAME] == [expected[key] for key in SAME]
    assert ask("diff", TRACE, "demo.tape")["identical"]
    assert ask("report", TRACE, "-o", "für euch.tape")["reproduced"]
    assert linux.ask("replay", "für euch.tape")["reproduced"]


@pytest.mark.parametrize("model", ["gpt --dropout 0.1", "gpt --dtype bf16", "lstm", "gru", "gcn", "vae"])
def test_a_trace_from_either_system_replays_on_the_other_with_the_same_bits(model):
    words = ["train", *model.split(), "--steps", "4", "--record"]
    assert ask(*words, TRACE)["losses"] == linux.ask(*words, "linux.tape")["losses"]
    there, here = ask("replay", "linux.tape"), linux.ask("replay", ON_LINUX)
    assert (there["result"], here["result"], there["digest"]) == ("identical", "identical", here["digest"])


def test_a_killed_run_opens_and_replays():
    with training():
        assert "still" in ask("diagnose", TRACE)["coverage"]["unfinished"]
    found = ask("diagnose", TRACE)
    assert (found["verdict"], found["coverage"]["complete"]) == ("healthy", False)
    assert ask("replay", TRACE, "--step", 10)["result"] == "identical"
    assert ask("train", "gcn", "--steps", 2, "--record", TRACE) and ask("info", TRACE)["attempts"] == 2


@pytest.mark.parametrize("reader", ["gradtape", "another program"])
def test_a_trace_rotates_while_a_reader_has_its_files_open(reader):
    """gradtape lets a file be deleted under it. A virus scanner or a backup may not."""
    opening = {
        "gradtape": "held = gradtape.open(sys.argv[1]); sum(1 for _ in held.ops())",
        "another program": "held = [open(it, 'rb') for it in pathlib.Path(sys.argv[1]).rglob('*.chunks')]",
    }[reader]
    holding = f"import gradtape, pathlib, sys; {opening}; print('open', flush=True); sys.stdin.read()"

    def segments():
        return {path.name for path in Path(ON_LINUX).rglob("events.*.chunks")}

    with training("--max-size", "3MB"):
        with start(EXECUTABLE.parents[3] / "python.exe", "-c", holding, TRACE, stdin=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == "open\n"
            held = segments()
            eventually(lambda: max(segments()) > f"events.{int(max(held).split('.')[1]) + 40:06}")
            assert ask("diagnose", TRACE)["verdict"] == "healthy"
            holder.communicate()
        # Only the first step stays.
        eventually(lambda: len(segments() & held) <= 1)
    info = ask("info", TRACE, "--verify")
    assert info["bytes"] < 3_300_000 and not any("damaged" in text for text in info["missing"]), info


def test_the_viewer_draws_and_the_page_is_written():
    trace = linux.TRACES / "nan.tape"
    run(EXECUTABLE, "view", trace, "--screenshot", "bild ä.png")
    assert Path("bild ä.png").read_bytes().startswith(b"\x89PNG")
    for _ in range(2):
        run(EXECUTABLE, "export", trace, "--format", "html", "-o", "seite ä.html")
    assert "aten.mm.default" in Path("seite ä.html").read_text()
