"""Code under torch.compile: watched from outside, and run again op by op when it matters.

Inductor takes seconds for each graph, so what does not depend on it is tested on the `aot_eager` backend.
"""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradtape
import ranks
from commands import (
    ask,
    assert_close_on_engine,
    assert_report_reproduces,
    command,
    diagnosed,
    line_of,
    recorded,
    script,
)
from corpus import cases_in
from gradtape._torch import _memory
from support import train

quickly = functools.partial(torch.compile, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def assert_blames(answer, function, op, step=3, phase="forward"):
    found = [answer.get(key) for key in ("step", "phase", "op", "line")]
    assert found == [step, phase, f"aten.{op}", line_of(function)], json.dumps(answer)[:3000]
    assert len(answer["failures"]) == 1 and answer["notes"] == []


def off_at(step):
    """0 at step 3."""
    return torch.tensor(float(step != 3))


@pytest.mark.parametrize("case", cases_in("compiled"), ids=lambda case: case.name)
def test_case(case, warm):
    case.put_in(Path())
    done = command(*case.command)
    assert (done.returncode != 0) == case.raises and "Exception ignored" not in done.stderr, done.stderr
    answer = ask("diagnose")
    assert case.mistakes_in(answer) == [] and len(answer["failures"]) == 1, answer
    assert_close_on_engine()
    assert_report_reproduces()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.dropout = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout()

    def forward(self, x, scale):
        return (self.dropout(self.norm(self.inner(x))).square().sum(1) * scale).sqrt()  # here


def model_with_a_block():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block()])

        def forward(self, x, scale):
            return self.blocks[0](x, scale).mean()

    return Model()


@pytest.mark.parametrize("seed", [None, 1], ids=["on time", "late"])
def test_a_model_with_dropout_is_explained_and_replays(seed, monkeypatch):
    if seed:
        monkeypatch.setenv("GRADTAPE_TEST_DELAY", str(seed))
    model = torch.compile(model_with_a_block())
    trace = recorded(lambda: train(lambda model, x, step: model(x, off_at(step)), model=model))
    answer = trace.diagnose()
    assert_blames(answer, Block.forward, "div.Tensor", phase="backward")
    assert answer["module"] == "blocks.0" and "derivative of sqrt" in answer["explanation"]
    assert "blocks.0.inner.weight" in answer["harm"]
    assert_close_on_engine()
    assert_close_on_engine("--step", 0, reproduced=None)
    # The ops gave the compiled code's loss, so they had its mask.
    loss = next(op for op in reversed(list(trace.steps[0].ops())) if op.name == "aten.mean.default")
    assert loss.outputs[0].stats.mean == pytest.approx(trace.steps[0].passes[-1].loss, rel=1e-5)


def test_common_layers_replay_on_the_engine_after_a_validation_pass():
    layers = [nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, 0), nn.Conv2d(2, 2, 3), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.ZeroPad2d(1), nn.Upsample(scale_factor=2), nn.Flatten())
    loss = torch.compile(lambda model: F.cross_entropy(model(torch.ones(2, 6).long()), torch.zeros(2).long()))

    def program():
        with torch.no_grad():
            loss(model)
        train(lambda model, x, step: loss(model), model=model, steps=1)

    recorded(program)
    assert_close_on_engine("--step", 0, reproduced=None)


def test_recording_changes_no_bit_and_compiles_nothing_more():
    def program():
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = train(lambda model, x, step: model(x, torch.tensor(1.0)), model=torch.compile(model_with_a_block()))
        return model.state_dict(), torch.rand(1), counters["stats"]["unique_graphs"], counters["frames"]["total"]

    expected, found = program(), []
    assert diagnosed(lambda: found.extend(program()))["verdict"] == "healthy"
    torch.testing.assert_close(found, list(expected), rtol=0, atol=0)


def test_a_healthy_step_has_one_op_for_each_call():
    loss = quickly(lambda model, x, step: model(x).square().mean())
    trace = recorded(lambda: train(lambda model, x, step: loss(model, x, 0)))
    names = [op.name for op in trace.steps[2].ops()]
    assert names.count("compiled.forward.default") == names.count("compiled.backward.default") == 1
    assert not any("addmm" in name for name in names)
    assert {op.name for op in trace.steps[0].ops() if op.run_again} >= {"aten.addmm.default", "aten.mm.default"}


def test_graph_breaks_and_changing_shapes():
    @quickly
    def loss(model, x, scale):
        hidden = model(x).square() * scale
        torch._dynamo.graph_break()
        hidden = hidden.log()  # here
        torch._dynamo.graph_break()
        return hidden.mean()

    assert_blames(
        diagnosed(lambda: train(lambda model, x, step: loss(model, x[: 2 + step], off_at(step)))), loss, "log.default"
    )
    assert_close_on_engine()


@pytest.mark.parametrize("is_inside", [False, True], ids=["compiled inside a checkpoint", "a checkpoint inside"])
def test_activation_checkpointing(is_inside):
    def block(model, x, scale):
        return (F.dropout(model(x).expand(6, 30)).square().sum(1) * scale).sqrt()  # here

    def loss(model, x, scale):
        return checkpoint(block if is_inside else quickly(block), model, x, scale, use_reentrant=False).mean()

    loss = quickly(loss) if is_inside else loss
    answer = diagnosed(lambda: train(lambda model, x, step: loss(model, x, off_at(step))))
    assert_blames(answer, block, "div.Tensor", phase="backward")
    assert_close_on_engine()


@pytest.mark.parametrize("stalls", [False, True])
def test_autocast_with_a_scaler(stalls):
    @quickly
    def loss(model, x, scale):
        return (model(x).float().square().sum() * scale).sqrt()  # here

    def program():
        model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=2.0**19)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(20):
            with torch.autocast("cpu", torch.half):
                value = loss(model, torch.randn(6, 4), torch.tensor(float(step < 12 or not stalls)))
            optimizer.zero_grad()
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()

    answer = diagnosed(program)
    assert answer["coverage"]["skipped_updates"] > 8 * stalls
    assert [answer["verdict"], answer.get("line")] == (["nonfinite", line_of(loss)] if stalls else ["healthy", None])


def test_a_compiled_optimizer_counts_its_steps_and_is_seen_into():
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), eps=0, betas=(0.0, 0.0))
        step_once = quickly(lambda: optimizer.step())
        for step in range(5):
            optimizer.zero_grad()
            (model(torch.randn(6, 4)).sum() * off_at(step)).backward()
            step_once()

    answer = diagnosed(program)
    assert [answer[key] for key in ("step", "phase", "mechanism")] == [3, "optimizer", "zero_over_zero"], answer
    assert answer["coverage"]["steps"] == 5 and Path(answer["file"]).name == Path(__file__).name


def train_in_parallel(rank):
    model = quickly(DistributedDataParallel(model_with_a_block()))
    train(lambda model, x, step: model(x, off_at(step * rank)), model=model)


def test_ddp():
    ranks.run(train_in_parallel)
    answer = ask("diagnose")
    assert_blames(answer, Block.forward, "div.Tensor", phase="backward")
    assert (answer["rank"], answer["spread_to"]) == (1, [0])


def test_a_branch_of_cond():
    def negative(y):
        return y.log()  # here

    @quickly
    def loss(model, x, sign):
        y = model(x).square() * sign
        return torch.cond(y.sum() > 0, lambda y: y.sin(), negative, (y,)).mean()

    assert_blames(
        diagnosed(lambda: train(lambda model, x, step: loss(model, x, off_at(step) - 0.5))), negative, "log.default"
    )


def test_a_score_of_flex_attention():
    def modified(score, batch, head, query, key):
        return score + (query - key + 0.5).log()

    def program():
        x = torch.randn(1, 1, 16, 16)
        assert quickly(lambda: flex_attention(x, x, x, score_mod=modified).sum())().item() is not None  # here

    answer = diagnosed(program)
    assert (answer["op"], answer["line"]) == ("aten.log.default", line_of(program)), answer


CACHED = """
import torch
from torch._dynamo.utils import counters
weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight])
loss = torch.compile(lambda x: (x * weight).log().sum())
for step in range(3):
    loss(torch.full([3], 1.5 - step)).backward()
    optimizer.step()
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


def test_a_warm_cache_gives_the_right_file_and_line(warm):
    def run(text, name):
        done = command("record", script(text, name))
        answer = ask("diagnose")
        return done.stdout.split(), (answer["op"], Path(answer["file"]).name, answer["line"])

    assert run(CACHED, "first.py")[1] == ("aten.log.default", "first.py", 6)
    assert run(CACHED, "first.py") == (["1", "0"], ("aten.log.default", "first.py", 6))
    assert run(f"\n\n{CACHED}", "second.py") == (["0", "0"], ("aten.log.default", "second.py", 8))


def test_a_graph_with_no_derivative_is_cached_and_seen_into():
    for _ in range(2):
        torch.compiler.reset()
        answer = diagnosed(lambda: torch.compile(lambda x: x.acos().sum())(torch.full([3], 2.0)).item())
        assert answer["op"] == "aten.acos.default", answer
    assert counters["aot_autograd"]["autograd_cache_hit"] > 0


def test_compiled_code_that_differs_from_its_graph_is_narrowed_to_a_kernel():
    def miscompile(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.log.default

    def result(x):
        hidden = x.cos() @ x.t()
        return hidden.tanh().sum()  # here

    with torch._inductor.config.patch(post_grad_custom_post_pass=miscompile):
        answer = diagnosed(lambda: torch.compile(result)(torch.randn(4, 4)).item())
    assert answer["mechanism"] == "compiler" and "cpp_fused" in answer["explanation"], answer
    assert f"{Path(__file__).name}:{line_of(result)}" in answer["explanation"]


def test_a_fault_that_comes_and_goes_is_said_to():
    library, calls = torch.library.Library("flaky", "DEF"), []
    library.define("copy(Tensor x) -> Tensor")
    library.impl("copy", lambda x: calls.append(0) or x * (torch.nan if len(calls) == 1 else 1), "CPU")
    library.impl("copy", torch.empty_like, "Meta")
    answer = diagnosed(lambda: quickly(lambda x: torch.ops.flaky.copy(x).sum())(torch.ones(3)).item())
    assert answer["mechanism"] == "intermittent" and len(calls) == 3, answer


def test_code_that_was_compiled_before_the_recording_stays_closed_and_says_so():
    result = torch.compile(lambda x: x.log().sum())
    result(torch.ones(3))
    answer = diagnosed(lambda: result(-torch.ones(3)).item())
    assert (answer["op"], answer["mechanism"]) == ("compiled.forward.default", "opaque")
    assert "before recording began" in answer["explanation"] and "before recording began" in answer["notes"][0]


def test_a_missing_hook_leaves_regions_closed_and_says_so(monkeypatch):
    from torch._functorch._aot_autograd import autograd_cache

    monkeypatch.delattr(autograd_cache, "autograd_cache_key")
    answer = diagnosed(train)
    assert answer["verdict"] == "healthy" and "autograd_cache_key" in answer["notes"][0]


def test_the_memory_that_compiled_code_holds_is_at_the_users_lines():
    @quickly
    def loss(model, x):
        wide = model(x).expand(6, 1 << 18).exp()  # here
        return wide.sum()

    kept = []
    with pytest.raises(torch.OutOfMemoryError), gradtape.record(quiet=True, memory_limit="40MiB"):
        train(lambda model, x, step: kept.append(loss(model, x)) or model(x).sum(), steps=20)
    answer = gradtape.open().diagnose()
    assert answer["verdict"] == "oom" and f":{line_of(loss)}" in json.dumps(answer), answer


def all_distances(points, scale):
    """Fused, it never holds the differences, which take 16 MiB."""
    return ((points[:, None] - points).square().sum(-1) * scale + scale).sqrt().mean()  # here


@pytest.mark.parametrize("short_of", ["the limit", "main memory"])
def test_ops_that_there_is_no_memory_to_run_again_are_run_from_the_keyframe(short_of, monkeypatch):
    loss, grid = torch.compile(all_distances), torch.randn(256, 4)
    monkeypatch.setattr(_memory, "free_main_memory", lambda: 8 << 20 if short_of == "main memory" else None)
    trace = recorded(
        lambda: train(lambda model, x, step: loss(model(grid), off_at(step)), model=nn.Linear(4, 64)),
        memory_limit="8MiB" if short_of == "the limit" else None,
    )
    assert [op.outputs[0].stats for op in trace.steps[0].ops() if op.name == "aten.sqrt.default"] == [None]
    answer = trace.diagnose()
    assert_blames(answer, all_distances, "div.Tensor", phase="backward")
    assert (answer["mechanism"], answer["elements"][0]) == ("division_by_zero", [0, 0])
    assert ask("replay")["reproduced"]
    assert_report_reproduces()


def test_a_failure_in_an_eager_optimizer_after_a_compiled_model_replays():
    loss = quickly(lambda model, x, scale: model(x).sum() * scale)
    adam = functools.partial(torch.optim.Adam, eps=0, betas=(0.0, 0.0))
    answer = diagnosed(lambda: train(lambda model, x, step: loss(model, x, off_at(step)), optimizer=adam))
    assert (answer["step"], answer["phase"]) == (3, "optimizer")
    assert_close_on_engine()


def test_the_inputs_of_a_call_are_let_go_once_the_update_has_begun():
    batches, were_held = [], []

    class Looking(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"][:3]:
                were_held.append(not batches[-1].expired())
                parameter.add_(parameter.grad, alpha=-0.01)

    def loss(model, x, _):
        batches.append(StorageWeakRef((own := x * 2).untyped_storage()))
        return compiled(model, own)

    compiled = quickly(lambda model, x: model(x).square().mean())
    recorded(lambda: train(loss, optimizer=Looking))
    assert were_held[-3:] == [True, True, False]


def pytest_generate_tests(metafunc):
    if "nan_case" in metafunc.fixturenames:
        # PyTorch cannot differentiate compiled code twice.
        cases = [case for case in cases_in("nan") if case.name != "nan/create_graph_half"]
        cases = cases[:: 1 if metafunc.config.getoption("--full") else 7]
        metafunc.parametrize("nan_case", cases, ids=[case.name for case in cases])


def test_a_nan_case_has_the_same_answer_with_its_model_compiled(nan_case, warm, pytestconfig):
    backend = "inductor" if pytestconfig.getoption("--full") else "aot_eager"
    shutil.copy(nan_case.script, "train.py")
    # There its frames are not the user's.
    Path("site-packages").mkdir()
    done = command(
        "record",
        script(COMPILING.format(backend=backend), "site-packages/compiling.py"),
        *nan_case.expected.get("args", []),
    )
    assert done.returncode == 0, done.stderr
    answer, expected = ask("diagnose"), nan_case.expected
    assert answer["verdict"] == expected["verdict"], answer
    assert any(op.name.startswith("compiled") for op in gradtape.open().ops())
    assert "steps" not in expected or (answer["step"] in expected["steps"] and answer["line"] in expected["lines"]), (
        answer
    )


COMPILING = """
    import runpy, torch

    def wrapped(module, *args, plain=torch.nn.Module.__call__, **kwargs):
        if not torch.compiler.is_compiling() and module._compiled_call_impl is None:
            call = lambda *args, **kwargs: module._call_impl(*args, **kwargs)
            module._compiled_call_impl = torch.compile(call, backend="{backend}")
        return plain(module, *args, **kwargs)

    torch.nn.Module.__call__ = wrapped
    for name in dir(torch.nn.functional):
        if name.endswith(("_loss", "cross_entropy", "with_logits")):
            plain = getattr(torch.nn.functional, name)
            compiled = torch.compile(plain, backend="{backend}")
            setattr(torch.nn.functional, name, compiled)
    runpy.run_path("train.py", run_name="__main__")
"""
