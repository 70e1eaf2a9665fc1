"""CPU kernels for ops that only CUDA has, and the layers that call them. PyTorch's meta kernels give their shapes."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
LIBRARY = torch.library.Library("aten", "IMPL")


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


def attention_backward(grad, query, key, value, bias, out, _, seed, __, dropout_p, wanted, is_causal=False, *, scale=None):
    *_, weights, factors = attention_formula(query, key, value, bias, seed, dropout_p, is_causal, scale)
    grad, scale = grad.float(), scale or query.shape[-1] ** -0.5
    of_scores = weights * (grad @ value.float().mT * factors - (grad * out).sum(-1, keepdim=True))
    found = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, (weights * factors).mT @ grad
    return *(it.to(query.dtype) for it in found), of_scores.to(query.dtype) if wanted[3] else None


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    op = aten._scaled_dot_product_efficient_attention
    return op(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def flatten_parameters(layer):
    """As with cuDNN, all of the weights are views of one storage."""
    weights = layer._flat_weights
    with torch.no_grad():
        flat = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view_as(weight))


def install():
    LIBRARY.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
    LIBRARY.impl("_scaled_dot_product_efficient_attention_backward", attention_backward, "CPU")
    LIBRARY.impl("record_stream", lambda tensor, stream: None, "CPU")
    torch.Tensor.record_stream = lambda tensor, _: aten.record_stream(tensor, torch.Stream("cpu"))
    nn.functional.scaled_dot_product_attention = fused_attention
    nn.RNNBase.flatten_parameters = flatten_parameters
