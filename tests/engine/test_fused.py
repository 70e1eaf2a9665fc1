"""The ops that PyTorch has only on a GPU, each against PyTorch's own way to the same result on the CPU.

Their arguments and results are as ATen's schemas and shape rules give them. No real GPU's have been compared.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from engine.calls import overload, parameters


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def run(engine, name, /, **given):
    """Passes the op those of the arguments that it takes, and None for those that it needs and were not given."""
    name = f"aten.{name}" + ("" if "." in name else ".default")
    wanted = {key for key, it in parameters(name).items() if key in given or not it.has_default_value()}
    return engine.values(name, {key: given.get(key) for key in wanted})


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention(engine, kernel, is_causal):
    inputs = {name: normal(2, 3, 5, 8) for name in ["query", "key", "value"]}
    bias = None if kernel == "flash" or is_causal else normal(2, 3, 5, 5)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(*inputs.values(), bias, is_causal=is_causal, scale=0.3)
    given = inputs | dict(attn_bias=bias, compute_log_sumexp=True, dropout_p=0.0, is_causal=is_causal, scale=0.3)
    name = f"_scaled_dot_product_{kernel}_attention"
    out, sums = run(engine, name, **given)
    assert_close(out, expected)
    on_meta = {
        key: value.detach().half().to("meta") if torch.is_tensor(value) else value for key, value in given.items()
    }
    shaped = overload(f"aten.{name}.default")(
        **{key: on_meta[key] for key in on_meta.keys() & parameters(f"aten.{name}.default")}
    )
    assert sums.numel() == shaped[1].numel()

    grad, leaves = normal(*out.shape), [*inputs.values(), *[bias] * (kernel == "efficient" and bias is not None)]
    saved = dict(grad_out=grad, grad_out_=grad, out=out, logsumexp=sums, grad_input_mask=[True] * 4)
    found = run(engine, f"{name}_backward", **given, **saved)
    assert_close([it for it in found if it is not None], list(torch.autograd.grad(expected, leaves, grad)))


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_batch_norm(engine, library):
    leaves = dict(input=normal(4, 3, 2, 2), weight=normal(3), bias=normal(3))
    expected = functional.batch_norm(leaves["input"], None, None, leaves["weight"], leaves["bias"], True, eps=0.1)
    given = leaves | dict(training=True, exponential_average_factor=0.1, epsilon=0.1)
    output, mean, scale = run(engine, f"{library}_batch_norm", **given)
    assert_close(output, expected)
    grad = normal(*output.shape)
    found = run(engine, f"{library}_batch_norm_backward", **given, grad_output=grad, save_mean=mean, save_var=scale)
    assert_close(found, list(torch.autograd.grad(expected, list(leaves.values()), grad)))


def test_synced_batch_norm(engine):
    leaves, running = dict(input=normal(5, 3, 2), weight=normal(3), bias=normal(3)), torch.rand(2, 3).double()
    updated = running.clone()
    expected = functional.batch_norm(leaves["input"], *updated, leaves["weight"], leaves["bias"], True, 0.3, 0.1)
    by_rank = [run(engine, "batch_norm_stats", input=share, eps=0.1) for share in leaves["input"].split([2, 3])]
    given = dict(zip(["mean", "invstd"], map(torch.stack, zip(*by_rank, strict=True)), strict=True))
    given |= dict(
        running_mean=running[0], running_var=running[1], momentum=0.3, eps=0.1, counts=torch.tensor([4.0, 6.0]).double()
    )
    name, written = "aten.batch_norm_gather_stats_with_counts.default", ["running_mean", "running_var"]
    mean, scale, *found = engine.values(name, given | {"input": leaves["input"]}, written=written)
    assert_close(found, list(updated))
    given = leaves | dict(mean=mean, invstd=scale, eps=0.1, grad_out=normal(5, 3, 2), count=torch.tensor([4, 6]))
    assert_close(run(engine, "batch_norm_elemt", **given), [expected])
    total, along, *others = run(engine, "batch_norm_backward_reduce", **given, input_g=True, weight_g=True, bias_g=True)
    found = run(engine, "batch_norm_backward_elemt", **given, sum_dy=total, sum_dy_xmu=along) + others
    assert_close(found, list(torch.autograd.grad(expected, list(leaves.values()), given["grad_out"])))


def test_ctc_loss(engine):
    given = dict(log_probs=normal(7, 2, 4).log_softmax(2), targets=torch.tensor([1, 1, 3, 2, 1], dtype=torch.int32))
    given |= dict(input_lengths=[7, 7], target_lengths=[3, 2], blank=0, zero_infinity=False)
    expected = functional.ctc_loss(**given, reduction="none")
    found = run(engine, "_cudnn_ctc_loss", **given, deterministic=True)
    assert_close(found, [expected, *torch.autograd.grad(expected.sum(), given["log_probs"])])


def test_rms_norm(engine):
    leaves = dict(input=normal(4, 3, 2), weight=normal(3, 2))
    expected = functional.rms_norm(leaves["input"], [3, 2], leaves["weight"], 0.1)
    output, scale = run(engine, "_fused_rms_norm", **leaves, normalized_shape=[3, 2], eps=0.1)
    assert_close(output, expected)
    grad = normal(*output.shape)
    saved = dict(grad_out=grad, rstd=scale, normalized_shape=[3, 2], output_mask=[True, True])
    found = run(engine, "_fused_rms_norm_backward", **leaves, **saved)
    assert_close(found, list(torch.autograd.grad(expected, list(leaves.values()), grad)))


@pytest.mark.parametrize(
    "options", [{"bidirectional": True, "batch_first": False}, {"bias": False, "batch_first": True}], ids=str
)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("mode", "projected"), [(0, 0), (1, 0), (2, 0), (2, 3), (3, 0)])
def test_recurrent_layers(engine, mode, projected, is_packed, options):
    kinds = [lambda *sizes, **more: nn.RNN(*sizes, nonlinearity="relu", **more), nn.RNN, nn.LSTM, nn.GRU]
    layer = kinds[mode](3, 4, 2, **options, **{"proj_size": projected} if projected else {}).double()
    count, is_lstm = 2 + 2 * layer.bidirectional, mode == 2
    sequence, start = normal(5, 5, 3), [normal(count, 5, width) for width in [projected or 4, 4][: 1 + is_lstm]]
    if is_packed:
        packed = nn.utils.rnn.pack_padded_sequence(sequence, [5, 3, 3, 2, 1])
        (output, *_), end = layer(packed, start if is_lstm else start[0])
        sequence, sizes = packed.data, packed.batch_sizes.tolist()
    else:
        (output, end), sizes = layer(sequence, start if is_lstm else start[0]), []
    expected, weights = [output, *(end if is_lstm else [end])], list(layer.parameters())
    given = dict(input=sequence, weight=weights, weight_stride0=len(weights) // count, mode=mode, proj_size=projected)
    given |= dict(zip(["hx", "cx"], start, strict=False), dropout=0.0, train=True, batch_sizes=sizes)
    given |= dict(batch_first=layer.batch_first, bidirectional=layer.bidirectional)
    assert_close(run(engine, "_cudnn_rnn", **given)[: len(expected)], expected)

    grads = [normal(*result.shape) for result in expected]
    given |= dict(
        zip(["grad_output", "grad_hy", "grad_cy"], grads, strict=False), output=output, output_mask=[True] * 4
    )
    found = [it for it in run(engine, "_cudnn_rnn_backward", **given) if it is not None]
    assert_close(found, list(torch.autograd.grad(expected, [sequence, *start, *weights], grads)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing(engine, batch_first):
    given = dict(input=normal(4, 4, 2, 3), lengths=torch.tensor([3, 3, 2, 1]), batch_first=batch_first)
    assert_close(run(engine, "_pack_padded_sequence", **given), list(torch._pack_padded_sequence(**given)))


def test_recurrent_cells(engine):
    x, hidden, memory, grads = normal(5, 3), normal(5, 4), normal(5, 4), [normal(5, 4), normal(5, 4)]

    def gates(cell):
        projections = dict(input_gates=x @ cell.weight_ih.t(), hidden_gates=hidden @ cell.weight_hh.t())
        return projections | dict(input_bias=cell.bias_ih, hidden_bias=cell.bias_hh, hx=hidden, cx=memory)

    cell = nn.LSTMCell(3, 4).double()
    *state, workspace = run(engine, "_thnn_fused_lstm_cell", **gates(cell))
    assert_close(state, expected := list(cell(x, (hidden, memory))))
    saved = dict(grad_hy=grads[0], grad_cy=grads[1], cx=memory, cy=state[1], workspace=workspace, has_bias=True)
    of_gates, *others = run(engine, "_thnn_fused_lstm_cell_backward_impl", **saved)
    assert_close(
        [of_gates @ cell.weight_ih, *others], list(torch.autograd.grad(expected, [x, memory, cell.bias_ih], grads))
    )

    cell = nn.GRUCell(3, 4).double()
    state, workspace = run(engine, "_thnn_fused_gru_cell", **gates(cell))
    assert_close(state, expected := cell(x, hidden))
    of_input, of_hidden, direct, *of_biases = run(
        engine, "_thnn_fused_gru_cell_backward", grad_hy=grads[0], workspace=workspace, has_bias=True
    )
    found = [of_input @ cell.weight_ih, of_hidden @ cell.weight_hh + direct, *of_biases]
    assert_close(found, list(torch.autograd.grad(expected, [x, hidden, cell.bias_ih, cell.bias_hh], grads[0])))


def test_spatial_transformer(engine):
    theta, image, sizes = normal(2, 2, 3), normal(2, 3, 4, 5), dict(N=2, C=3, H=6, W=7)
    grid = functional.affine_grid(theta, list(sizes.values()), align_corners=True)
    expected, grad = functional.grid_sample(image, grid, align_corners=True), normal(*sizes.values())
    of_image, of_grid, of_theta = torch.autograd.grad(expected, [image, grid, theta], grad)
    assert_close(run(engine, "cudnn_affine_grid_generator", theta=theta, **sizes), [grid])
    assert_close(run(engine, "cudnn_grid_sampler", self=image, grid=grid), [expected])
    found = run(engine, "cudnn_grid_sampler_backward", self=image, grid=grid, grad_output=grad)
    assert_close(found, [of_image, of_grid])
    assert_close(run(engine, "cudnn_affine_grid_generator_backward", grad=of_grid, **sizes), [of_theta])


def test_products_into_a_wider_dtype(engine):
    left, right, addend = (torch.randn(2, 4, 4).mul(300).half() for _ in range(3))
    product, wide = left.float() @ right.float(), dict(out_dtype=torch.float32)
    assert_close(run(engine, "bmm.dtype", self=left, mat2=right, **wide), [product])
    assert_close(run(engine, "mm.dtype", self=left[0], mat2=right[0], **wide), [product[0]])
    assert_close(
        run(engine, "addmm.dtype", self=addend[0], mat1=left[0], mat2=right[0], **wide), [product[0] + addend[0]]
    )
