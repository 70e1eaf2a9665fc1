"""Plain formulas in place of fused kernels, for a replay that asks whether a kernel is at fault.

A trace has the kernel that PyTorch had picked, so turning a library off would not change what runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradtape._torch._allowed import Refusal

Arguments = dict[str, Any]
Tensors = Sequence[torch.Tensor | None]


def _gradients(formula: Callable[..., Tensors], inputs: Tensors, seeds: Tensors) -> Tensors:
    leaves = [None if each is None else each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        pairs = [(out, seed) for out, seed in zip(formula(*leaves), seeds, strict=True) if seed is not None]
        outputs, given = zip(*pairs, strict=True)
        wanted = [leaf for leaf in leaves if leaf is not None]
        return torch.autograd.grad(outputs, wanted, given, materialize_grads=True)


def _attention(given: Arguments) -> Tensors:
    if given.get("dropout_p"):
        raise Refusal("no other attention kernel draws the same dropout")

    def attend(query: Any, key: Any, value: Any, mask: Any) -> Tensors:
        mask = given_mask if mask is None else mask
        options: Arguments = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
        with sdpa_kernel(SDPBackend.MATH):
            return [
                torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
            ]

    given_mask = given.get("attn_mask", given.get("attn_bias"))
    inputs = [
        given["query"],
        given["key"],
        given["value"],
        given_mask if given.get("grad_input_mask", [0])[-1] else None,
    ]
    seed = given.get("grad_out", given.get("grad_out_"))
    return attend(*inputs) if seed is None else _gradients(attend, inputs, [seed])


def _lstm(given: Arguments) -> Tensors:
    def layer(steps: Any, input_weight: Any, hidden_weight: Any, bias: Any, more_bias: Any, h: Any, c: Any) -> Tensors:
        outputs = []
        for x in steps.flip(0) if given["reverse"] else steps:
            gates = x @ input_weight.T + h @ hidden_weight.T + (bias + more_bias if given["has_biases"] else 0)
            enter, forget, new, leave = gates.chunk(4, -1)
            c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
            h = leave.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs[::-1] if given["reverse"] else outputs), h, c

    inputs = list(given.values())[:7]
    if "workspace" not in given:
        return layer(*inputs)
    return _gradients(layer, inputs, [given[name] for name in ("grad_output", "grad_hy", "grad_cy")])


def formula_for(op_name: str, plain: str) -> Callable[[Arguments], Tensors] | None:
    """`plain` names the kind of kernel to do without. A formula gives the op's first results, and no workspace."""
    if op_name == "aten._pin_memory.default":
        # The kernel needs a GPU, and only copies.
        return lambda given: (given["self"].clone(),)
    if plain == "attention" and op_name.startswith("aten._scaled_dot_product_"):
        return _attention
    return _lstm if plain == "onednn" and op_name.startswith("aten.mkldnn_rnn_layer") else None
