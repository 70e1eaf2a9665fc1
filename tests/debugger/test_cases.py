"""Whole scripts with known answers, recorded and replayed through the command."""

import shutil
from pathlib import Path

import pytest

from commands import ask, assert_close_on_engine, assert_report_reproduces, command
from corpus import cases_in
from support import assert_replays

pytestmark = pytest.mark.usefixtures("warm")


def pytest_generate_tests(metafunc):
    real = cases_in("real")[: None if metafunc.config.getoption("--full") else 1]
    cases = cases_in("nan") + real if metafunc.function is test_case else cases_in("verdicts")
    metafunc.parametrize(("path", "case"), [pytest.param(it.script, it.expected, id=it.name) for it in cases])


def test_case(path, case):
    shutil.copy(path, "train.py")
    done = command("record", "train.py", *case.get("args", []))
    assert done.returncode == 0, done.stderr
    Path("train.py").unlink()

    answer = ask("diagnose")
    assert answer["verdict"] == case["verdict"]
    if case["verdict"] == "healthy":
        assert "Healthy." in done.stderr
        assert_replays(reproduced=None)
        assert_close_on_engine(reproduced=None)
        return
    assert answer["harm"] in done.stderr
    assert answer["step"] in case["steps"]
    assert Path(answer["file"]).name == "train.py"
    assert answer["line"] in case["lines"]
    assert answer["phase"] == case["phase"]
    assert (answer["op"] and answer["op"].split(".")[1]) in (case["ops"] or [None])
    assert "module" not in case or answer["module"] == case["module"]
    assert answer["mechanism"] != "unexplained"
    assert assert_replays()["step"] == answer["step"]
    assert_close_on_engine()
    assert len(answer["failures"]) == 1
    assert_report_reproduces()


def test_verdict(path, case):
    shutil.copy(path, "train.py")
    done = command("record", "train.py", *case.get("args", []))
    assert (done.returncode != 0) == case.get("raises", case["verdict"] == "error"), done.stderr
    answer = ask("diagnose")
    assert answer["verdict"] == case["verdict"]
    assert len(answer["failures"]) == (case["verdict"] != "healthy")
    assert ("Healthy." if case["verdict"] == "healthy" else answer["harm"]) in done.stderr
    for key, allowed in [("step", "steps"), ("line", "lines")]:
        assert allowed not in case or answer[key] in case[allowed]
    assert not case.get("ops") or answer["op"].split(".")[1] in case["ops"]
    assert all(words in f"{answer['explanation']} {answer['advice']}" for words in case.get("mentions", []))
