"""Reading a trace at `host:path`, through a real sshd. The viewer's window does so in `test_viewer.py`."""

import os
import shutil
import socket
import stat
from pathlib import Path

import pytest
import torch
from torch import nn

import gradtape
from commands import COMMAND, TRACES, ask, command, recorded
from support import train


def there(path):
    return f"cluster:{Path(path).resolve()}"


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_every_command_answers_as_it_does_here_and_nothing_is_written_there(line):
    shutil.copytree(TRACES / "nan.tape", "runs/a b;$(touch x).tape")
    before, here, remote = contents("runs"), "runs/a b;$(touch x).tape", "cluster:~/runs/a b;$(touch x).tape"
    for verb in ("diagnose", "replay", "ops"):
        assert ask(verb, remote) == ask(verb, here)
    assert ask("info", remote, "--verify") == ask("info", here)
    assert ask("diff", remote, here)["identical"]
    assert ask("report", remote)["reproduced"]
    assert command("export", remote, "--format", "html", "-o", "run.html").returncode == 0
    assert gradtape.open(remote).diagnose() == gradtape.open(here).diagnose()
    assert contents("runs") == before and not list(Path().rglob("x"))


@pytest.mark.parametrize("name", ["torch-ranks.tape", "torch-report.tape", "torch-index.tape"])
def test_ranks_a_packed_file_and_a_rotated_trace(line, name):
    assert ask("diagnose", there(TRACES / "format-1" / name)) == ask("diagnose", TRACES / "format-1" / name)


def with_large_keyframes():
    recorded(lambda: train(model=nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 1))))
    return sum(len(data) for data, _ in contents("run.tape").values())


def test_only_what_is_needed_travels_and_only_once(line):
    size = with_large_keyframes()
    ask("diagnose", there("run.tape"))
    assert line.received < size / 50
    first = ask("replay", there("run.tape"))
    assert line.received > 3_000_000
    line.received = 0
    assert ask("replay", there("run.tape")) == first and line.received < size / 200
    [cached] = Path("ssh/cache/gradtape/remote").iterdir()
    assert stat.S_IMODE(cached.parent.stat().st_mode) == 0o700

    data = cached.read_bytes()
    cached.write_bytes(data[: len(data) // 2] + bytes(100) + data[len(data) // 2 + 100 : -7])
    assert ask("replay", there("run.tape")) == first


def test_a_dropped_connection_gives_no_answer_and_can_be_tried_again(line):
    with_large_keyframes()
    for asked in (["replay"], ["export", "--format", "safetensors", "--batch", "--step", "0", "-o", "batch"]):
        line.cut_after = line.received + 1_000_000
        done = command(asked[0], there("run.tape"), *asked[1:])
        assert (done.returncode, done.stdout) == (2, "") and not Path("batch").exists()
        assert "the connection to cluster dropped" in done.stderr and "damaged" not in done.stderr, done.stderr
    assert ask("replay", there("run.tape")) == ask("replay", "run.tape")


def test_python_sees_a_run_grow_over_one_connection_and_is_told_when_that_drops(line):
    recorded(train)
    first = gradtape.open(there("run.tape"))
    recorded(lambda: train(lambda model, x, step: model(x).sum() * torch.nan))
    assert [first.diagnose()["verdict"], gradtape.open(there("run.tape")).diagnose()["verdict"]] == [
        "healthy",
        "nonfinite",
    ]
    assert line.connections == 1
    line.cut()
    with pytest.raises(ConnectionError, match="dropped"):
        gradtape.open(there("run.tape"))
    assert gradtape.open(there("run.tape")).info()["attempts"] == 2


def test_values_and_layers_name_a_dropped_connection(line):
    with_large_keyframes()
    trace = gradtape.open(there("run.tape"))
    product = next(op for op in trace.steps[0].ops() if op.name == "aten.addmm.default")
    line.cut()
    with pytest.raises(ConnectionError, match="dropped"):
        product.outputs[0].values()
    with pytest.raises(ConnectionError, match="dropped"):
        trace.layers()


def test_a_trace_that_was_opened_earlier_outlasts_the_replacing_of_its_newest_file(line):
    """A writer does that when it joins small chunks."""
    expected = [op.id for op in recorded(lambda: train(steps=400)).steps[5].ops()]
    early = gradtape.open(there("run.tape"))
    [newest] = Path("run.tape").rglob("events.*")
    newest.unlink()
    assert list(gradtape.open(there("run.tape")).steps[5].ops()) == []
    assert [op.id for op in early.steps[5].ops()] == expected != []


def test_damage_there_is_found_whatever_the_cache_has(line):
    with_large_keyframes()
    assert ask("replay", there("run.tape"))["result"] in ("identical", "close")
    largest = max(Path("run.tape").rglob("*.chunks"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[-100] ^= 1
    largest.write_bytes(data)
    assert any("is damaged" in text for text in ask("info", there("run.tape"), "--verify")["missing"])


def test_what_a_slow_login_asks_for_is_shown(line, monkeypatch):
    monkeypatch.setenv("GRADTAPE_REMOTE_COMMAND", f"echo 'Touch your key' >&2; sleep 5; {COMMAND}")
    done = command("info", there(TRACES / "nan.tape"))
    assert (done.returncode, done.stderr) == (0, "Touch your key\n")


def test_what_is_wrong_on_the_other_side_is_said(line, monkeypatch):
    Path("notes").write_text("notes")
    assert f"there is no trace at {there('absent')}" in command("info", there("absent")).stderr
    assert "notes is not a gradtape trace" in command("info", there("notes")).stderr
    assert "Permission denied" in command("info", "nobody@cluster:run.tape").stderr
    monkeypatch.setenv("GRADTAPE_REMOTE_COMMAND", "/no/gradtape")
    done = command("info", there(TRACES / "nan.tape"))
    assert done.returncode == 2 and "gradtape was not found there" in done.stderr, done.stderr
    monkeypatch.setenv("GRADTAPE_REMOTE_COMMAND", f"printf 'Welcome!\\nno new line'; {COMMAND}")
    assert ask("info", there(TRACES / "nan.tape"))["complete"]


def test_a_forward_in_the_users_configuration_opens_no_port(line):
    with socket.create_server(("127.0.0.1", 0)) as taken, open("ssh/config", "a") as config:
        port = taken.getsockname()[1]
        print(f"LocalForward 127.0.0.1:{port} 127.0.0.1:{port}\nExitOnForwardFailure yes", file=config, flush=True)
        assert ask("info", there(TRACES / "nan.tape"))["complete"]


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for ssh is a shell script, and the folder has a colon")
def test_no_drive_option_or_folder_here_reaches_ssh(monkeypatch):
    monkeypatch.setenv("GRADTAPE_SSH", 'sh -c \'printf "%s\\n" "$@" > called\' ssh')
    for path in (r"C:\runs\run.tape", "-oProxyCommand=false:run.tape", "kim@-v:run.tape", "$(false):run.tape"):
        assert "there is no trace at" in command("info", "--", path).stderr
    shutil.copytree(TRACES / "nan.tape", "noon:12.tape")
    assert ask("info", "noon:12.tape")["complete"] and not Path("called").exists()
    assert command("info", "kim@host:-secret").returncode == 2
    *_, dashes, host, _ = arguments = Path("called").read_text().splitlines()
    assert (dashes, host) == ("--", "kim@host") and not any("secret" in word for word in arguments)
