"""`gradtape view` as the wheel gives it. What can be done in the window is tested in `viewer/tests`."""

import contextlib
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gradtape
from commands import COMMAND, TRACES, ask, command, eventually, python, recorded
from support import train

NAN = TRACES / "nan.tape"
FAILURE_RED = (0xFF, 0x65, 0x77)
NO_DISPLAY = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "WAYLAND" not in name}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="about X11 and Linux's loader")


def screenshot(*arguments):
    done = command("view", *arguments, "--screenshot", "shot.png", env=NO_DISPLAY)
    assert done.returncode == 0, done.stderr
    return np.asarray(Image.open("shot.png"), dtype=int)


def red_in_the_graph(pixels):
    width = pixels.shape[1]
    return (pixels[80:-140, width // 4 : -width // 4] == FAILURE_RED).all(axis=-1).sum()


def test_a_screenshot_needs_no_display_and_lights_only_a_failure():
    recorded(lambda: train(lambda model, x, step: (model(x).abs() * (step - 3)).abs().sqrt().sum()))
    failed = screenshot("run.tape")
    assert failed.shape == (1080, 1920, 3) and red_in_the_graph(failed) > 500
    recorded(train)
    healthy = screenshot("run.tape", "--size", "1280x720")
    assert healthy.shape == (720, 1280, 3) and red_in_the_graph(healthy) == 0


def test_what_is_no_trace_gets_no_picture():
    Path("notes.tape").write_text("notes")
    for name, words in [("notes.tape", "is not a gradtape trace"), ("absent.tape", "there is no trace")]:
        done = command("view", name, "--screenshot", "shot.png")
        assert done.returncode == 2 and words in done.stderr and not Path("shot.png").exists(), done.stderr


@on_linux
def test_with_no_display_it_writes_the_page_and_says_how_to_see_it():
    done = command("view", NAN, env=NO_DISPLAY)
    assert done.returncode == 0 and ask("diagnose", NAN)["source"].strip() in Path("nan.html").read_text(), done.stderr
    host = socket.gethostname()
    assert f"{host}:{Path('nan.html').resolve()}" in done.stderr and f"{host}:{NAN}" in done.stderr, done.stderr
    Path("nan.html").write_text("mine")
    assert command("view", NAN, env=NO_DISPLAY).returncode == 2 and Path("nan.html").read_text() == "mine"


@on_linux
def test_a_training_process_loads_no_window_library():
    maps = python("-c", "import gradtape; print(open('/proc/self/maps').read())").stdout
    assert "_native" in maps
    assert [name for name in ("libX", "libxcb", "libGL", "libEGL", "wayland", "xkb") if name in maps] == []


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen(list(map(str, arguments)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def screen():
    """Xvfb keeps it in this file, in the format of xwd."""
    dump = Path("Xvfb_screen0").read_bytes()
    header = struct.unpack(">25I", dump[:100])
    start, width, height = header[0] + 12 * header[19], header[4], header[5]
    return np.frombuffer(dump, np.uint8, width * height * 4, start).reshape(height, width, 4)[..., 2::-1].astype(int)


@contextlib.contextmanager
def real_window(trace):
    """Gives a way to press keys, and one to wait for a condition. It must quit cleanly."""
    if sys.platform != "linux" or not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    server = ["Xvfb", "-displayfd", 1, "-screen", 0, "1280x720x24", "-fbdir", ".", "-nolisten", "tcp", "-noreset"]
    with running(*server, stdout=subprocess.PIPE) as xvfb:
        env = os.environ | {"DISPLAY": f":{xvfb.stdout.readline().strip()}", "XDG_CONFIG_HOME": str(Path.cwd())}
        env |= {"WINIT_X11_SCALE_FACTOR": "1", "WAYLAND_DISPLAY": ""}

        def xdotool(*words):
            return subprocess.run(["xdotool", *words], env=env, capture_output=True, text=True).stdout.strip()

        def until(condition):
            deadline = time.monotonic() + 180
            while not (found := condition()):
                assert viewer.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            return found

        with running(COMMAND, "view", trace, "--size", "1280x720", "--theme", "dark", env=env) as viewer:
            window = until(lambda: xdotool("search", "--onlyvisible", "--name", "^run.tape - gradtape$"))
            xdotool("mousemove", "400", "5", "windowfocus", "--sync", window)
            yield lambda *keys: xdotool("key", *keys), until
            xdotool("key", "ctrl+q")
            assert viewer.wait(180) == 0


def test_a_run_on_another_machine_is_followed_and_a_dropped_connection_is_tried_again(line):
    with gradtape.record(quiet=True):
        train()
        eventually(lambda: command("diagnose").returncode == 0)
        with real_window("cluster:~/run.tape") as (press, until):
            assert red_in_the_graph(screen()) == 0
            train(lambda model, x, step: (model(x).abs() * (step - 3)).abs().sqrt().sum())
            until(lambda: red_in_the_graph(screen()) > 100)
            assert line.connections == 1
            line.cut()
            until(lambda: red_in_the_graph(screen()) == 0)
            press("Return")
            until(lambda: red_in_the_graph(screen()) > 100)
    assert json.loads(Path("gradtape/viewer.json").read_text())["recent"] == ["cluster:~/run.tape"]


def test_the_real_window():
    shutil.copytree(NAN, "run.tape")
    expected = screenshot("run.tape", "--size", "1280x720")
    with real_window("run.tape") as (press, until):
        # OpenGL and the screenshot's own rasteriser draw the same picture.
        until(lambda: (np.abs(screen() - expected).max(axis=-1) > 40).mean() < 0.002)
        press("t")
        until(lambda: screen().mean() > 200)
        press("ctrl+s")
        until(lambda: screen().mean() < 200)
        press("Return")
        until(Path("bug.tape").exists)
    assert ask("replay", "bug.tape")["reproduced"]
    assert json.loads(Path("gradtape/viewer.json").read_text()) == {
        "recent": [str(Path("run.tape").resolve())],
        "dark": False,
    }
