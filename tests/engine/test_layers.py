"""The engine's layers and composite methods against PyTorch's, with weights that travel as safetensors."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from engine import judge
from engine.driver import DTYPES

pytestmark = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["f64", "f32"])


def assert_matches(engine, name, arguments, results, parameters=()):
    results = tree_leaves(results)
    leaves = [value for value in arguments.values() if torch.is_tensor(value) and value.requires_grad]
    stages, seeds = judge.differentiated(results, [*leaves, *parameters])
    assert list(stages) == judge.STAGES[1:]
    answer = engine.call(name, arguments, **seeds)
    assert not list(judge.differences(answer, {"values": results} | stages, {}, None))


def assert_layer_matches(engine, name, layer, dtype, arguments, forward=None):
    layer.to(dtype)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    save_file(layer.state_dict(), "before.safetensors")
    results = forward() if forward else layer(arguments["x"])
    files = {"load": "before.safetensors", "save": "after.safetensors"}
    parameters = [parameter for _, parameter in sorted(layer.named_parameters())]
    assert_matches(engine, name, arguments | files | {"dtype": dtype, "training": layer.training}, results, parameters)
    torch.testing.assert_close(load_file("after.safetensors"), dict(layer.state_dict()))


@pytest.fixture
def leaf(dtype):
    return lambda *shape: torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (0, 5)])
def test_linear(engine, dtype, leaf, shape):
    assert_layer_matches(engine, "Linear", nn.Linear(5, 4), dtype, {"x": leaf(*shape), "inputs": 5, "outputs": 4})


def test_embedding(engine, dtype):
    arguments = {"x": torch.randint(7, (3, 6)), "inputs": 7, "outputs": 4}
    assert_layer_matches(engine, "Embedding", nn.Embedding(7, 4), dtype, arguments)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}], ids=str)
def test_convolutions(engine, dtype, leaf, options):
    x, weight, bias, window = leaf(2, 4, 7, 6), leaf(4, 3, 3, 2), leaf(3 * options.get("groups", 1)), {"height": 3}
    arguments = {"x": x, "inputs": 4, "outputs": 6, "width": 2} | window | options
    assert_layer_matches(engine, "Conv2d", nn.Conv2d(4, 6, (3, 2), **options), dtype, arguments)
    expected = functional.conv_transpose2d(x, weight, bias, **options)
    assert_matches(engine, "conv_transpose2d", arguments | {"other": weight, "bias": bias}, expected)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("options", [{"stride": 1}, {"stride": 2, "padding": 1}], ids=str)
def test_pooling(engine, leaf, name, options):
    x = leaf(2, 3, 7, 6)
    expected = getattr(functional, name)(x, (3, 2), **options)
    assert_matches(engine, name, {"x": x, "height": 3, "width": 2} | options, expected)


def test_layer_and_rms_norm(engine, dtype, leaf):
    for name, layer in [("LayerNorm", nn.LayerNorm(6)), ("RmsNorm", nn.RMSNorm(6, eps=1e-5))]:
        assert_layer_matches(engine, name, layer, dtype, {"x": leaf(2, 3, 6), "inputs": 6})


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(engine, dtype, leaf, training):
    for layer, x in [(nn.BatchNorm1d(3), leaf(8, 3)), (nn.BatchNorm2d(3), leaf(2, 3, 4, 5))]:
        layer.to(dtype)(x.detach() * 3 + 1)
        assert_layer_matches(engine, "BatchNorm", layer.train(training), dtype, {"x": x, "inputs": 3})


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("mask", ["none", "causal", "allowed", "bias"])
def test_attention(engine, dtype, leaf, across, mask):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), leaf(2, 4, 8)
    memory = leaf(2, 6, 8) if across else x
    causal = torch.ones(4, memory.shape[1], dtype=torch.bool).tril()
    allowed, bias = (torch.rand(causal.shape) < 0.5).index_fill(1, torch.tensor(2), True), leaf(*causal.shape)
    ours, theirs = {"none": (0, None), "causal": (True, ~causal), "allowed": (allowed, ~allowed), "bias": (bias, bias)}[
        mask
    ]
    arguments = {"x": x, "memory": memory if across else None, mask: ours, "inputs": 8, "heads": 2}
    assert_layer_matches(
        engine, "Attention", layer, dtype, arguments, lambda: layer(x, memory, memory, attn_mask=theirs)[0]
    )


def test_a_query_that_may_attend_to_nothing_gets_zeros(engine, leaf):
    query, key, value = leaf(2, 3, 4), leaf(2, 5, 4), leaf(2, 5, 6)
    allowed = torch.ones(3, 5, dtype=torch.bool).tril(-1)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(query, key, value, allowed)
    assert not expected[:, 0].any()
    assert_matches(engine, "attend", {"x": query, "other": key, "value": value, "allowed": allowed}, expected)


@pytest.mark.parametrize("name", ["Lstm", "Gru"])
@pytest.mark.parametrize("has_state", [False, True])
def test_recurrent(engine, dtype, leaf, name, has_state):
    layer, x = getattr(nn, name.upper())(3, 4, num_layers=2), leaf(5, 2, 3)
    state = {part: leaf(2, 2, 4) for part in ["hidden", "cell"][: has_state * (2 if name == "Lstm" else 1)]}
    start = tuple(state.values()) if "cell" in state else state.get("hidden")
    arguments = {"x": x, "inputs": 3, "outputs": 4, "layers": 2} | state
    # oneDNN's LSTM has no second derivative.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_layer_matches(engine, name, layer, dtype, arguments, lambda: layer(x, start))


def test_graph_convolution_is_the_dense_formula(engine, dtype, leaf):
    layer, x = nn.Module(), leaf(6, 3)
    layer.lin, layer.bias = nn.Linear(3, 4, bias=False), nn.Parameter(torch.zeros(4))
    edges = (torch.rand(6, 6) < 0.4).triu(1)
    targets, sources = (edges | edges.T).nonzero().T
    # The weights of edges are f32 in a model of any dtype.
    adjacency = (edges | edges.T) + torch.eye(6)
    scale = 1 / adjacency.sum(1).sqrt()
    normalized = (scale[:, None] * adjacency * scale).to(dtype)
    arguments = {"x": x, "sources": sources, "targets": targets, "inputs": 3, "outputs": 4}
    assert_layer_matches(engine, "GraphConv", layer, dtype, arguments, lambda: normalized @ layer.lin(x) + layer.bias)


@pytest.mark.parametrize("left", [(4,), (3, 4), (5, 3, 4), (2, 1, 3, 4), (5, 0, 4)], ids=str)
@pytest.mark.parametrize("right", [(4,), (4, 2), (5, 4, 2), (1, 4, 2), (2, 5, 4, 1)], ids=str)
def test_matmul(engine, leaf, left, right):
    x, other = leaf(*left), leaf(*right)
    assert_matches(engine, "matmul", {"x": x, "other": other}, x @ other)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses(engine, dtype, leaf, reduction):
    chances = torch.rand(5, 4, dtype=dtype).index_fill(1, torch.tensor(0), 0)
    for name, target in [
        ("cross_entropy", torch.tensor([3, 0, -100, 1, 1])),
        ("l1_loss", leaf(5, 4)),
        ("kl_div", chances),
    ]:
        x = leaf(5, 4)
        expected = getattr(functional, name)(x, target, reduction=reduction)
        assert_matches(engine, name, {"x": x, "other": target, "reduction": reduction}, expected)


def test_files_of_every_dtype_come_back_as_they_went(engine, dtype):
    shapes = [(), (0, 2), (3,), (2, 5)]
    tensors = {
        f"{name} é{shape}": (torch.rand(shape) * 99).to(kind) for name, kind in DTYPES.items() for shape in shapes
    }
    tensors["specials"] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    save_file(tensors, "before.safetensors", metadata={"note": "anything"})
    engine.values("copy_file", {"load": "before.safetensors", "save": "after.safetensors"})
    torch.testing.assert_close(load_file("after.safetensors"), tensors, rtol=0, atol=0, equal_nan=True)
