"""Whole scripts with known answers, recorded and replayed through the command."""

import pytest

from commands import assert_close_on_engine, assert_known_answer, assert_report_reproduces
from corpus import cases_in
from support import assert_replays

pytestmark = pytest.mark.usefixtures("warm")


def pytest_generate_tests(metafunc):
    real = cases_in("real")[: None if metafunc.config.getoption("--full") else 1]
    cases = cases_in("nan") + real if metafunc.function is test_case else cases_in("verdicts")
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


def checked_diagnosis(case):
    answer, said = assert_known_answer(case)
    is_healthy = answer["verdict"] == "healthy"
    assert len(answer["failures"]) == (not is_healthy)
    assert ("Healthy." if is_healthy else answer["harm"]) in said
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
