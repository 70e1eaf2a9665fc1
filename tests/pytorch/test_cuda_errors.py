"""CUDA's errors in a PyTorch run. With no GPU, CPU tensors go a device's way, and its errors are imitated."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import gradtape
from commands import line_of
from gradtape._torch import _bridge, _statistics
from support import train

HINT = "\nCUDA kernel errors might be asynchronously reported at some other API call."
ASSERT = "CUDA error: device-side assert triggered" + HINT
ILLEGAL = "CUDA error: an illegal memory access was encountered" + HINT
CUBLAS = "CUDA error: CUBLAS_STATUS_{} when calling `cublasCreate(handle)`"


class Gpu(TorchDispatchMode):
    """Runs below the recorder. An op that fails returns as usual, and a later one reports it."""

    def __init__(self, reported, fails=lambda op: False):
        super().__init__()
        self.reported, self.fails, self.is_lost = reported, fails, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.is_lost and op == torch.ops.aten.mm.default:
            raise RuntimeError(self.reported)
        try:
            self.is_lost |= self.fails(op)
            return op(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.is_lost = True
            return op(*(arg.clamp(0, 0) if torch.is_tensor(arg) and arg.dtype == torch.long else arg for arg in args))


def diagnosed_on(gpu, loss, monkeypatch, waiting=None):
    """`waiting` is what a wait for the failed device raises. Without it, the recorder does not notice."""

    def measure(tensor, real=_statistics.by_torch):
        if gpu.is_lost:
            raise RuntimeError(waiting)
        return real(tensor)

    if waiting:
        monkeypatch.setattr(_bridge.Bridge, "reads_main_memory", False)
        monkeypatch.setattr(_statistics, "by_torch", measure)
    with gpu, pytest.raises(RuntimeError, match="CUDA"), gradtape.record(quiet=True):
        train(loss)
    trace = gradtape.open()
    assert trace.info()["complete"], trace.info()["missing"]
    return trace.diagnose()


def bad_label(model, x, step):
    return F.cross_entropy(model(x).expand(6, 3), torch.tensor([0, 1, -100, 2, 2, 3 if step == 2 else 0]))  # here


def bad_token(model, x, step):
    return model(x + F.embedding(torch.arange(6) * step, torch.ones(10, 4))).sum()  # here


def bad_position(model, x, step):
    return model(x.gather(-1, torch.full((6, 4), 1 - step))).sum()  # here


@pytest.mark.parametrize(
    ("waiting", "reported"), [(ASSERT, ASSERT), (None, ASSERT), (None, CUBLAS.format("EXECUTION_FAILED"))]
)
@pytest.mark.parametrize(
    ("loss", "op", "words"),
    [
        (bad_label, "nll_loss_forward", "target holds 3, and must be at least 0 and below 3"),
        (bad_token, "embedding", "indices holds 10, and must be at least 0 and below 10"),
        (bad_position, "gather", "index holds -1, and must be at least 0 and below 4"),
    ],
)
def test_an_assert_names_the_index_and_its_bound(loss, op, words, waiting, reported, monkeypatch):
    answer = diagnosed_on(Gpu(reported), loss, monkeypatch, waiting)
    assert [answer[key] for key in ("mechanism", "step", "op", "line")] == [
        "device_error",
        2,
        f"aten.{op}.default",
        line_of(loss),
    ]
    assert words in answer["explanation"] and "must restart" in answer["explanation"], answer["explanation"]
    assert ("innocent" in answer["explanation"]) == (waiting is None)
    assert len(answer["failures"]) == 1


def test_the_op_that_was_running_is_named_and_not_the_one_that_raised(monkeypatch):
    def loss(model, x, step):
        return model(x.cos() if step == 3 else x).sum()  # here

    gpu = Gpu(CUBLAS.format("EXECUTION_FAILED"), fails=lambda op: op == torch.ops.aten.cos.default)
    answer = diagnosed_on(gpu, loss, monkeypatch, waiting=ILLEGAL)
    assert [answer[key] for key in ("verdict", "step", "op", "line")] == ["error", 3, "aten.cos.default", line_of(loss)]
    assert all(
        words in answer["explanation"] for words in ["illegal memory access", "running this one", "must restart"]
    )
    assert answer["inputs"][0]["stats"]["rms"] > 0 and len(answer["failures"]) == 1


def test_a_kernel_that_is_no_op_can_be_the_one_that_was_running(monkeypatch):
    gpu = Gpu(CUBLAS.format("EXECUTION_FAILED"))

    def loss(model, x, step):
        x = torch.empty_like(x) if step == 3 else x
        gpu.is_lost = step == 3 and x.data_ptr() > 0  # here
        return model(x).sum()

    answer = diagnosed_on(gpu, loss, monkeypatch, waiting=ILLEGAL)
    assert [answer[key] for key in ("step", "op", "line")] == [3, None, line_of(loss)], answer


def test_a_status_with_no_fault_behind_it_gets_its_usual_cause(monkeypatch):
    gpu = Gpu(CUBLAS.format("ALLOC_FAILED"), fails=lambda op: True)
    answer = diagnosed_on(gpu, None, monkeypatch)
    assert answer["op"] == "aten.mm.default" and "workspace" in answer["explanation"], answer
    assert "restart" not in answer["explanation"]


@pytest.mark.parametrize(
    ("reported", "words"),
    [
        ("CUDA error: invalid configuration argument" + HINT, "65,535"),
        ("CUDA error: operation not permitted when stream is capturing" + HINT, "CUDA graph"),
        ("cuDNN Frontend error: No valid execution plans built for CUDA.", "no kernel for these sizes"),
    ],
)
def test_a_call_that_cuda_refuses_at_once_is_itself_the_cause(reported, words, monkeypatch):
    answer = diagnosed_on(Gpu(reported), bad_token, monkeypatch)
    assert answer["op"] == "aten.mm.default" and words in answer["explanation"], answer
    assert "late" not in answer["explanation"] and "restart" not in answer["explanation"]
