"""The dropout masks that never leave a GPU's fused kernels.

A mask depends on the generator and the sizes, and not on the values. So the kernel runs again on values that make its
result show the mask. `docs/format.md` has the layout of the bits.
"""

from collections.abc import Callable
from typing import Any

import torch

Run = Callable[[dict[str, Any]], torch.Tensor]
"""Calls the op as it drew then, with these arguments, and gives its first result."""


def _add_columns(mask: torch.Tensor, shown: torch.Tensor, start: int) -> None:
    columns = torch.arange(start, start + shown.shape[-1], device=shown.device)
    mask.index_add_(-1, columns // 8, shown.ne(0).byte() << (columns % 8).byte())


def of_attention(run: Run, arguments: dict[str, Any]) -> torch.Tensor:
    """With equal scores, and values that are rows of the identity, the result is some columns of the mask."""
    query, value = arguments["query"], arguments["value"]
    for tensor in filter(torch.is_tensor, arguments.values()):
        tensor.zero_()
    keys, features = value.shape[-2:]
    mask = query.new_zeros([*query.shape[:-1], -(-keys // 8)], dtype=torch.uint8)
    for start in range(0, keys, features):
        ones = value[..., start : start + features, :].diagonal(dim1=-2, dim2=-1).fill_(1)
        _add_columns(mask, run(arguments)[..., : ones.shape[-1]], start)
        ones.zero_()
    return mask
