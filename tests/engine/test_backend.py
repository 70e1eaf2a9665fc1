"""PyTorch's traces on the engine: close to the recording, the same on every device, and honest about what it lacks."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import chunks
from commands import TESTS, ask, assert_close_on_engine, command, line_of, recorded
from devices import pocl
from support import assert_replays, small_model, train


def altered(old, new):
    """The trace as one file, in which the ops that had the argument `old` have `new`."""
    changed = []

    def alter(header, records):
        for record in records if header["stream"] == chunks.EVENTS else []:
            if old in (arguments := record.get("op", {}).get("args", [])):
                arguments[arguments.index(old)] = new
                changed.append(record)

    Path("altered.tape").write_bytes(chunks.rewritten(chunks.pack("run.tape"), alter))
    assert changed
    return "altered.tape"


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        more = ["gpt2", "llama", "resnet"] if metafunc.config.getoption("--full") else []
        metafunc.parametrize("family", ["bert", "t5", "vit", "lstm", *more])


def test_a_whole_model_replays_close_and_the_same_on_two_devices(family):
    main = runpy.run_path(str(TESTS / "programs/small_models.py"))["main"]
    recorded(lambda: main(family))
    answer = assert_close_on_engine(reproduced=None)
    assert (answer["result"], ask("replay")["backend"]) == ("close", "engine")
    assert (answer["step"], answer["skipped"]) == (1, 0) and answer["ops"] > 120
    other = ask("replay", "--device", "opencl:0", env=pocl())
    assert (other["device"], other["result"], other["digest"]) == ("opencl:0", "close", answer["digest"])


@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        (0.125, 0.126, "leaky_relu"),
        (1e-3, 1e-2, "native_layer_norm"),
        (0.75, 0.5, "smooth_l1_loss"),
        (-0.25, -0.3, "add_"),
    ],
)
def test_an_altered_argument_diverges_at_its_op(old, new, op):
    model = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.125), nn.LayerNorm(8, eps=1e-3), nn.Linear(8, 4))

    def loss(model, x, _):
        return functional.smooth_l1_loss(model(x), x, beta=0.75)

    recorded(lambda: train(loss, model=model, optimizer=lambda weights: torch.optim.SGD(weights, 0.25)))
    assert_close_on_engine(reproduced=None)
    answer = ask("replay", altered({"float": old}, {"float": new}))
    assert (answer["backend"], answer["result"]) == ("engine", "diverged")
    assert answer["first_difference"]["op"].split(".")[1] == op


def test_a_gradient_that_is_only_rounding_error_is_close():
    """A bias before a batch norm has no gradient, and Adam turns what rounding leaves of it into a full step."""
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 1))
    trace = recorded(lambda: train(model=model, optimizer=torch.optim.Adam))
    assert any(0 < op.outputs[0].stats.rms < 1e-7 for op in trace.ops() if op.name == "aten.sum.dim_IntList")
    assert assert_close_on_engine(reproduced=None)["result"] == "close"


def test_a_nan_that_only_passes_through_the_guilty_op_is_not_its_failure():
    def loss(model, x, step):
        return model(x).mean() + (x.abs().pow(0.25).sum() * 0 + torch.tensor(-1.0)).log()

    recorded(lambda: train(loss, steps=1))
    assert_close_on_engine()
    answer = ask("replay", altered({"float": 0.25}, {"float": float("nan")}))
    assert (answer["result"], answer["reproduced"]) == ("diverged", False)


@pytest.mark.parametrize(("padding", "results"), [(0, ["close"]), (1, ["close", "partial"])])
def test_a_nan_through_pooling_and_convolutions_is_no_divergence(padding, results):
    """Whether padding spreads a NaN depends on the processor's library."""
    layers = [nn.Conv2d(1, 16, 3), nn.MaxPool2d(3), nn.Conv2d(16, 16, 1 + 2 * padding, padding=padding)]
    images = torch.rand(4, 1, 5, 5)
    images[1] = -1
    recorded(
        lambda: train(lambda model, *_: model(images.sqrt()).square().mean(), steps=1, model=nn.Sequential(*layers))
    )
    replay = ask("replay", "--backend", "engine")
    assert replay["reproduced"] and replay["result"] in results, replay


OPTIMIZERS = [
    "Adam",
    "AdamW",
    "SGD",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "Rprop",
    "Adafactor",
]


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "foreach") for name in OPTIMIZERS), *((name, "fused") for name in OPTIMIZERS[:4])]
)
def test_foreach_and_fused_optimizers_replay_with_a_scaler(name, kind):
    def program():
        model, scaler = small_model(), torch.amp.GradScaler("cpu", init_scale=8.0)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **{kind: True})
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(6, 4)).float().square().mean()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 4.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    assert any(op.name.startswith(f"aten._{kind}_") for op in recorded(program).ops() if op.phase == "optimizer")
    assert_close_on_engine("--step", 0, reproduced=None)


def test_sparse_products_and_gradients_replay():
    def program():
        table, edges = nn.Embedding(9, 4, sparse=True), torch.randint(6, (2, 30))

        def loss(table, _, step):
            graph = torch.sparse_coo_tensor(edges, torch.rand(30), (6, 6), check_invariants=True).coalesce()
            return (
                graph @ torch.sparse.mm(graph, table(torch.tensor([1, 1, 4, 0, 8, 4]))) + graph.to_dense().sum()
            ).mean()

        train(loss, model=table)

    recorded(program)
    assert_close_on_engine(reproduced=None)


def test_results_in_given_tensors_and_another_default_dtype_replay():
    def loss(model, x, _):
        values, places = torch.empty(0), torch.empty(0, dtype=torch.long)
        torch.max(torch.add(x, 1, out=torch.empty(4, 6).t()), 1, out=(values, places))
        return model(x).mean() * (values.sum() + places.sum() / 3 + torch.linspace(0, 1, 7).sum())

    torch.set_default_dtype(torch.float64)
    try:
        recorded(lambda: train(loss))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close_on_engine(reproduced=None)


def test_large_draws_are_made_again_for_a_late_keyframe_and_the_run_is_undisturbed():
    def program():
        torch.manual_seed(1)
        own = torch.Generator().manual_seed(2)

        def loss(model, x, step):
            noise = (
                torch.randn(300, 400) + torch.rand(300, 400, generator=own) + torch.randn_like(torch.ones(400, 300).t())
            )
            kept = torch.native_dropout(functional.dropout(noise), 0.3, True)[0] * torch.bernoulli(noise.sigmoid())
            return (
                model(x).mean()
                * kept.square().mean()
                * torch.tensor(2.5 - step).log().nan_to_num(posinf=0).exp()
                / (3 - step)
            )

        train(loss)
        after.append([torch.rand(3), torch.rand(3, generator=own)])

    after = []
    program()
    recorded(program)
    torch.testing.assert_close(*after, rtol=0, atol=0)
    assert assert_close_on_engine()["step"] == 3
    assert_replays()


@pytest.mark.parametrize(
    "sample", [lambda chances: chances.multinomial(1), torch.bernoulli, lambda std: torch.normal(0, std)]
)
def test_a_sampler_refuses_a_nan_again(sample):
    def program():
        with pytest.raises(RuntimeError):
            sample(torch.tensor([0.5, -1.0]).sqrt())

    recorded(program)
    answer = ask("replay", "--backend", "engine")
    assert answer["result"] in ("identical", "close") and answer["skipped"] == 0, answer


def test_ops_that_the_engine_lacks_are_named_and_substituted():
    def loss(model, x, step):
        spectrum = torch.fft.rfft(x).tanh().abs().mean() + torch.linalg.matrix_exp(x[:4]).abs().mean()
        return model(x).mean() * (spectrum * (2.5 - step)).log()

    recorded(lambda: train(loss))
    answer = ask("replay", "--backend", "engine")
    assert (answer["result"], answer["reproduced"], answer["substituted"], answer["skipped"]) == ("close", True, 2, 0)
    assert "1 op did not run: the engine has no aten.linalg_matrix_exp.default." in answer["notes"]
    assert "1 op did not run: the engine has no aten.tanh.default for complex numbers." in answer["notes"]


def test_substituting_the_failing_op_does_not_reproduce_it():
    recorded(lambda: train(lambda model, x, _: model(x).mean() + torch.linalg.matrix_exp(x[:4].abs() * 99).sum()))
    answer = ask("replay", "--backend", "engine")
    assert (answer["failure"]["op"], answer["reproduced"]) == ("aten.linalg_matrix_exp.default", False)
    assert (answer["substituted"], answer["skipped"]) == (1, 0)
    assert command("replay", "--backend", "engine").returncode == 1
    assert_replays()


def test_an_op_that_the_engine_lacks_makes_torch_the_default():
    recorded(lambda: train(lambda model, x, _: model(x).mean() * torch.linalg.matrix_exp(x[:4]).sum()))
    answer = ask("replay")
    assert (answer["backend"], answer["result"]) == ("torch", "identical")
    assert answer["notes"] == ["PyTorch ran this replay, since the engine has no aten.linalg_matrix_exp.default."]
    answer = ask("replay", "--python", "no-such-python")
    assert answer["backend"] == "engine"
    assert answer["notes"][-1].startswith("PyTorch could run more of this step, but cannot run no-such-python")


def test_more_precision_cures_an_overflow():
    def loss(model, x, step):
        hidden = model(x).half() + 2
        return (hidden * 300 * (100 * step) / 1000).float().mean() * 1e-9  # here

    recorded(lambda: train(loss))
    assert_close_on_engine()
    answer = ask("replay", "--dtype", "f32")
    assert (answer["reproduced"], answer["precision"]["helps"]) == (False, True)
    worst = answer["precision"]["growth"][0]
    assert (worst["op"], worst["line"], worst["overflows"]) == ("aten.mul.Tensor", line_of(loss), True)
    assert worst["peak"] > 65504
    assert command("replay", "--dtype", "f32").stdout.startswith("In f32 the failure goes away.")


def test_more_precision_does_not_cure_a_bad_argument_and_may_only_move_a_failure():
    recorded(lambda: train(lambda model, x, _: model(x).mean() + x.log().mean()))
    assert "computes nothing narrower than f32: try --dtype f64" in command("replay", "--dtype", "f32").stderr
    answer = ask("replay", "--dtype", "f64")
    assert (answer["reproduced"], answer["precision"]["helps"]) == (True, False)

    def loss(model, x, _):
        large = (x.abs() + 100).exp()
        return model(x).mean() + (1e30 - large).sqrt().mean()

    recorded(lambda: train(loss))
    precision = ask("replay", "--dtype", "f64")["precision"]
    assert (precision["helps"], precision["moved_to"]["op"]) == (False, "aten.sqrt.default")


def test_the_error_grows_most_where_terms_cancel():
    def loss(model, x, _):
        output, shifted = model(x), x + 1000
        variance = shifted.square().mean(0) - shifted.mean(0).square()  # here
        return (output * variance).mean()

    recorded(lambda: train(loss))
    answer = ask("replay", "--dtype", "f64")
    worst = answer["precision"]["growth"][0]
    assert (answer["precision"]["helps"], worst["op"], worst["line"]) == (None, "aten.sub.Tensor", line_of(loss))
    assert worst["before"] < 1e-6 < 1e-2 < worst["after"]
