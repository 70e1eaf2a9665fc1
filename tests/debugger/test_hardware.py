"""Code or hardware, on PyTorch and through the command. `debugger/tests/hardware` has the engine's bit flips."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import gradtape
from commands import ask, command, line_of, recorded, script
from devices import fake_cuda
from gradtape._torch import _alternatives
from support import small_model, train

aten = torch.ops.aten


class Flips(TorchDispatchMode):
    """Runs below the recorder, and flips a bit of the first element in some of an op's results."""

    def __init__(self, op, calls, bit):
        super().__init__()
        self.op, self.calls, self.bit, self.seen = op, calls, bit, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op == self.op:
            if self.seen in self.calls:
                bit = self.bit(self.seen) if callable(self.bit) else self.bit
                result.view(-1).view(torch.int32)[0] ^= torch.ones((), dtype=torch.int32) << bit
            self.seen += 1
        return result


def repeated(*flags, **options):
    return ask("replay", "run.tape", "--repeat", 2, *flags, **options)


def with_a_cosine(model, x, step):
    waves = x.cos()  # here
    return (model(x) * waves.square()).sum()


def test_a_huge_value_that_no_cosine_gives_is_not_the_programs_overflow():
    with Flips(aten.cos.default, [3], bit=30):
        answer = recorded(lambda: train(with_a_cosine)).diagnose()
    place = ["impossible_output", "aten.cos.default", 3, line_of(with_a_cosine)]
    assert [answer[key] for key in ("mechanism", "op", "step", "line")] == place
    assert "not at fault" in answer["explanation"] and "--repeat" in answer["advice"]
    answer = repeated()
    assert (answer["verdict"], answer["suspect"]["op"], answer["reproduced"]) == ("transient", place[1], False)


def test_a_negative_square_is_not_the_fault_of_the_root_that_takes_it():
    with Flips(aten.pow.Tensor_Scalar, [2], bit=31):
        answer = recorded(lambda: train(lambda model, x, step: model(x.square().sqrt()).sum())).diagnose()
    assert (answer["mechanism"], answer["op"], answer["step"]) == ("impossible_output", "aten.pow.Tensor_Scalar", 2)


def test_a_small_difference_alone_is_never_called_a_fault_on_pytorch():
    with Flips(aten.tanh.default, [0], bit=0):
        recorded(train)
    answer = repeated("--step", 0)
    assert (answer["verdict"], answer["suspect"]["op"]) == ("undetermined", "aten.tanh.default")


def test_a_recheck_catches_it_and_then_it_is():
    with Flips(aten.cos.default, [6], bit=0):
        answer = recorded(lambda: train(with_a_cosine), recheck=1).diagnose()
    place = ["corrupt", "aten.cos.default", 3, line_of(with_a_cosine)]
    assert [answer[key] for key in ("verdict", "op", "step", "line")] == place and "odd one" in answer["explanation"]
    answer = repeated()
    assert (answer["verdict"], answer["step"], answer["suspect"]["op"]) == ("transient", 3, place[1])


def test_a_recheck_leaves_a_noisy_kernel_alone():
    with Flips(aten.cos.default, range(100), bit=lambda call: call % 5):
        answer = recorded(lambda: train(with_a_cosine), recheck=1).diagnose()
    assert answer["verdict"] == "healthy" and "no longer rechecked" in answer["notes"][0]


def test_rechecking_changes_nothing_and_runs_its_share():
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), small_model())
        train(model=model, optimizer=torch.optim.Adam)
        [torch.ones(1).cos() for _ in range(1000)]

    for name, share, runs in [("a.tape", 0, [1000]), ("b.tape", 1, [2000]), ("c.tape", 0.1, range(1030, 1200))]:
        with Flips(aten.cos.default, [], bit=0) as counter, gradtape.record(name, quiet=True, recheck=share):
            program()
        assert counter.seen in runs
    assert ask("diff", "a.tape", "b.tape")["identical"] and ask("diagnose", "b.tape")["verdict"] == "healthy"
    with pytest.raises(ValueError, match="from 0 to 1"), gradtape.record(recheck=2):
        pass


def test_rechecking_leaves_a_diagnosis_as_it_is():
    answers = []
    for share in (0, 0.5):
        torch.manual_seed(0)
        with gradtape.record(quiet=True, recheck=share):
            (small_model()(torch.ones(3, 4)) * 0).sqrt().sum().backward()
        answers.append([gradtape.open().diagnose().get(key) for key in ("verdict", "explanation", "library")])
    assert answers[0] == answers[1] and answers[0][0] == "nonfinite"


def test_a_failure_that_every_kernel_gives_is_the_programs():
    def loss(model, x, step):
        heads = x.view(1, 1, 6, 4)
        return (model(scaled_dot_product_attention(heads, heads, heads)) - 100 * (step == 2) + 10).sqrt().sum()

    recorded(lambda: train(loss))
    answer = repeated()
    assert (answer["verdict"], answer["suspect"]["op"]) == ("program", "aten.sqrt.default")
    assert [run["alternative"] for run in answer["runs"]] == [None, None, "the math attention back end", "oneDNN off"]
    assert all(run["reproduced"] for run in answer["runs"])


def test_an_attention_kernel_that_alone_overflows_is_named_with_its_switch():
    # The fused kernel scales after its product, and the plain one before.
    def loss(model, x, step):
        large = (x * (1e20 if step == 2 else 1)).view(1, 1, 6, 4)
        values = model[0](x)[:, :4].view(1, 1, 6, 4)
        return scaled_dot_product_attention(large, large, values, scale=1e-8).sum()

    assert recorded(lambda: train(loss)).diagnose()["verdict"] == "nonfinite"
    answer = repeated()
    assert answer["verdict"] == "kernel" and "scaled_dot_product" in answer["suspect"]["op"], answer
    with eval(answer["switch"].removeprefix("with ").removesuffix(":")):
        assert recorded(lambda: train(loss)).diagnose()["verdict"] == "healthy"


BAD_CONVOLUTION = """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Bad(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            is_bad = op == torch.ops.aten.convolution.default and torch.backends.mkldnn.enabled
            return result * torch.nan if is_bad else result

    mode = Bad().__enter__()
"""


def test_a_library_that_alone_fails_is_named_with_its_switch():
    names = {}
    exec(open(script(BAD_CONVOLUTION, "bad_library.py")).read(), names)  # noqa: SIM115
    try:
        recorded(lambda: train(lambda model, x, step: model(x[None]).sum(), model=nn.Conv1d(6, 2, 3)))
    finally:
        names["mode"].__exit__(None, None, None)
    answer = repeated("--import", "bad_library.py")
    assert (answer["verdict"], answer["switch"]) == ("kernel", "torch.backends.mkldnn.enabled = False"), answer


class BothWays(TorchDispatchMode):
    """Holds each plain formula against the fused kernel that it stands in for."""

    def __init__(self, plain):
        super().__init__()
        self.plain, self.calls = plain, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if formula := _alternatives.formula_for(str(op), self.plain):
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
            self.calls.append((formula, given, [it.clone() for it in result if it is not None]))
        return result


@pytest.mark.parametrize("plain", ["attention", "onednn"])
def test_the_plain_formulas_agree_with_the_fused_kernels(plain):
    x = torch.randn(2, 3, 5, 4, requires_grad=True)
    with BothWays(plain) as mode:
        attended = scaled_dot_product_attention(x, x.cos(), x.sin(), torch.randn(5, 5), scale=0.3)
        attended = scaled_dot_product_attention(attended, x[:, :1], x[:, 1:2], is_causal=True, enable_gqa=True)
        outputs, (_, cell) = nn.LSTM(4, 6, bidirectional=True, batch_first=True)(attended[0])
        (outputs.square().sum() + cell.sum()).backward()
    if plain == "onednn" and not mode.calls:
        pytest.skip("this build of PyTorch runs no LSTM on oneDNN")
    assert len(mode.calls) == 4
    for formula, given, results in mode.calls:
        for own, fused in zip(formula(given), results, strict=False):
            torch.testing.assert_close(own, fused, atol=1e-5, rtol=1e-4)


TINY = "train", "gru", "--steps", 2, "--width", 4, "--length", 2, "--batch", 2, "--record", "run.tape"


def test_the_command_gives_the_engines_verdicts():
    assert command(*TINY, "--recheck", 1).returncode == 0
    done = command("replay", "--repeat", 3)
    assert done.returncode == 0 and done.stdout.startswith("No fault.") and "in 3 runs" in done.stdout
    command(*TINY, "--lr", "1e39")
    assert repeated()["verdict"] == "program"


def test_each_device_of_a_list_takes_part_and_so_does_the_cpu():
    assert command(*TINY).returncode == 0
    answer = repeated("--device", "cuda:0,cuda:1", env=fake_cuda(devices=2))
    assert answer["verdict"] == "no_fault"
    assert [run["device"] for run in answer["runs"]] == ["cuda:0"] * 2 + ["cuda:1"] * 2 + ["cpu"] * 2


def test_no_sound_op_is_called_impossible(request):
    """Each formula and its derivative, on values up to the end of the dtype's range and then past it."""
    F = torch.nn.functional
    rows = torch.tensor([0, 0, 0, 1])
    formulas = [
        *(torch.tanh, torch.sigmoid, torch.sin, torch.erf, torch.relu, torch.reciprocal, torch.sum, torch.mean),
        *(F.gelu, F.silu, F.hardtanh, F.hardsigmoid, F.leaky_relu, torch.linalg.vector_norm),
        lambda x: (x + 1e-3).log() + (x.square() + -7).sqrt() + x.exp().log(),
        lambda x: x.softmax(0),
        lambda x: x.softmax(0, dtype=torch.float16),
        lambda x: x.log_softmax(0),
        lambda x: x.cumsum(0),
        lambda x: x @ x - x,
        lambda x: x / x.abs().T / 1e-3,
        lambda x: x.addcdiv(x, x.abs(), value=9).addcmul(x, x),
        lambda x: x.lerp(-x, 3.0),
        lambda x: x.half().to(x.dtype),
        lambda x: x.index_put([rows], x, accumulate=True) + x.index_add(0, rows, x),
        lambda x: F.embedding(rows, x),
        lambda x: F.cross_entropy(x, rows, weight=x[0].detach().abs()),
        lambda x: F.conv1d(x[None], x[..., None]),
        lambda x: F.max_pool2d(x[None], 2) + F.avg_pool2d(x[None], 2),
        lambda x: torch.native_dropout(x, 0.9, True)[0],
    ]
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    cases = list(itertools.product(formulas, dtypes, [-1, -0.5, 0.3, 0.5, 0.98]))
    failures = 0
    for number, (formula, dtype, power) in enumerate(cases[:: 1 if request.config.getoption("--full") else 4]):
        for in_backward in (False, True):
            with gradtape.record(f"{number}.tape", quiet=True):
                x = (torch.rand(4, 4) * 2 - 1).mul(torch.finfo(dtype).max ** power).to(dtype).requires_grad_()
                result = formula(x)
                if in_backward:
                    (result,) = torch.autograd.grad(
                        result, x, torch.full_like(result, torch.finfo(result.dtype).max ** 0.5)
                    )
                (result * result * result * result).sum().item()
            answer = gradtape.open(f"{number}.tape").diagnose()
            assert answer.get("mechanism") != "impossible_output", (answer["op"], answer["inputs"], answer["output"])
            failures += answer["verdict"] == "nonfinite"
    assert failures > number / 2
