"""CPU kernels for ops that only CUDA has, and the layers that call them. PyTorch's meta kernels give their shapes."""

import _thread
import functools
import queue
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
LIBRARY = torch.library.Library("aten", "IMPL")
MODES = ["rnn_relu", "rnn_tanh", "lstm", "gru"]


def blank_results(op, *arguments, **keywords):
    arguments, keywords = tree_map_only(torch.Tensor, lambda it: it.to("meta"), (arguments, keywords))
    return [torch.zeros_like(it, device="cpu") for it in op(*arguments, **keywords)]


def dropout_factors(seed, shape, rate):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= rate) / (1 - rate)


def attention_formula(query, key, value, bias, seed, rate, is_causal, scale):
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + (0 if bias is None else bias)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    weights, factors = scores.softmax(-1), dropout_factors(seed, scores.shape, rate)
    return (weights * factors) @ value.float(), scores.logsumexp(-1), weights, factors


def attention(query, key, value, bias, _, dropout_p=0.0, is_causal=False, *, scale=None):
    out, sums, seed, offset = blank_results(aten._scaled_dot_product_efficient_attention, query, key, value, bias, True)
    seed.fill_(torch.randint(2**31, ()) if dropout_p else 0)
    result, own_sums, *_ = attention_formula(query, key, value, bias, seed, dropout_p, is_causal, scale)
    # The kernel pads each row with Inf.
    sums.fill_(torch.inf)[..., : query.shape[-2]] = own_sums
    return out.copy_(result), sums, seed, offset


def attention_backward(
    grad, query, key, value, bias, out, _, seed, __, dropout_p, wanted, is_causal=False, *, scale=None
):
    *_, weights, factors = attention_formula(query, key, value, bias, seed, dropout_p, is_causal, scale)
    grad, scale = grad.float(), scale or query.shape[-1] ** -0.5
    of_scores = weights * (grad @ value.float().mT * factors - (grad * out).sum(-1, keepdim=True))
    found = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, (weights * factors).mT @ grad
    return *(it.to(query.dtype) for it in found), of_scores.to(query.dtype) if wanted[3] else None


def as_bias(is_seen):
    return None if is_seen is None else is_seen.float().log()


def flash(query, key, value, dropout_p=0.0, is_causal=False, _=False, *, scale=None):
    bias = causal_lower_right(query.shape[-2], key.shape[-2])._materialize() if is_causal else None
    out, sums, seed, _ = attention(query, key, value, as_bias(bias), True, dropout_p, scale=scale)
    state, unused = (torch.tensor(it, dtype=torch.uint64) for it in ([int(seed), 0], 0))
    lengths = query.shape[-2], key.shape[-2]
    return out, sums[..., : lengths[0]].clone(), None, None, *lengths, state, unused, query.new_empty(0)


def flash_backward(grad, query, key, value, out, sums, *rest, scale=None):
    *_, dropout_p, is_causal, state, _ = rest
    bias = causal_lower_right(query.shape[-2], key.shape[-2])._materialize() if is_causal else None
    given = grad, query, key, value, as_bias(bias), out, sums, state.tolist()[0], None, dropout_p, [False] * 4
    return attention_backward(*given, scale=scale)[:3]


def cudnn_attention(query, key, value, bias, _, dropout_p=0.0, is_causal=False, __=False, *, scale=None):
    """Its log-sum-exp has no padding, and a last dimension of 1."""
    out, sums, seed, offset = attention(query, key, value, bias, True, dropout_p, is_causal, scale=scale)
    lengths = query.shape[-2], key.shape[-2]
    return out, sums[..., : lengths[0], None].clone(), None, None, *lengths, seed, offset, None


def cudnn_attention_backward(grad, query, key, value, out, sums, seed, offset, bias, *rest, scale=None):
    given = grad, query, key, value, bias, out, sums, seed, offset, rest[-2], [False] * 4, rest[-1]
    return attention_backward(*given, scale=scale)[:3]


def convolution_backward(grad, x, weight, _, *rest):
    """cuDNN may give a gradient that was not asked for."""
    *options, wanted = rest
    return aten._slow_conv2d_backward(grad, x, weight, weight.shape[2:], *options[:2], [True, True, wanted[2]])


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """Its reserve holds what only cuDNN can read."""
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, torch.full([64], 255, dtype=torch.uint8)


def batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, _):
    given = grad, x, weight, mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(*given, True, eps, [True] * 3)


def by_cudnn_batch_norm(x, weight, bias, *rest, plain=torch.batch_norm):
    return plain(x, weight, bias, *rest) if weight is None else aten.cudnn_batch_norm(x, weight, bias, *rest[:-1])[0]


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    if query.dtype == torch.bfloat16 and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    op = aten._scaled_dot_product_efficient_attention
    return op(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def flatten_weights(weights, *_):
    """As with cuDNN, all of the weights become views of one storage."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


@torch.no_grad()
def flatten_parameters(layer):
    torch._cudnn_rnn_flatten_weight(layer._flat_weights, 0, 0, 0, 0, 0, 0, False, False)


def recurrent_formula(sequence, weights, stride, state, mode, layers, batch_first, rate, train, both_ways, sizes, seed):
    """PyTorch's own layers for the CPU, one at a time."""
    count, ends = 1 + both_ways, []
    for layer in range(layers):
        if layer and train:
            sequence = sequence * dropout_factors(seed + layer, sequence.shape, rate).to(sequence.dtype)
        start = [it[layer * count : (layer + 1) * count] for it in state]
        own = weights[layer * count * stride : (layer + 1) * count * stride]
        given = start if mode == 2 else start[0], own, stride >= 4, 1, 0.0, train, both_ways
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            call = getattr(torch, MODES[mode])
            sequence, *end = (
                call(sequence, torch.tensor(sizes), *given) if sizes else call(sequence, *given, batch_first)
            )
        ends.append(end)
    return sequence, *map(torch.cat, zip(*ends, strict=True))


def recurrent(sequence, weights, stride, flat, hx, cx, mode, _, __, layers, first, rate, train, both, sizes, generator):
    """It advances its own generator unseen, and leaves what its derivative needs in a reserve."""
    seed = torch.zeros(4, dtype=torch.uint8) if generator is None else generator[-4:].clone()
    if generator is not None:
        generator.numpy()[-4:] += 1
    state, options = [hx, cx][: 1 + (mode == 2)], (mode, layers, first, rate, train, both, sizes, int(seed.sum()))
    results = recurrent_formula(sequence, weights, stride, state, *options)
    return *results, *[hx.new_empty(0)] * (mode != 2), seed, flat


def recurrent_backward(sequence, weights, stride, _, hx, cx, __, *rest):
    (*grads, mode, _, _, layers, first, rate, train, both, sizes, _, seed, _), answer = rest, queue.SimpleQueue()

    def differentiate():
        leaves = [it.detach().requires_grad_() for it in [sequence, hx, *[cx] * (mode == 2), *weights]]
        state, options = leaves[1 : -len(weights)], (mode, layers, first, rate, train, both, sizes, int(seed.sum()))
        results = recurrent_formula(leaves[0], leaves[-len(weights) :], stride, state, *options)
        total = sum((result * grad).sum() for result, grad in zip(results, grads, strict=False) if grad is not None)
        run_backward = torch.autograd.Variable._execution_engine.run_backward
        answer.put(run_backward((total,), (torch.ones_like(total),), False, False, tuple(leaves), False, False))

    # A thread that is new to PyTorch has autograd, and no dispatch mode.
    _thread.start_new_thread(differentiate, ())
    found = answer.get(timeout=60)
    return found[0], found[1], found[2] if mode == 2 else None, list(found[-len(weights) :])


@functools.cache
def generator_state():
    return torch.randint(256, (3 << 19,), dtype=torch.uint8)


def by_cudnn(mode, sequence, *arguments):
    if torch.is_tensor(arguments[0]) and not arguments[0].is_floating_point():
        sizes, (*arguments, batch_first) = arguments[0].tolist(), (*arguments[1:], False)
    else:
        sizes, (*arguments, batch_first) = [], arguments
    state, weights, _, layers, rate, train, both_ways = arguments
    hx, cx = state if mode == 2 else (state, None)
    hidden = (hx if cx is None else cx).shape[-1]
    flat = hx.new_empty(0).set_(weights[0].untyped_storage())
    given = sequence, weights, len(weights) // len(hx), flat, hx, cx, mode, hidden, hx.shape[-1] % hidden, layers
    generator = generator_state() if rate and train else None
    return aten._cudnn_rnn(*given, batch_first, rate, train, both_ways, sizes, generator)[: 2 + (mode == 2)]


def install():
    LIBRARY.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
    LIBRARY.impl("_scaled_dot_product_efficient_attention_backward", attention_backward, "CPU")
    LIBRARY.impl("_scaled_dot_product_flash_attention", flash, "CPU")
    LIBRARY.impl("_scaled_dot_product_flash_attention_backward", flash_backward, "CPU")
    LIBRARY.impl("_scaled_dot_product_cudnn_attention", cudnn_attention, "CPU")
    LIBRARY.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_attention_backward, "CPU")
    LIBRARY.impl("cudnn_batch_norm", batch_norm, "CPU")
    LIBRARY.impl("cudnn_batch_norm_backward", batch_norm_backward, "CPU")
    torch.batch_norm = by_cudnn_batch_norm
    LIBRARY.impl("record_stream", lambda tensor, stream: None, "CPU")
    torch.Tensor.record_stream = lambda tensor, _: aten.record_stream(tensor, torch.Stream("cpu"))
    nn.functional.scaled_dot_product_attention = fused_attention
    nn.RNNBase.flatten_parameters = flatten_parameters
    LIBRARY.impl("_cudnn_rnn", recurrent, "CPU")
    LIBRARY.impl("_cudnn_rnn_backward", recurrent_backward, "CPU")
    LIBRARY.impl("_cudnn_rnn_flatten_weight", flatten_weights, "CPU")
    layers = {name: functools.partial(by_cudnn, mode) for mode, name in enumerate(MODES)}
    nn.modules.rnn._VF = SimpleNamespace(**layers)
