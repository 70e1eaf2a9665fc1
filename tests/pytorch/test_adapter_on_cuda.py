"""The adapter's way for CUDA tensors: CPU tensors go down it, through the shipped PTX on the stand-in driver."""

import re
import zipfile
from pathlib import Path

import pytest

import gradtape
from commands import TESTS, ask, command, python, script
from devices import on_stand_in
from support import assert_replays

pytestmark = pytest.mark.usefixtures("warm")

PROGRAM = """
    import sys, torch, gradtape
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Dropout(0.1), nn.Linear(8, 6))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    mask = torch.full((8, 8), -torch.inf).triu(1)
    for step in range(6):
        scores = (model(torch.randn(6, 4)) + mask[:6, :6]).softmax(-1)
        loss = (scores[:, 0] * (step != int(sys.argv[1]))).mean().sqrt()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def story():
    """All that the trace says of each op, but for the last digits of mean and RMS."""
    exact = [(op, out.stats) for op in gradtape.open().ops() for out in op.outputs]
    return [(op.name, op.step, op.line, stats and (stats.digest, stats.nan, stats.max)) for op, stats in exact]


def waits():
    count = Path("calls.log").read_text().splitlines().count("wait")
    Path("calls.log").unlink()
    return count


@pytest.mark.parametrize("lag", [5, 100_000])
def test_a_late_recording_is_the_same_as_one_in_step(lag):
    def answer():
        found = ask("diagnose")
        return [found[key] for key in ("verdict", "step", "op", "line", "harm")], story()

    assert command("record", script(PROGRAM), 4).returncode == 0
    expected = answer()
    assert expected[0][:3] == ["nonfinite", 4, "aten.div.Tensor"]
    assert on_stand_in("--record", "train.py", "4", lag=lag).stderr == ""
    assert answer() == expected
    assert_replays()


def test_a_step_waits_once_unless_asked_to_wait_for_each_op():
    def waits_in(steps, env=()):
        # Adam reads its step counter, which is in main memory in a real run, but on the device here.
        text = PROGRAM.replace("range(6)", f"range({steps})").replace("Adam", "RMSprop")
        on_stand_in("--record", script(text), "-1", env=env, log="calls.log")
        return waits()

    assert waits_in(6) - waits_in(3) == 3
    assert waits_in(3, {"CUDA_LAUNCH_BLOCKING": "1"}) > gradtape.open().info()["ops"] / 2


@pytest.mark.parametrize(
    "step",
    [
        "(model.used(x).sum() + 0 * model.unused(x).sum()).backward(); optimizer.step(); optimizer.zero_grad()",
        "with torch.no_grad(): model(x)",
    ],
    ids=["a gradient that is always zero", "inference with a cache"],
)
def test_a_sound_step_of_a_large_model_waits_once(step):
    text = f"""
        import sys, torch
        from torch import nn

        class Model(nn.Module):
            def forward(self, x):
                self.cache[0] = x
                return self.used(x).tanh().tanh()

        model, x = Model(), torch.ones(4)
        model.used, model.unused = nn.Linear(4, 4), nn.Linear(4, 4)
        model.large = nn.Parameter(torch.empty(7_000_000), requires_grad=False)
        model.register_buffer("cache", torch.empty(100_000, 4))
        optimizer = torch.optim.RMSprop([it for it in model.parameters() if it.requires_grad], foreach=True)
        for _ in range(int(sys.argv[1])):
            {step}
    """

    def waits_in(steps):
        on_stand_in("--record", script(text), steps, log="calls.log")
        return waits()

    assert waits_in("7") - waits_in("4") == 3


def test_a_failure_replays_with_a_wait_after_each_op():
    on_stand_in("--record", script(PROGRAM), "4", env={"CUDA_LAUNCH_BLOCKING": "1"})
    assert_replays()
    assert_replays("--step", "0", reproduced=None)


def test_an_op_that_only_a_gpu_has_is_skipped_by_pytorch_on_the_cpu():
    on_stand_in("--record", script(PROGRAM.replace("affine=False", "affine=True")), "4")
    answer = ask("replay", "--backend", "torch")
    assert answer["result"] == "partial" and "no aten.cudnn_batch_norm.default" in str(answer["notes"]), answer


# Once the program has met the fault, any question to CUDA may raise it, and a random op begins with one.
@pytest.mark.parametrize("ending", ["pass", "stand_in.meet_any_fault()", "stand_in.meet_any_fault(); x.normal_()"])
def test_a_fault_is_at_the_first_op_whose_statistics_never_came(ending):
    text = """
        import torch, stand_in
        x = torch.ones(5)
        for number in range(30):
            x = x.cos() if number == 20 else x + 1
    """
    program = script(text)
    on_stand_in("--record", program, log="calls.log")
    launches = len(re.findall("^launch", Path("calls.log").read_text(), re.MULTILINE))
    program = script(f"{text}    {ending}")
    assert on_stand_in("--record", program, fault=f"700@{launches - 9}", lag=100_000).stderr == ""
    answer = ask("diagnose")
    assert [answer[key] for key in ("verdict", "mechanism", "op")] == ["error", "device_error", "aten.cos.default"]
    assert "illegal memory access" in answer["explanation"] and "must restart" in answer["explanation"]
    assert answer["inputs"][0]["stats"]["max"] == 21 and ask("info")["complete"]


@pytest.mark.parametrize(
    ("settings", "words"), [({"flip": "0@1"}, "disagree with the CPU"), ({"init_error": 803}, "restart the machine")]
)
def test_kernels_that_fail_the_check_give_way_to_pytorch(settings, words):
    said = on_stand_in("--record", script(PROGRAM), "1", **settings).stderr
    assert words in said and said.count("PyTorch's own ops") == 1, said
    answer = ask("diagnose")
    assert (answer["step"], answer["op"]) == (1, "aten.div.Tensor") and words in answer["notes"][0]


def test_the_script_for_a_real_gpu_runs():
    # The stand-in has no graphs or allocator of PyTorch's, and test_gpu.py runs the engine's part.
    checks, small = TESTS.parent / "gpu/checks/adapter.py", ["--device=cpu", "--width=4"]
    assert "same op" in python(checks, "a_leak", *small).stdout
    for name, words in [("statistics", "digests"), ("a_nan", "reproduced"), ("recording_speed", "same weights")]:
        assert words in on_stand_in(checks, name, *small).stdout


def test_the_script_for_a_real_gpu_refuses_a_mistyped_name():
    done = python(TESTS.parent / "gpu/check_pytorch.py", "lstm", "lsmt")
    assert done.returncode == 2 and "no check has 'lsmt'" in done.stderr, done.stderr


@pytest.mark.skipif("sys.platform == 'win32'", reason="sends a POSIX signal")
def test_ctrl_c_ends_the_checks_for_a_real_gpu_and_keeps_their_report():
    program = script(f"""
        import sys, torch
        sys.path.insert(0, {str(TESTS.parent / "gpu")!r})
        import check_pytorch

        interrupts = "import os, signal, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(600)"
        check_pytorch.jobs = lambda: [check_pytorch.Job("slow/one", ["-c", interrupts])]
        torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda: "no GPU"
        sys.exit(check_pytorch.main())
    """)
    assert python(program).returncode == 1
    assert b"it was interrupted" in zipfile.ZipFile("gpu-check.zip").read("report.txt")


def test_bad_elements_are_placed_though_their_tensor_is_long_gone():
    script("""
        import torch
        model = torch.nn.Linear(700, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            x = torch.ones(7, 700)
            x[5, 60::600] = 1 - 4 * (step == 2)
            y = x.sqrt()
            loss = model(y + 1).mean()
            x.zero_(), y.zero_()
            loss.backward()
            optimizer.step()
    """)
    on_stand_in("--record", "train.py", lag=100_000)
    answer = ask("diagnose")
    assert (answer["op"], answer["elements"]) == ("aten.sqrt.default", [[5, 60], [5, 660]])
    assert "-3" in answer["explanation"]


def test_a_nan_from_an_extension_is_blamed_on_the_extension():
    script("""
        import ctypes, math, torch
        model = torch.nn.Linear(50, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            x = torch.ones(2, 50)
            if step == 2:
                ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(x) + 28).value = math.nan
            loss = model(x * 2).mean()
            x.zero_()
            loss.backward()
            optimizer.step()
    """)
    on_stand_in("--record", "train.py", lag=100_000)
    answer = ask("diagnose")
    assert (answer["step"], answer["op"], answer["mechanism"]) == (2, None, "opaque")
