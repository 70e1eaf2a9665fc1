"""How a run ends, and which of its processes are recorded. Only a run that was seen to end well is called healthy."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import gradtape
from commands import COMMAND, ask, command, diagnosed, eventually, python, script
from support import assert_replays, batch_held_back, train

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and fork")
TRAINING = """
import ctypes, multiprocessing, os, signal, subprocess, sys, time
import torch

def train(offset=9, *_):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        (model(torch.randn(6, 4)) + offset).sqrt().mean().backward()
        optimizer.step()
    return model

def ruin(*_):
    train(-9)

def mistake(*_):
    train()(torch.ones(5))

if __name__ == "__main__":
"""
NAN_LINE, MISTAKE_LINE, FIRST_LINE = 9, 17, 20


def program(body, name="train.py"):
    return script(TRAINING + "".join(f"    {line}\n" for line in body.splitlines()), name)


def run_by_variable(body):
    return python(program(body), env=os.environ | {"GRADTAPE_RECORD": "run.tape"})


@posix
@pytest.mark.parametrize(("crash", "name"), [("ctypes.string_at(0)", "SIGSEGV"), ("os.abort()", "SIGABRT")])
def test_a_crash_leaves_its_signal_and_its_last_op(crash, name):
    done = run_by_variable(f"train()\ntorch.ones(3).cos()\n{crash}")
    assert done.returncode == -signal.Signals[name]
    answer = ask("diagnose")
    assert (answer["verdict"], answer["mechanism"], answer["step"]) == ("error", "crash", 3)
    assert (answer["op"], answer["line"]) == ("aten.cos.default", FIRST_LINE + 1)
    assert name in answer["harm"]


@posix
def test_a_crash_that_the_program_handles_itself_is_told_by_the_command():
    body = "train()\ntime.sleep(1)\nctypes.string_at(0)"
    done = command("record", program(body), env=os.environ | {"PYTHONFAULTHANDLER": "1"})
    assert done.returncode == 128 + signal.SIGSEGV
    assert "The process died of a segmentation fault (SIGSEGV) at step 3." in done.stderr


@posix
def test_a_crash_inside_an_op_names_that_op():
    body = """
@torch.library.custom_op("mine::crash", mutates_args=())
def crash(x: torch.Tensor) -> torch.Tensor:
    os.abort()
crash(train().weight.detach())"""
    run_by_variable(body)
    assert ask("diagnose")["op"] == "mine.crash.default"


@pytest.mark.parametrize("way", ["sys.exit(3)", "os._exit(3)", "raise SystemExit(3)"])
def test_an_exit_status_is_an_error(way):
    done = (
        run_by_variable(f"train()\n{way}") if sys.platform == "linux" else command("record", program(f"train()\n{way}"))
    )
    assert done.returncode == 3
    assert "The program exited with status 3 at step 3." in done.stderr
    answer = ask("diagnose")
    assert (answer["verdict"], answer["mechanism"], len(answer["failures"])) == ("error", "exit_status", 1)
    assert "The last op to finish was aten.add_.Tensor" in answer["explanation"]


@pytest.mark.parametrize(("work", "verdict"), [("train()", "healthy"), ("mistake()", "error")])
@pytest.mark.parametrize("function", ["os._exit, 0", "lambda: os._exit(0)"])
def test_a_hard_exit_may_be_an_exit_function(function, work, verdict):
    assert run_by_variable(f"import atexit\natexit.register({function})\n{work}").returncode == 0
    assert ask("diagnose")["verdict"] == verdict


def test_an_exit_that_is_caught_and_an_error_that_is_handled_are_healthy():
    body = "try: sys.exit(2)\nexcept SystemExit: pass\ntry: mistake()\nexcept RuntimeError: pass"
    assert "Healthy." in run_by_variable(body).stderr


@pytest.mark.parametrize("handler", ["sys.exit(1)", "pass\nsys.exit('failed')"], ids=["inside", "after"])
def test_a_caught_error_is_the_cause_of_an_exit(handler):
    assert command("record", program(f"try: mistake()\nexcept RuntimeError: {handler}")).returncode == 1
    answer = ask("diagnose")
    assert (answer["mechanism"], answer["line"], len(answer["failures"])) == ("shape_mismatch", MISTAKE_LINE, 1)


def test_a_bad_gradient_that_the_program_exits_for_is_the_cause():
    def leave():
        model = train()
        (model(torch.ones(4)) * 0).sqrt().sum().backward()
        sys.exit(not model[0].weight.grad.isfinite().all())

    with pytest.raises(SystemExit):
        diagnosed(leave)
    assert [it["verdict"] for it in gradtape.open().diagnose()["failures"]] == ["nonfinite"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("work", "verdict"), [(lambda: train()(torch.ones(5)), "error"), (lambda: {}[0], "healthy")])
def test_the_exception_of_a_thread_counts_if_that_ran_ops(work, verdict):
    def with_thread():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        train()

    assert diagnosed(with_thread)["verdict"] == verdict


@posix
@pytest.mark.parametrize(
    ("stop", "words"),
    [
        ("signal.raise_signal(signal.SIGINT)", "Ctrl-C"),
        ("try: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: sys.exit(1)", "Ctrl-C"),
        ("signal.raise_signal(signal.SIGTERM); time.sleep(60)", "SIGTERM"),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); signal.raise_signal(signal.SIGTERM)", "SIGTERM"),
        ("time.sleep(1); signal.raise_signal(signal.SIGKILL)", "SIGKILL"),
    ],
    ids=["ctrl-c", "caught", "term", "handled", "kill"],
)
def test_a_run_that_was_stopped_says_that_first(stop, words):
    command("record", program(f"train()\n{stop}"))
    done = command("diagnose")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, f"The run was stopped by {words} at step 3.")
    assert "Healthy" not in done.stdout


def test_a_run_that_is_still_going_says_that_first():
    with gradtape.record(quiet=True):
        train()
        eventually(lambda: ask("info")["steps"] >= 5)
        assert command("diagnose").stdout.startswith("The run is still going")
    assert ask("diagnose")["coverage"]["unfinished"] is None


CHILDREN = {
    "spawn": "torch.multiprocessing.spawn(TARGET, nprocs=2)",
    "fork": "torch.multiprocessing.start_processes(TARGET, nprocs=2, start_method='fork')",
    "os.fork": "if not os.fork(): TARGET(); os._exit(0)\nos.wait()",
    "pool": "with multiprocessing.get_context('fork').Pool(1) as pool: pool.map(TARGET, [0])",
    "subprocess": "subprocess.run([sys.executable, '-c', 'import train; train.TARGET()'])",
}


@posix
@pytest.mark.parametrize("start", CHILDREN)
def test_a_child_that_trains_is_recorded_though_its_parent_runs_ops_before_and_after(start):
    done = command("record", program(f"torch.randn(3)\n{CHILDREN[start].replace('TARGET', 'ruin')}\ntrain()"))
    answer = ask("diagnose")
    assert (answer["verdict"], answer["step"], answer["line"]) == ("nonfinite", 0, NAN_LINE)
    assert done.stderr.count(answer["harm"] + " It began at") == 1
    assert_replays()


@posix
def test_a_parent_whose_first_op_comes_after_its_children_does_not_hide_them():
    command("record", program(CHILDREN["fork"].replace("TARGET", "ruin") + "\ntorch.randn(3)"))
    assert ask("diagnose")["line"] == NAN_LINE


@posix
def test_the_error_of_a_child_goes_before_the_one_that_it_causes_in_its_parent():
    assert run_by_variable("torch.randn(3)\n" + CHILDREN["fork"].replace("TARGET", "mistake")).returncode == 1
    answer = ask("diagnose")
    assert (answer["mechanism"], answer["line"]) == ("shape_mismatch", MISTAKE_LINE)


@posix
def test_a_block_records_its_children_and_leaves_the_environment_as_it_was():
    def parent():
        torch.randn(3)
        child = torch.multiprocessing.get_context("fork").Process(target=train, kwargs={"steps": 7})
        child.start()
        child.join()

    before = dict(os.environ)
    answer = diagnosed(parent)
    assert (answer["verdict"], answer["coverage"]["steps"]) == ("healthy", 7)
    assert dict(os.environ) == before


@posix
def test_workers_that_only_prepare_data_write_nothing_and_a_loader_has_no_mode():
    class Modes(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.nn.Linear(1, 1)(torch.ones(1)).detach(), torch._C._len_torch_dispatch_stack()

    def parent():
        assert [int(modes) for _, modes in torch.utils.data.DataLoader(Modes(), num_workers=1)] == [0, 0]
        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(torch.numel, [torch.ones(3)]) == [3]

    diagnosed(parent)
    assert ask("info")["attempts"] == 1


@posix
def test_the_last_op_is_the_programs_and_not_the_pinning_of_a_later_batch():
    with pytest.raises(SystemExit), gradtape.record(quiet=True), batch_held_back() as fetch:
        train()
        fetch()
        sys.exit(3)
    assert "The last op to finish was aten.add_.Tensor" in ask("diagnose")["explanation"]


def test_two_jobs_on_one_path_each_print_their_own():
    wait = "while not os.path.exists('go'): time.sleep(0.1)"
    arguments = [COMMAND, "record", program(f"train()\nprint(flush=True)\n{wait}", "good.py")]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as good:
        good.stdout.readline()
        bad = command("record", program("ruin()", "bad.py"))
        Path("go").touch()
        said = good.stderr.read()
    assert "Healthy." in said and "NaN in" not in said
    assert "NaN in the loss" in bad.stderr
    answer = ask("diagnose", "--attempt", 0)
    assert (answer["verdict"], [it["attempt"] for it in answer["failed_attempts"]]) == ("healthy", [1])
    assert "--attempt 1   NaN in the loss" in command("diagnose", "--attempt", 0).stdout
