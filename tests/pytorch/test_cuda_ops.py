"""What PyTorch does differently on a GPU, as `stand_in.py` and `cuda_ops.py` imitate it."""

from pathlib import Path

import pytest

import gradtape
from commands import ask, assert_report_reproduces, script
from corpus import cases_in
from devices import on_stand_in

pytestmark = pytest.mark.usefixtures("warm")

ON_THE_CPU = {'"cuda"': '"cpu"', "GradScaler(": 'GradScaler("cpu", ', '"nccl"': '"gloo"', "capturable": "fused"}
ON_THE_CPU["bf16=True"] = "bf16=True, use_cpu=True"
NEEDS_A_GPU = {
    "Triton": ["triton_norm", "triton_stray_read"],
    "CUDA's allocators": ["dense_graph", "summed_distance", "kept_between_scratch", "growing_batch_async"],
    "Inductor's CUDA graphs": ["compiled_with_graphs"],
}
SLOW = ["resnet_half_variance", "trainer_lora", "geometric_isolated_node", "compiled_distance"]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        reasons = {name: reason for reason, names in NEEDS_A_GPU.items() for name in names}
        cases = {case.name.removeprefix("cuda/"): case for case in cases_in("cuda")}
        chosen = [name for name in cases if name not in SLOW or metafunc.config.getoption("--full")]
        marks = {
            it: [pytest.mark.skip(f"needs a real GPU for {reasons[it]}")] if it in reasons else [] for it in chosen
        }
        metafunc.parametrize("case", [pytest.param(cases[name], id=name, marks=marks[name]) for name in chosen])


def test_case(case):
    text = case.script.read_text()
    for library in ("torch_geometric", "torchvision"):
        if library in text:
            pytest.importorskip(library, reason=f"needs {library}, which is tied to versions of PyTorch")
    for old, new in ON_THE_CPU.items():
        text = text.replace(old, new)
    on_stand_in("--record", script(text), status=int(case.raises), lag=1000)
    answer = ask("diagnose")
    assert case.mistakes_in(answer) == [] and ask("info")["complete"], answer
    replay = ask("replay", "--backend", "engine")
    # On the CPU, PyTorch's convolutions leave some padding out, and so spread a NaN less far than the engine's.
    results = ["identical", "close", *["partial"] * ("resnet" in case.name)]
    assert replay["result"] in results and replay["reproduced"] is not False, replay


def ops_of(step, **facts):
    return [op for op in gradtape.open().steps[step].ops() if all(getattr(op, key) == it for key, it in facts.items())]


def test_the_padding_of_attention_hides_no_overflow_in_its_derivative():
    script("""
        import torch
        query = torch.nn.Parameter(torch.randn(1, 1, 21, 8, dtype=torch.half))
        optimizer, values = torch.optim.SGD([query]), torch.randn(1, 1, 21, 8, dtype=torch.half) * 100
        mixed = torch.nn.functional.scaled_dot_product_attention(query, query.detach(), values)
        mixed.backward(torch.full_like(mixed, 6e4))
        optimizer.step()
    """)
    on_stand_in("--record", "train.py")
    answer = ask("diagnose")
    assert (answer["op"], answer["mechanism"]) == (
        "aten._scaled_dot_product_efficient_attention_backward.default",
        "overflow",
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_op_under_a_checkpoint_has_its_own_line(reentrant):
    script(f"""
        import torch
        from torch.utils.checkpoint import checkpoint
        def block(x):
            x = x * 2
            return x * x
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=0)
        for step in range(4):
            x = weight * 3
            x = checkpoint(block, x, use_reentrant={reentrant})
            x = checkpoint(block, x * 5, use_reentrant={reentrant})
            (x * 7).sum().backward()
            optimizer.step()
    """)

    def lines():
        return [[(op.name, op.line) for op in ops_of(step, phase="backward")] for step in range(4)]

    with gradtape.record(quiet=True):
        exec(compile(Path("train.py").read_text(), "train.py", "exec"), {})
    on_one_thread = lines()
    on_stand_in("--record", "train.py")
    assert lines() == on_one_thread and {line for _, line in on_one_thread[3]} >= {5, 6, 10, 12, 13}


def test_autograds_last_callback_is_part_of_backward():
    script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(3))
        engine = torch.autograd.Variable._execution_engine
        weight.register_hook(lambda _: engine.queue_callback(lambda: weight.grad.neg_()))
        weight.sum().backward()
    """)
    on_stand_in("--record", "train.py")
    assert [op.phase for op in ops_of(0, name="aten.neg_.default")] == ["backward"]


def test_weights_that_share_a_storage_keep_their_names_and_their_gradients():
    script("""
        import torch
        model = torch.nn.ModuleDict({"rnn": torch.nn.GRU(3, 4, 2)})
        assert model.rnn.weight_ih_l0.untyped_storage() is model.rnn.bias_hh_l1.untyped_storage()
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        for step in range(2):
            optimizer.zero_grad()
            model.rnn(torch.ones(2, 1, 3))[0].sum().backward()
            print(torch.nn.utils.get_total_norm([it.grad for it in model.parameters()]).item())
            model.rnn.weight_hh_l1.grad[0, 0] /= 1 - step
            optimizer.step()
    """)
    norm = float(on_stand_in("--record", "train.py").stdout.split()[0])
    assert "rnn.weight_hh_l1" in ask("diagnose")["harm"]
    assert gradtape.open().steps[0].passes[0].gradient_norm == pytest.approx(norm, rel=1e-5)


def test_telling_the_allocator_of_a_stream_writes_nothing():
    on_stand_in("--record", script("import torch; torch.ones(3).record_stream(torch.cuda.current_stream())"))
    assert [op.outputs for op in ops_of(0, name="aten.record_stream.default")] == [()]


def test_a_fused_optimizers_skipped_step_is_not_counted_and_not_waited_for():
    script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.Adam([weight], fused=True)
        for step in range(6):
            weight.sum().backward()
            optimizer.found_inf = torch.tensor(float(step in (0, 3)))
            optimizer.step()
            torch.Tensor.__bool__ = None
    """)
    on_stand_in("--record", "train.py")
    assert ask("info")["steps"] == 4


def test_a_write_through_an_address_is_at_the_line_that_took_it():
    script("""
        import ctypes, math, torch
        model = torch.nn.Linear(5, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            x = torch.empty(5)
            (ctypes.c_float * 5).from_address(x.data_ptr())[:] = [math.nan if step == 2 else 0] * 5
            model(x).sum().backward()
            optimizer.step()
    """)
    on_stand_in("--record", "train.py", lag=1000)
    answer = ask("diagnose")
    assert [answer[key] for key in ("step", "line", "mechanism")] == [2, 7, "opaque"]


CAPTURED = """
    import sys, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    optimizer, scale = torch.optim.SGD(model.parameters(), momentum=0.9), torch.ones(())
    def step():
        optimizer.zero_grad()
        (model(torch.randn(5, 4)).square().sum() * scale).sqrt().backward()
        optimizer.step()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for number in range(4):
        scale.fill_(number != int(sys.argv[1]))
        graph.replay()
    print(model[0].weight.tolist(), torch.rand(1).item())
"""


def test_a_cuda_graphs_replays_are_steps_and_give_what_they_would():
    assert on_stand_in("--record", script(CAPTURED), -1, lag=1000).stdout == on_stand_in("train.py", -1).stdout
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["steps"], answer["notes"]) == ("healthy", 5, [])
    assert [op.name for op in ops_of(3) if not op.name.startswith("gradtape")][-1] == "compiled.cuda_graph.default"


def test_a_nan_in_a_cuda_graphs_replay_gets_its_op():
    on_stand_in("--record", script(CAPTURED), 2, lag=1000)
    answer = ask("diagnose")
    assert [answer[key] for key in ("step", "phase", "op", "line")] == [3, "backward", "aten.div.Tensor", 8], answer
    assert "derivative of sqrt" in answer["explanation"] and ask("replay")["reproduced"]


def test_a_cuda_graph_with_a_kernel_of_its_own_stays_closed_and_says_so():
    on_stand_in("--record", script(CAPTURED.replace("optimizer.zero_grad()", "scale.data_ptr()")), 2)
    answer = ask("diagnose")
    assert (answer["step"], answer["op"]) == (3, "compiled.cuda_graph.default") and "no op" in answer["explanation"]


REDUCED_OVERHEAD = """
    import sys, torch, graph_trees
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    loss = torch.compile(lambda x, scale: (model(x).square().sum() * scale).sqrt(), mode="reduce-overhead")
    for step in range(5):
        optimizer.zero_grad()
        loss(torch.randn(5, 4), torch.tensor(float(step != int(sys.argv[1])))).backward()
        optimizer.step()
    print(len(graph_trees.replays), model[0].weight.tolist(), torch.rand(1).item())
"""


def test_inductors_cuda_graphs_give_what_they_would_and_a_nan_in_one_gets_its_op():
    watched = on_stand_in("--record", script(REDUCED_OVERHEAD), -1, lag=1000).stdout
    assert watched == on_stand_in("train.py", -1).stdout and watched.startswith("8 ")
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["steps"], answer["notes"]) == ("healthy", 5, []), answer
    on_stand_in("--record", "train.py", 3, lag=1000)
    answer = ask("diagnose")
    assert [answer[key] for key in ("step", "phase", "op", "line")] == [3, "backward", "aten.div.Tensor", 6], answer
    assert ask("replay", "--backend", "engine")["reproduced"]


RECURRENT = {
    "lstm": "LSTM(3, 11, 3, dropout=0.3, bidirectional=True)",
    "projected": "LSTM(3, 16, 2, dropout=0.5, proj_size=9, batch_first=True)",
    "gru": "GRU(3, 20, 4, dropout=0.2, bias=False)",
    "relu": "RNN(3, 16, 3, dropout=0.2, nonlinearity='relu')",
    "one_layer": "GRU(3, 8, dropout=0.2)",
}


@pytest.mark.parametrize(("layer", "is_packed"), [*((name, False) for name in RECURRENT), ("lstm", True)])
def test_dropout_between_recurrent_layers_replays_on_the_engine(layer, is_packed):
    script(f"""
        import torch
        model = torch.nn.{RECURRENT[layer]}
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            x = torch.randn(5, 4, 3)
            x = torch.nn.utils.rnn.pack_padded_sequence(x, [5, 3, 3, 1]) if {is_packed} else x
            result = model(x)[0]
            ((result[0] if {is_packed} else result).square().sum() * (2 - step)).sqrt().backward()
            optimizer.step()
    """)
    on_stand_in("--record", "train.py", lag=1000)
    assert len(ops_of(2, name="aten._cudnn_rnn_backward.default")) == 1
    replay = ask("replay")
    assert [replay[key] for key in ("step", "backend", "skipped", "substituted")] == [2, "engine", 0, 0], replay
    assert replay["result"] in ("identical", "close") and replay["reproduced"], replay


def test_a_failure_inside_attention_with_dropout_fits_in_a_report():
    script("""
        import torch
        query = torch.nn.Parameter(torch.randn(2, 2, 9, 8))
        optimizer, bias = torch.optim.SGD([query]), torch.zeros(2, 2, 9, 9)
        bias[1, 0, 3, 3] = 3e38
        torch.nn.functional.scaled_dot_product_attention(query * 1e19, query * 1e19, query, bias, 0.2).sum().backward()
        optimizer.step()
    """)
    on_stand_in("--record", "train.py")
    assert "attention" in ask("diagnose")["op"] and ask("replay")["reproduced"]
    assert_report_reproduces()


STEPS = {
    "flash attention": (
        "Linear(8, 8).bfloat16()",
        "F.scaled_dot_product_attention(*[model(x.bfloat16())] * 3, None, 0.3)",
    ),
    "causal flash attention with fewer queries than keys": (
        "Linear(8, 8).bfloat16()",
        "F.scaled_dot_product_attention(model(x[:, :, :2].bfloat16()), *[x.bfloat16()] * 2, is_causal=True)",
    ),
    "cuDNN's attention": (
        "Linear(8, 8)",
        "torch.ops.aten._scaled_dot_product_cudnn_attention(*[model(x)] * 3, x[..., :5], True, 0.3, True)[0]",
    ),
    "a derivative that gives more than was asked for": (
        "Conv2d(2, 3, 2); cuda_ops.LIBRARY.impl('convolution_backward', cuda_ops.convolution_backward, 'CPU')",
        "model(x)",
    ),
    "batch norm": ("BatchNorm2d(2)", "model(x)"),
    "weights that are flattened at each step": ("GRU(8, 8)", "model.flatten_parameters() or model(x[0])[0]"),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_failing_step_replays_whole_on_the_engine(kind):
    layer, result = STEPS[kind]
    script(f"""
        import cuda_ops, torch, torch.nn.functional as F
        model = torch.nn.{layer}
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            x = torch.randn(3, 2, 5, 8)
            (({result}).square().sum() * (2 - step)).sqrt().backward()
            optimizer.step()
    """)
    on_stand_in("--record", "train.py", lag=1000)
    replay = ask("replay")
    assert [replay[key] for key in ("step", "backend", "skipped", "substituted")] == [2, "engine", 0, 0], replay
    assert replay["result"] in ("identical", "close") and replay["reproduced"], replay
    assert not any("% of" in note for note in replay["notes"]), replay
