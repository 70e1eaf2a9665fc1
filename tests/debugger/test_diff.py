"""Where two runs part."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import gradtape
from commands import TESTS, ask, command, line_of
from support import read_ahead, small_model, train


def diff_of(program, a, b, *flags):
    for name, setting in [("a.tape", a), ("b.tape", b)]:
        shutil.rmtree(name, ignore_errors=True)
        torch.manual_seed(0)
        with gradtape.record(name, quiet=True):
            program(setting)
    return ask("diff", "a.tape", "b.tape", *flags)


def summary(answer):
    return answer["kind"], answer["step"], answer["op"] and answer["op"].split(".")[1], answer["line"]


def test_a_run_is_identical_to_its_repeat_and_two_attempts_need_one_path():
    for _ in range(2):
        torch.manual_seed(0)
        with gradtape.record(quiet=True):
            train()
    done, answer = command("diff", "run.tape"), ask("diff", "run.tape")
    assert done.returncode == 0 and done.stdout.startswith("Identical.") and "--attempt 0" in done.stdout
    assert answer["identical"] and answer["agreed"] > 100 and answer["unpaired"] == [0, 0] and "op" not in answer
    with gradtape.record(quiet=True):
        train()
    assert command("diff", "run.tape").returncode == 1
    assert ask("diff", "run.tape", "run.tape", "--attempts", 0, 1)["identical"]


def other_data(is_other):
    def loss(model, x, step):
        return model(x + torch.tensor([0.0, 0, 0, is_other and step == 3])).sum()  # here

    train(loss)


def other_rows(is_other):
    rows = torch.randn(40, 4)

    def loss(model, x, step):
        return model(rows[step + (is_other and step == 3) :][:6].cos()).sum()  # here

    train(loss)


def other_seed(is_other):
    def loss(model, x, step):
        torch.manual_seed(is_other and step == 3)
        return model(x + torch.rand(4)).sum()  # here

    train(loss)


def other_argument(is_other):
    def loss(model, x, step):
        return model(x.clamp(max=0.5 if is_other and step == 3 else 1.0)).sum()  # here

    train(loss)


def other_op(is_other):
    def loss(model, x, step):
        return model((torch.sin if is_other and step == 3 else torch.cos)(x)).sum()  # here

    train(loss)


def extra_op_in_place(is_other):
    def loss(model, x, step):
        if not is_other and step == 3:
            x.abs_()  # here
        return model(x).sum()

    train(loss)


@pytest.mark.parametrize(
    ("program", "kind", "op", "words"),
    [
        (other_data, "input", None, "Different data came in"),
        (other_rows, "input", "cos", "begins at element 12 in A, and at 16 in B"),
        (other_seed, "random", "rand", "different random numbers"),
        (other_argument, "argument", "clamp", "max is 1.0 in A, and 0.5 in B"),
        (other_op, "op", "cos", "from aten.cos.default, and B from aten.sin.default"),
        (extra_op_in_place, "op", "abs_", "from aten.abs_.default, and B from aten.randn"),
    ],
)
def test_the_cause_is_named(program, kind, op, words):
    answer = diff_of(program, False, True)
    assert not answer["identical"] and summary(answer) == (kind, 3, op, line_of(program)), answer
    assert words in answer["explanation"]


def from_workers(rows):
    return DataLoader(rows, 6, num_workers=2, collate_fn=torch.tensor)


def on_a_thread(work, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


def from_a_thread(rows):
    return (on_a_thread(lambda at: torch.tensor(rows[at : at + 6]).mul(2), at) for at in range(0, len(rows), 6))


@pytest.mark.parametrize("source", [from_workers, from_a_thread])
@pytest.mark.parametrize("value", [5, -1, 7], ids=["the same", "another", "another that is cut off"])
def test_batches_are_compared_where_they_are_used_whenever_they_came(source, value):
    def program(is_other):
        rows = [[row / 100, 0.1, 0.2, 0.3] for row in range(96)]
        rows[31][0] = value if is_other else 5
        batches = read_ahead(source(rows), 3 if is_other else 0)
        train(lambda model, x, step: model(next(batches).clamp(max=3)).sum(), steps=10)
        if is_other:
            next(batches)

    answer = diff_of(program, False, True)
    assert answer["unpaired"] == [0, 0], answer
    if value == 5:
        assert answer["identical"], answer
    else:
        assert answer["kind"] == "input" and "Different data came in" in answer["explanation"], answer


@pytest.mark.parametrize("source", ["weight", "result"])
def test_what_a_thread_computes_from_the_model_is_compared(source):
    def program(share):
        def loss(model, x, step):
            result = model(x)
            read = model[0].weight.detach() if source == "weight" else result.detach().abs()
            on_a_thread(lambda: read.cos().mul(share))  # here
            return result.sum()

        train(loss)

    assert summary(diff_of(program, 0.1, 0.9)) == ("argument", 0, "mul", line_of(program))


class Nudge(TorchDispatchMode):
    """Runs below the recorder, as another kernel would."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result * (1 + self.share) if op == torch.ops.aten.tanh.default else result


def test_equal_inputs_with_other_outputs_and_the_tolerance_for_them():
    for name, share in [("a.tape", 0), ("near.tape", 1e-6), ("far.tape", 1e-2)]:
        torch.manual_seed(0)
        with Nudge(share), gradtape.record(name, quiet=True):
            train()
    exact = ask("diff", "a.tape", "near.tape")
    assert (exact["result"], exact["kind"], exact["op"], exact["module"]) == (
        "different",
        "output",
        "aten.tanh.default",
        "1",
    )
    for other, tolerance, code in [("near", "auto", 0), ("far", "auto", 1), ("far", "0.3", 0), ("near", "1e-8", 1)]:
        flags = "diff", "a.tape", f"{other}.tape", "--tolerance", tolerance
        answer = ask(*flags)
        assert command(*flags).returncode == code and answer["result"] == ["close", "different"][code]
        assert not answer["identical"] and answer["op"] == "aten.tanh.default"


def test_ops_that_change_nothing_do_not_hide_a_later_difference():
    def program(setting):
        def loss(model, x, step):
            result = model(x).mean()
            if setting != "plain":
                (x * 2).mean().item()  # logs
            return result * (2 if setting == "broken" and step == 3 else 1)  # here

        train(loss)

    assert summary(diff_of(program, "plain", "broken")) == ("argument", 3, "mul", line_of(program))
    answer = diff_of(program, "plain", "logging")
    assert summary(answer) == ("op", 0, "mul", line_of(program, "# logs")) and answer["unpaired"] == [0, 10]
    assert "changed no result" in answer["notes"][0]


@pytest.mark.parametrize("way", ["foreach", "fused"])
def test_an_optimizer_over_lists_is_not_paired_with_one_over_single_tensors(way):
    def program(setting):
        is_on, rate = setting
        train(optimizer=lambda parameters: torch.optim.AdamW(parameters, rate, **{way: is_on}))

    assert diff_of(program, (False, 0.01), (True, 0.01), "--tolerance", "auto")["result"] == "close"
    for rate in (0.01, 0.1):
        answer = diff_of(program, (False, 0.01), (True, rate))
        assert (answer["kind"], answer["phase"]) == ("op", "optimizer"), answer


def test_a_longer_run_and_another_environment():
    def program(steps):
        torch.backends.mkldnn.enabled = steps == 3
        train(steps=steps)

    answer = diff_of(program, 5, 3)
    assert (answer["kind"], answer["step"], answer["b"]) == ("end", 3, None)
    assert answer["environment"] == [{"name": "setting.mkldnn.enabled", "a": "False", "b": "True"}]


def test_a_step_longer_than_the_window_stays_aligned():
    def program(is_other):
        x = torch.ones(2)
        for turn in range(35_000):
            x.neg_()
            if is_other and turn % 5000 == 0:
                x.sum()
        x.add(is_other)  # here

    answer = diff_of(program, 0, 1)
    assert summary(answer) == ("argument", 0, "add", line_of(program))
    assert (answer["agreed"], answer["unpaired"]) == (35_001, [0, 7])


@pytest.mark.parametrize("scaled", [False, True])
def test_half_precision_is_close_to_single_until_it_overflows(scaled):
    def program(is_half, overflows_at=None):
        model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=scaled and is_half)
        for step in range(4):
            with torch.autocast("cpu", torch.float16) if is_half else contextlib.nullcontext():
                logits = model(torch.randn(8, 4))
                (logits * (1e6 if step == overflows_at else 1)).sum()  # here
                loss = F.cross_entropy(logits, torch.arange(8) % 3)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    answer = diff_of(program, False, True, "--tolerance", "auto")
    assert answer["result"] == "close" and answer["agreed"] > 80 and answer["unpaired"][1] > 20, answer
    assert summary(ask("diff", "a.tape", "b.tape"))[:3] == ("op", 0, "_to_copy")
    answer = diff_of(lambda is_half: program(is_half, 2), False, True, "--tolerance", "auto")
    assert summary(answer) == ("output", 2, "mul", line_of(program)), answer
    assert (answer["a"]["tensor"]["dtype"], answer["b"]["tensor"]["dtype"]) == ("f32", "f16")


def test_create_graph_parts_at_the_gradient_with_another_formula():
    case = TESTS / "cases/nan/create_graph_half.py"
    command("record", "-q", "-o", "second.tape", case)
    command("record", "-q", "-o", "first.tape", case, "--first-order")
    for a, b, side in [("first.tape", "second.tape", "a"), ("second.tape", "first.tape", "b")]:
        answer = ask("diff", a, b)
        place = [answer[key] for key in ("identical", "kind", "step", "phase", "line", "module")]
        assert place == [False, "formula", 0, "backward", 28, "norm"]
        assert answer[side]["op"] == "aten.native_group_norm_backward.default"
        assert "gradient of aten.native_group_norm.default by different formulas" in answer["explanation"]
        assert [fact["name"] for fact in answer["environment"]] == ["command"]


def test_the_engines_runs_are_compared_too():
    for name, rate in [("a.tape", 0.01), ("same.tape", 0.01), ("b.tape", 0.02)]:
        assert command("train", "gru", "--steps", 2, "--lr", rate, "--record", name).returncode == 0
    assert ask("diff", "a.tape", "same.tape")["identical"]
    answer = ask("diff", "a.tape", "b.tape")
    assert (answer["kind"], answer["step"], answer["phase"]) == ("argument", 0, "optimizer")


def test_what_cannot_be_compared_is_refused():
    with gradtape.record(quiet=True):
        small_model()
    for flags, words in [
        (["run.tape"], "only one attempt"),
        (["run.tape", "none.tape"], "no trace"),
        (["run.tape", "run.tape", "--tolerance", "2"], "give auto"),
    ]:
        done = command("diff", *flags)
        assert done.returncode == 2 and words in done.stderr
