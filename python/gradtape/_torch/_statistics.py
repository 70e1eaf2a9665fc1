"""A tensor's statistics and digest, on any device."""

import torch

from gradtape import _native
from gradtape._statistics import Namespace, Stats, finish, sums
from gradtape._torch import _tensors, _threads

# Bounds the temporaries, which take some 70 bytes a value.
_VALUES_AT_A_TIME = 1 << 20
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OPS = Namespace(
    torch.sum,
    lambda like: torch.arange(len(like), device=like.device),
    torch.where,
    torch.stack,
    torch.bitwise_right_shift,
    torch.sum,
    torch.min,
    torch.max,
)


def _measure_part(values: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Apple's GPUs have no float64.
    wide, size = values.to(torch.float32 if values.is_mps else torch.float64), values.element_size()
    return sums(_OPS, wide, values.view(_BITS[size]).long(), _tensors.DTYPE_NAMES.get(values.dtype, ""), size, first)


def by_torch(tensor: torch.Tensor) -> Stats:
    """It waits for the device."""
    if not tensor.numel():
        return 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,))
    starts = range(0, len(flat), _VALUES_AT_A_TIME)
    parts = [_measure_part(flat[start : start + _VALUES_AT_A_TIME], start) for start in starts]
    wholes, figures = (torch.stack(side).tolist() for side in zip(*parts, strict=True))
    return finish(wholes, figures, len(flat))


def of(tensor: torch.Tensor) -> Stats:
    """By the CPU kernels where they can read it."""
    return _native.measure(tensor, _threads.threads()) if tensor.is_cpu else by_torch(tensor)
