"""Streams, captures, threads and forks, on the stand-in driver, which refuses what NVIDIA's would."""

import signal
from pathlib import Path

import pytest

import gradtape
from commands import ask, script
from devices import on_stand_in

TRAINING = """
import os, threading, torch, gradtape, stand_in
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), fused=True)

def step(x=torch.ones(2, 4)):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


def recorded(text, **settings):
    """The lines of the driver's log."""
    done = on_stand_in("--record", script(TRAINING + text), lag=100_000, log="calls.log", **settings)
    info = ask("info")
    assert (done.stderr, info["complete"], info["notes"]) == ("", True, []), done.stderr
    return Path("calls.log").read_text().splitlines()


def results_of(name):
    return [op.outputs[0].stats for op in gradtape.open().ops() if name in op.name]


@pytest.mark.parametrize("warm_up", ["step()", "pass"])
def test_a_step_is_captured_as_it_is_unrecorded(warm_up):
    log = recorded(f"""
{warm_up}
optimizer.found_inf = torch.zeros(())
with stand_in.capture():
    step()
    model.weight.detach().cos()
model.weight.detach().cos()
""")
    assert "captured" not in log and [stats is None for stats in results_of("cos")] == [True, False]
    assert ask("diagnose")["verdict"] == "healthy"


def test_a_wait_leaves_another_threads_capture_alone():
    recorded("""
side, begun, trained = stand_in.Stream(), threading.Event(), threading.Event()
with stand_in.stream(side):
    torch.ones(3).cos()

def capture():
    with stand_in.capture(side):
        begun.set()
        trained.wait(60)

(thread := threading.Thread(target=capture)).start()
begun.wait(60)
step(), step()
trained.set()
thread.join()
""")
    assert results_of("cos")[0].max == pytest.approx(0.5403, abs=1e-4)


def test_many_streams_come_and_go_with_one_load_of_the_kernels():
    log = recorded("""
for number in range(50):
    with stand_in.stream(side := stand_in.Stream()):
        torch.full([3], float(number)).neg()
    side.destroy()
""")
    assert [stats.max for stats in results_of("neg")] == [-number for number in range(50)] and log.count("load") == 1


def test_a_thread_with_no_context_is_measured():
    recorded("(thread := threading.Thread(target=lambda: torch.ones(3).neg())).start(); thread.join()")
    assert results_of("neg")[0].max == -1


def test_the_kernels_are_loaded_before_the_first_op_with_a_tensor_of_the_device():
    text = """
        import pathlib, torch, gradtape
        @torch.library.custom_op("mine::collective", mutates_args=[])
        def collective(x: torch.Tensor) -> None:
            print(pathlib.Path("calls.log").read_text().count("load"))
        x = torch.ones(3)
        with gradtape.record(quiet=True):
            collective(x)
    """
    assert on_stand_in(script(text), log="calls.log").stdout == "1\n"


def test_a_fork_shares_no_pinned_memory():
    recorded("""
step()
os.waitpid(os.fork() or os._exit(0), 0)
step()
""")
    assert ask("info")["steps"] == 2


def test_ops_share_their_launches():
    def launches(body):
        log = recorded(
            f"tensors = [torch.ones(3) for _ in range(400)]\nstand_in.driver.cuStreamSynchronize(None)\n{body}"
        )
        Path("calls.log").unlink()
        return sum(line.startswith(("launch", "upload", "download")) for line in log)

    none = launches("")
    assert launches("torch.aminmax(tensors[0])") - none == 1
    assert launches("torch._foreach_neg_(tensors)") - none == 3


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        ("(side := stand_in.Stream()).destroy(); side.synchronize()", "after it was destroyed"),
        ("page = (c_char * 4096)(); stand_in.driver.cuMemHostRegister_v2(page, 4096, 0); os.fork()", "a fork shares"),
    ],
)
def test_the_stand_in_stops_what_the_driver_would_not_notice(misuse, words):
    program = script(f"import os, stand_in; from ctypes import c_char; {misuse}")
    assert words in on_stand_in(program, status=-signal.SIGABRT).stderr


def test_the_stand_in_notices_a_read_during_a_capture():
    program = script("import torch, stand_in\nwith stand_in.capture(): bool(torch.ones(1))")
    assert "when stream is capturing" in on_stand_in(program, status=1).stderr
