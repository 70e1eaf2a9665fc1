"""Every module of `torch.nn`, on PyTorch's own samples, gives the same results recorded as not."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

import gradtape
from commands import ask, command, recorded, script

GROUPS, SAMPLES_OF_EACH = 4, 3
SETTINGS = list(
    itertools.product([True, False], [False, True], [torch.enable_grad, torch.no_grad, torch.inference_mode])
)


def outcome(module, args, kwargs, training, autocast, grad_mode):
    """Results, gradients and buffers, or else the kind of error."""
    module = copy.deepcopy(module).train(training)
    args, kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(0)
    try:
        with grad_mode(), torch.autocast("cpu") if autocast else contextlib.nullcontext():
            results = [leaf for leaf in tree_leaves(module(*args, **kwargs)) if torch.is_tensor(leaf)]
        if roots := [result.float().square().sum() for result in results if result.requires_grad]:
            sum(roots).backward()
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)
    results = [result.to_padded_tensor(0) if result.is_nested else result for result in results]
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    return [result.requires_grad for result in results], results + gradients + list(module.buffers())


def is_same(plain, watched):
    (plain, shape), (watched, other_shape) = tree_flatten(plain), tree_flatten(watched)
    try:
        for one, other in zip(plain, watched, strict=True):
            if torch.is_tensor(one):
                torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, check_stride=True)
            else:
                assert one == other
    except (AssertionError, ValueError):
        return False
    return shape == other_shape


def differences(calls):
    calls = [(name, *call, *settings) for name, *call in calls for settings in SETTINGS]
    plain = [outcome(*call) for _, *call in calls]
    with gradtape.record(quiet=True):
        watched = [outcome(*call) for _, *call in calls]
    assert gradtape.open().info()["complete"]
    assert sum(not isinstance(it, type) for it in plain) > len(calls) / 2
    pairs = zip(calls, plain, watched, strict=True)
    return sorted({(name, *map(str, call[-3:])) for (name, *call), *both in pairs if not is_same(*both)})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", range(GROUPS))
def test_modules_give_the_same_bits(group, pytestconfig):
    from torch.testing._internal.common_modules import module_db

    calls = []
    for info in module_db[group::GROUPS]:
        samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=True)
        samples = [sample for sample in samples if sample.forward_input is not None]
        if not pytestconfig.getoption("--full"):
            samples = random.Random(0).sample(samples, min(len(samples), SAMPLES_OF_EACH))
        for sample in samples:
            made, called = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs)
            if info.is_lazy:
                module(*called.args, **called.kwargs)
            calls.append((info.name, module, called.args, called.kwargs))
    assert differences(calls) == []


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


@torch.library.custom_op("gradtape_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mT


class Custom(nn.Module):
    def forward(self, x):
        return squared(x)


@pytest.mark.filterwarnings("ignore")
def test_fast_paths_and_modules_that_pytorch_has_no_samples_for():
    x, layer = torch.randn(5, 9, 32), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    padding = torch.arange(9) > torch.arange(4, 9)[:, None]
    plain = [
        *(layer, Attention(32, 4, batch_first=True), Custom(), nn.Sequential(nn.Linear(32, 8), nn.Identity())),
        *(kind(32, 48, 2, batch_first=True, bidirectional=True) for kind in (nn.GRU, nn.LSTM, nn.RNN)),
        *(kind() for kind in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.Flatten)),
        *(nn.FeatureAlphaDropout(), nn.RReLU(), nn.Hardsigmoid(), nn.Unflatten(2, (4, 8)), nn.ChannelShuffle(3)),
        *(nn.Upsample(scale_factor=2, mode="linear"), nn.PixelShuffle(1), nn.PixelUnshuffle(1), nn.Unfold(2)),
        *(nn.Fold((4, 8), (3, 3), padding=1), nn.Softmax2d(), nn.LazyLinear(3), nn.LazyInstanceNorm1d()),
    ]
    pool, indices = nn.MaxPool1d(2, return_indices=True)(x)
    calls = [(module, (x,), {}) for module in plain] + [
        (nn.TransformerEncoder(layer, 2), (x,), {"src_key_padding_mask": padding}),
        (nn.CosineSimilarity(), (x, x.flip(0)), {}),
        (nn.PairwiseDistance(), (x, x.flip(0)), {}),
        (nn.TripletMarginLoss(), (x[0], x[1], x[2]), {}),
        (nn.TripletMarginWithDistanceLoss(), (x[0], x[1], x[2]), {}),
        (nn.EmbeddingBag(32, 4), (indices[0],), {}),
        (nn.MaxUnpool1d(2), (pool, indices), {}),
        (nn.AdaptiveLogSoftmaxWithLoss(32, 32, [8, 16]), (x[0], indices[0, :, 0]), {}),
    ]
    for module, args, kwargs in calls:
        module(*args, **kwargs)
    assert differences([(type(module).__name__, module, *rest) for module, *rest in calls]) == []


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_under_autocast_replays(grad_mode):
    layer, gru = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), nn.GRU(8, 8, batch_first=True)

    def program():
        with grad_mode(), torch.autocast("cpu"):
            gru(layer(torch.randn(3, 5, 8)).float())

    recorded(program)
    answer = ask("replay", "--backend", "torch")
    assert [answer[key] for key in ("result", "substituted", "skipped")] == ["identical", 1, 0], answer


def test_a_deep_graph_is_freed_without_overflowing_the_stack():
    script("""
        import threading
        import torch

        def run():
            y = torch.ones(2, requires_grad=True)
            for _ in range(30_000):
                y = y.tanh()
            y.sum().backward()
            del y
            print("freed")

        threading.stack_size(1 << 20)
        threading.Thread(target=run).start()
    """)
    done = command("record", "train.py")
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
