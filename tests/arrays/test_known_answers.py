"""The runs in `tests/cases/jax` and `tests/cases/tensorflow`. Those in plain Keras run on each backend."""

import os
import runpy
from pathlib import Path

import pytest

from commands import ask, assert_report_reproduces, recorded
from corpus import cases_in

BACKEND = os.environ["KERAS_BACKEND"]
IN_KERAS = ["ok_keras_mixed_precision", "keras_fp16_overflow", "ok_keras_convolutions"]
CASES = [it for it in cases_in("tensorflow") if BACKEND == "tensorflow" or it.script.stem in IN_KERAS]
CASES += cases_in("jax") if BACKEND == "jax" else []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.script.stem)
def test_case(case):
    case.put_in(Path())
    answer = recorded(lambda: runpy.run_path(os.path.abspath("train.py"), run_name="__main__")).diagnose()
    assert case.mistakes_in(answer) == [] and answer["notes"] == [], answer
    assert len(answer["failures"]) == (answer["verdict"] != "healthy"), answer["failures"]
    replay = ask("replay")
    # Rounding errors that grow through 400 turns of a loop leave some of its later ops in doubt.
    # So do sums that overflow in half precision, which XLA adds up in another order.
    is_in_doubt = (BACKEND, case.script.stem) in [
        ("tensorflow", "keras_lstm_load"),
        ("jax", "ok_keras_mixed_precision"),
    ]
    results = ("identical", "close", *["partial"] * is_in_doubt)
    assert replay["result"] in results and replay["skipped"] == 0, replay
    if answer["failures"]:
        assert replay["reproduced"]
        assert_report_reproduces()
