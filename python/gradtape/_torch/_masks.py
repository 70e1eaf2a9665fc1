"""The dropout masks that never leave a GPU's fused kernels.

A mask depends on the generator and the sizes, and not on the values. So the kernel runs again on values that make its
result show the mask. `docs/reference/format.md` has the layout of the bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Run = Callable[[dict[str, Any]], torch.Tensor]
"""Calls the op as it drew then, with these arguments, and gives its first result."""


def _blank(like: torch.Tensor, rows: Sequence[int], width: int, most_bytes: int) -> torch.Tensor | None:
    shape = [*rows, -(-width // 8)]
    return like.new_zeros(shape, dtype=torch.uint8) if math.prod(shape) <= most_bytes else None


def _zero(arguments: dict[str, Any]) -> None:
    for tensor in filter(torch.is_tensor, arguments.values()):
        tensor.zero_()


def _add_columns(mask: torch.Tensor, shown: torch.Tensor, start: int) -> None:
    columns = torch.arange(start, start + shown.shape[-1], device=shown.device)
    mask.index_add_(-1, columns // 8, shown.ne(0).byte() << (columns % 8).byte())


def of_attention(run: Run, arguments: dict[str, Any], most_bytes: int) -> torch.Tensor | None:
    """With equal scores, and values that are rows of the identity, the result is some columns of the mask."""
    query, value = arguments["query"], arguments["value"]
    keys, features = value.shape[-2:]
    if (mask := _blank(query, query.shape[:-1], keys, most_bytes)) is None:
        return None
    _zero(arguments)
    for start in range(0, keys, features):
        ones = value[..., start : start + features, :].diagonal(dim1=-2, dim2=-1).fill_(1)
        _add_columns(mask, run(arguments)[..., : ones.shape[-1]], start)
        ones.zero_()
    return mask


class _Stack:
    """cuDNN's RNN with weights that have one layer give a constant, and those above pass on what dropout leaves."""

    def __init__(self, run: Run, arguments: dict[str, Any]) -> None:
        hidden, projected = arguments["hidden_size"], arguments.get("proj_size", 0)
        self._run, self._directions, self._own_width = run, 1 + arguments["bidirectional"], projected or hidden
        self.layers, self.width = arguments["num_layers"], self._directions * self._own_width
        # In an LSTM and a GRU alike, the second gate keeps the old state and the third gives the new.
        has_gates = arguments["mode"] >= 2
        self._old = slice(hidden, 2 * hidden) if has_gates else slice(0)
        self._new = slice(2 * hidden, 3 * hidden) if has_gates else slice(hidden)
        # This makes up for the squashing, which a ReLU does not do.
        self._gain = 8 if arguments["mode"] else 1
        stride, given = arguments["weight_stride0"], arguments["weight"]
        self._weights = [
            [*own[:2], *(own[0].new_empty(len(own[0])) for _ in range(2)), *own[-1:] * bool(projected)]
            for own in (given[at : at + stride] for at in range(0, len(given), stride))
        ]
        flat, stride = [weight for own in self._weights for weight in own], len(self._weights[0])
        sizes = arguments["input"].shape[-1], arguments["mode"], hidden, projected, self.layers
        buffer = torch._cudnn_rnn_flatten_weight(flat, stride, *sizes, arguments["batch_first"], self._directions > 1)
        self._arguments = arguments | {"weight": flat, "weight_stride0": stride, "weight_buf": buffer}

    def shown(self, constant: int, shift: int = 0) -> torch.Tensor:
        """Which of the constant layer's outputs come through. The next layer moves them `shift` features down."""
        _zero(self._arguments)
        for at, (of_input, _, bias, _, *projection) in enumerate(self._weights):
            layer, direction = divmod(at, self._directions)
            own = torch.arange(self._own_width, device=bias.device)
            bias[self._old] = -30
            if layer == constant:
                bias[self._new] = self._gain
            elif layer > constant:
                features = own + direction * self._own_width + shift * (layer == constant + 1)
                of_input[self._new][own, features % self.width] = self._gain
            for weight in projection:
                weight[own, own] = 1
        return self._run(self._arguments) > 0.1


def of_recurrent_layers(run: Run, arguments: dict[str, Any], most_bytes: int) -> torch.Tensor | None:
    """Later masks hide parts of an earlier one, so that is shifted until each element has been seen through them."""
    stack, sequence = _Stack(run, arguments), arguments["input"]
    masks = _blank(sequence, [stack.layers - 1, *sequence.shape[:-1]], stack.width, most_bytes)
    for layer, mask in enumerate([] if masks is None else masks):
        clear = stack.shown(layer + 1)
        kept, seen = torch.zeros_like(clear), torch.zeros_like(clear)
        for shift in range(stack.width):
            kept |= stack.shown(layer, shift).roll(shift, -1)
            seen |= clear.roll(shift, -1)
            if seen.all():
                break
        else:
            return None
        _add_columns(mask, kept, 0)
    return masks
