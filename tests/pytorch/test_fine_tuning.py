"""A pretrained model under Hugging Face's Trainer, and under LoRA with Accelerate and gradient accumulation."""

import shutil

import pytest

from commands import TESTS, ask, command, python
from support import assert_replays

PROGRAM = str(TESTS / "programs" / "fine_tune.py")


def pytest_generate_tests(metafunc):
    sample = ["lora" if "healthy" in metafunc.function.__name__ else "trainer"]
    metafunc.parametrize("way", ["trainer", "lora"] if metafunc.config.getoption("--full") else sample)


@pytest.fixture(autouse=True)
def no_gigabytes_left_behind(fresh_start):
    yield
    shutil.rmtree("run.tape", ignore_errors=True)


def test_a_healthy_run_has_the_same_weights_and_replays(way):
    watched, unwatched = command("record", PROGRAM, way), python(PROGRAM, way)
    assert (watched.returncode, unwatched.returncode) == (0, 0), watched.stderr
    assert watched.stdout.splitlines()[-1] == unwatched.stdout.splitlines()[-1]
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["steps"], answer["missing"]) == ("healthy", 7, [])
    assert assert_replays(reproduced=None)["ops"] > 400


def test_a_planted_overflow_is_placed_at_its_block_and_step(way):
    done = command("record", PROGRAM, way, "--fault")
    assert done.returncode == 0, done.stderr
    answer = ask("diagnose")
    assert (answer["verdict"], answer["step"], answer["mechanism"]) == ("nonfinite", 5, "overflow")
    assert answer["module"].endswith("transformer.h.3.mlp.c_proj")
    assert answer["micro_batch"] == (1 if way == "lora" else None)
    assert (answer["file"], len(answer["failures"])) == (PROGRAM, 1)
    assert "transformers" in answer["library"]["file"]
    assert assert_replays()["step"] == 5
