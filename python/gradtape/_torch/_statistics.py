"""Statistics and digest by PyTorch's own ops, for memory that the CPU kernels cannot read.

This follows docs/reference/statistics.md. It waits for the device once for each tensor.
"""

import math

import torch

from gradtape import _native
from gradtape._torch import _threads

Stats = tuple[int, int, int, int, float, float, float, float, int]
"""Counts of NaN, Inf, -Inf and zeros; min, max, mean and RMS; the digest."""

# Bounds the temporaries, which take some 60 bytes a value.
_VALUES_AT_A_TIME = 1 << 20
_WORD = 0xFFFFFFFF
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CANONICAL_NAN = {
    torch.float64: 0x7FF8000000000000,
    torch.float32: 0x7FC00000,
    torch.bfloat16: 0x7FC0,
    torch.float16: 0x7E00,
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7F,
}


def _digest(values: torch.Tensor, is_nan: torch.Tensor, first: int) -> torch.Tensor:
    """Products and the sum wrap around in int64 just as they would unsigned."""
    size = values.element_size()
    bits = values.view(_BITS[size])
    if values.dtype in _CANONICAL_NAN:
        bits = bits.masked_fill(is_nan, _CANONICAL_NAN[values.dtype])
    if size == 8:
        bits, first, size = bits.view(torch.int32), 2 * first, 4
    words = bits.long() & (256**size - 1)
    index = torch.arange(first, first + len(words), device=words.device)
    key = ((index + 1) * 0x9E3779B1 + (index >> 32) * 0x7FEB352D) & _WORD
    mixed = words ^ key
    mixed = ((mixed ^ (mixed >> 16)) * 0x85EBCA6B) & _WORD
    mixed = ((mixed ^ (mixed >> 13)) * 0xC2B2AE35) & _WORD
    return torch.sum((mixed ^ (mixed >> 16)) * (key | 0x80000001))


def _measure_part(values: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Apple's GPUs have no float64.
    wide = values.to(torch.float32 if values.is_mps else torch.float64)
    is_nan, is_finite = wide.isnan(), wide.isfinite()
    counts = [mask.sum() for mask in (is_nan, wide == math.inf, wide == -math.inf, wide == 0)]
    finite = wide.where(is_finite, 0)
    peak = finite.abs().max().clamp_min(torch.finfo(wide.dtype).tiny)
    scaled = finite / peak
    low, high = wide.where(is_finite, math.inf).min(), wide.where(is_finite, -math.inf).max()
    figures = [low, high, peak, scaled.sum(), scaled.square().sum()]
    return torch.stack([*counts, _digest(values, is_nan, first)]), torch.stack(figures)


def by_torch(tensor: torch.Tensor) -> Stats:
    if not tensor.numel():
        return 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,))
    starts = range(0, len(flat), _VALUES_AT_A_TIME)
    parts = [_measure_part(flat[start : start + _VALUES_AT_A_TIME], start) for start in starts]
    whole, figures = (torch.stack(side) for side in zip(*parts, strict=True))
    nan, pos_inf, neg_inf, zeros, digest = whole.sum(0).tolist()
    lows, highs, peaks, sums, squares = figures.T.tolist()
    count = len(flat) - nan - pos_inf - neg_inf
    if not count:
        return nan, pos_inf, neg_inf, zeros, 0.0, 0.0, 0.0, 0.0, digest % 2**64
    peak = max(peaks)
    mean = sum(part * (own / peak) for part, own in zip(sums, peaks, strict=True)) / count * peak
    rms = math.sqrt(sum(part * (own / peak) ** 2 for part, own in zip(squares, peaks, strict=True)) / count) * peak
    return nan, pos_inf, neg_inf, zeros, min(lows) + 0.0, max(highs) + 0.0, mean, rms, digest % 2**64


def of(tensor: torch.Tensor) -> Stats:
    """On any device, and by the CPU kernels where they can read it."""
    return _native.measure(tensor, _threads.threads()) if tensor.is_cpu else by_torch(tensor)
