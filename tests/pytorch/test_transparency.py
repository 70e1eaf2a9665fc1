"""Recording changes no result, takes no run down, and leaves a step that replays."""

import copy
import gc
import pickle
import signal
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradtape
from commands import command, recorded
from gradtape._torch import _bridge, _frames, _statistics
from support import assert_replays, small_model, train


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)
    return train(lambda model, x, _: checkpoint(model, x[None], use_reentrant=False).square().mean(), model=layer)


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d()
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return train(
        lambda model, *_: model(torch.randn(8, 3, 48, 48)).mean(),
        model=model,
        optimizer=lambda p: torch.optim.AdamW(p, foreach=True),
    )


def recurrent():
    model = nn.LSTM(4, 8, 2, dropout=0.2)
    return train(
        lambda model, x, _: model(x[:, None])[0].mean(),
        model=model,
        optimizer=lambda p: torch.optim.Adam(p, fused=True),
    )


def autocast():
    def loss(model, x, _):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(x).square().mean()

    return train(loss)


def sparse_gradients():
    model = nn.Embedding(20, 4, sparse=True)
    return train(
        lambda model, *_: model(torch.randint(20, (9,))).square().mean(), model=model, optimizer=torch.optim.SparseAdam
    )


def sparse_products():
    graph = (torch.rand(6, 6) < 0.4).float()
    layouts = graph.to_sparse(), graph.to_sparse_csr()
    return train(lambda model, x, _: sum(torch.sparse.mm(edges, model(x)).square().mean() for edges in layouts))


def complex_numbers():
    def loss(model, x, _):
        spectrum = torch.fft.fft(model(x), dim=0)
        return (spectrum.conj().T @ spectrum).abs().sum() + spectrum.conj().imag.clone().square().sum()

    return train(loss)


def own_generator():
    generator = torch.Generator().manual_seed(5)
    return train(lambda model, x, _: (model(x) * torch.rand(6, 1, generator=generator) + torch.randn(1)).mean())


def function_transforms():
    def loss(model, x, _):
        return torch.vmap(torch.func.jacrev(model))(x).square().mean() + model(x).mean()

    return train(loss)


def evaluation():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4).eval())
    with torch.inference_mode():
        model[0].weight.add_(model(torch.randn(6, 4)).T.reshape(4, 6)[:, :4].contiguous())
    return model


def resizing():
    def loss(model, x, _):
        grown = torch.mm(x, x.T, out=torch.empty(0))
        grown.resize_(7, 6)[6].fill_(1)
        return (model(x) * grown[1:, :1]).mean() + torch.nonzero(x > 0).sum()

    return train(loss)


PROGRAMS = [
    *(transformer, convolutions, recurrent, autocast, sparse_gradients, sparse_products, complex_numbers),
    *(own_generator, function_transforms, evaluation, resizing),
]


def assert_same_weights(program):
    torch.manual_seed(1)
    unwatched = program().state_dict()
    torch.manual_seed(1)
    models = []
    trace = recorded(lambda: models.append(program()))
    torch.testing.assert_close(models[0].state_dict(), unwatched, rtol=0, atol=0)
    return trace


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("program", PROGRAMS)
def test_same_weights_and_an_identical_replay(program):
    assert assert_same_weights(program).diagnose()["verdict"] == "healthy"
    assert_replays(reproduced=None)


def test_tensors_that_cannot_be_read_pass_through():
    class Tagged(torch.Tensor):
        pass

    def program():
        with torch.device("meta"):
            small_model()(torch.randn(6, 4)).sum().backward()
        with torch._subclasses.FakeTensorMode():
            torch.randn(3) + 1
        torch.randn(3, 3).to_mkldnn().relu().to_dense()
        torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged).sin().values()
        assert type(torch.ones(2).as_subclass(Tagged) + 1) is Tagged
        with FlopCounterMode(display=False) as counter:
            model = train(model=nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 1)))
        assert counter.get_total_flops() > 0
        return copy.deepcopy(model)

    assert assert_same_weights(program).diagnose()["verdict"] == "healthy"


def test_a_nan_in_a_sparse_tensor_is_followed():
    def loss(model, x, step):
        weights = (torch.ones(2) * (1 if step != 2 else -1)).log()
        edges = torch.sparse_coo_tensor([[0, 1], [1, 2]], weights, (6, 6), check_invariants=True)
        return torch.sparse.mm(edges, model(x)).mean()

    answer = recorded(lambda: train(loss)).diagnose()
    assert (answer["step"], answer["op"]) == (2, "aten.log.default")
    assert_replays()


def test_nothing_is_kept_alive():
    def program():
        model, x = small_model(), torch.randn(6, 4)
        y = model(x)
        y.sum().backward()
        references = [weakref.ref(held) for held in (model, x.untyped_storage(), y, model[0].weight.untyped_storage())]
        del model, x, y
        assert [reference() for reference in references] == [None] * 4

    recorded(program)


def test_autograd_still_notices_a_foreach_op_in_place():
    def program():
        y = torch.randn(3, requires_grad=True).exp()
        with torch.no_grad():
            torch._foreach_add_([y], 1)
        y.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        recorded(program)


def test_pytorch_is_left_as_it_was_found():
    def patched():
        methods = torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.data_ptr, torch._tensor_str._str
        return *methods, torch.autograd._engine_run_backward, threading.Thread._bootstrap_inner

    before = patched()
    recorded(train)
    assert patched() == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_fault_inside_gradtape_stops_the_recording_and_not_the_run(monkeypatch, capsys):
    def describe_or_fail(frame, line):
        return 1 / 0 if frame.f_code.co_name == "late" else _frames.describe(frame, line)

    def late(y):
        return F.softplus(y)

    def program():
        torch.manual_seed(1)
        return train(lambda model, x, step: (late if step >= 2 else torch.square)(model(x)).mean()).state_dict()

    monkeypatch.setattr(_bridge.Bridge, "describe_frame", staticmethod(describe_or_fail))
    with gradtape.record(quiet=True):
        weights = program()
    torch.testing.assert_close(weights, program(), rtol=0, atol=0)
    assert capsys.readouterr().err.count("recording has stopped") == 1
    assert not gradtape.open().info()["complete"]
    done = command("diagnose")
    assert done.returncode == 2
    assert "up to step 2" in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_a_measurement_that_fails_on_a_device_is_not_taken_for_health(monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError("no room for temporaries")

    monkeypatch.setattr(_bridge.Bridge, "reads_main_memory", False)
    monkeypatch.setattr(_statistics, "by_torch", run_out)
    with gradtape.record(quiet=True):
        train()
    with pytest.raises(gradtape.TraceError, match="no room for temporaries"):
        gradtape.open().diagnose()


@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
@pytest.mark.parametrize("method", ["describe_frame", "measure"])
def test_what_a_signal_handler_raises_inside_gradtape_reaches_the_program(monkeypatch, error, method):
    def handler(*_):
        raise error

    def interrupted(*args):
        if pending:
            signal.raise_signal(pending.pop())
        return original(*args)

    def program():
        pending.append(signal.SIGINT)
        with pytest.raises(error):
            train()
        train()

    pending, original = [], vars(_bridge.Bridge)[method]
    monkeypatch.setattr(_bridge.Bridge, "reads_main_memory", False)
    monkeypatch.setattr(
        _bridge.Bridge, method, staticmethod(interrupted) if method == "describe_frame" else interrupted
    )
    previous = signal.signal(signal.SIGINT, handler)
    try:
        assert recorded(program).info()["steps"] == 5
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_function_that_is_defined_anew_each_step_is_not_kept():
    masks = []

    def loss(model, x, _):
        mask = torch.ones(6, 1)
        masks.append(weakref.ref(mask))

        class Masked(torch.autograd.Function):
            forward = backward = staticmethod(lambda _, value: value * mask)

        return Masked.apply(model(x)).mean()

    def program():
        train(loss)
        gc.collect()
        assert not any(mask() is not None for mask in masks)

    recorded(program)


def test_parameters_can_be_swapped_and_wrapped_methods_pickled():
    def program():
        model = train()
        model.zero_grad()
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(8)))
        assert pickle.loads(pickle.dumps(torch.Tensor.tolist))(model[0].bias) == [0] * 8

    recorded(program)
