"""Whole scripts with known answers, recorded and replayed through the command."""

from pathlib import Path

import pytest

from commands import ask, assert_close_on_engine, assert_report_reproduces, command
from corpus import cases_in
from support import assert_replays

pytestmark = pytest.mark.usefixtures("warm")


def pytest_generate_tests(metafunc):
    real = cases_in("real")[: None if metafunc.config.getoption("--full") else 1]
    cases = cases_in("nan") + real if metafunc.function is test_case else cases_in("verdicts")
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


def checked_diagnosis(case):
    case.put_in(Path())
    done = command(*case.command)
    assert (done.returncode != 0) == case.raises, done.stderr
    Path("train.py").unlink()

    answer = ask("diagnose")
    assert case.mistakes_in(answer) == [], answer
    is_healthy = answer["verdict"] == "healthy"
    assert len(answer["failures"]) == (not is_healthy)
    assert ("Healthy." if is_healthy else answer["harm"]) in done.stderr
    return answer


def test_case(case):
    answer = checked_diagnosis(case)
    if answer["verdict"] == "healthy":
        assert_replays(reproduced=None)
        assert_close_on_engine(reproduced=None)
        return
    assert answer["mechanism"] != "unexplained"
    assert assert_replays()["step"] == answer["step"]
    assert_close_on_engine()
    assert_report_reproduces()


def test_verdict(case):
    checked_diagnosis(case)
