"""Statistics and digest by a framework's own ops, for memory that the CPU kernels cannot read.

This follows docs/reference/statistics.md.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Stats = tuple[int, int, int, int, float, float, float, float, int]
"""Counts of NaN, Inf, -Inf and zeros; min, max, mean and RMS; the digest."""

_CANONICAL_NAN = {
    "f64": 0x7FF8000000000000,
    "f32": 0x7FC00000,
    "bf16": 0x7FC0,
    "f16": 0x7E00,
    "f8e4m3fn": 0x7F,
    "f8e5m2": 0x7F,
}
_WORD = 0xFFFFFFFF


class Namespace(NamedTuple):
    """The few functions that it takes, as a framework has them."""

    count: Callable[[Any], Any]
    arange: Callable[[Any], Any]
    """As many 64-bit integers as a vector has elements."""
    where: Callable[..., Any]
    stack: Callable[..., Any]
    shift: Callable[[Any, int], Any]
    sum: Callable[[Any], Any]
    min: Callable[[Any], Any]
    max: Callable[[Any], Any]


def _digest(ops: Namespace, words: Any, index: Any) -> Any:
    """Products and the sum wrap around in int64 just as they would unsigned."""
    key = ((index + 1) * 0x9E3779B1 + ops.shift(index, 32) * 0x7FEB352D) & _WORD
    mixed = words ^ key
    mixed = ((mixed ^ ops.shift(mixed, 16)) * 0x85EBCA6B) & _WORD
    mixed = ((mixed ^ ops.shift(mixed, 13)) * 0xC2B2AE35) & _WORD
    return ops.sum((mixed ^ ops.shift(mixed, 16)) * (key | 0x80000001))


def sums(ops: Namespace, wide: Any, bits: Any, dtype: str, size: int, first: int = 0) -> tuple[Any, Any]:
    """Of a vector from element `first` on, given as float64 and as its bits in int64. An element takes `size` bytes."""
    is_nan, is_finite, index = wide != wide, abs(wide) < math.inf, ops.arange(bits) + first
    if dtype in _CANONICAL_NAN:
        bits = ops.where(is_nan, bits * 0 + _CANONICAL_NAN[dtype], bits)
    if size == 8:
        digest = _digest(ops, bits & _WORD, index * 2) + _digest(ops, ops.shift(bits, 32) & _WORD, index * 2 + 1)
    else:
        digest = _digest(ops, bits & (256**size - 1), index)
    counts = [ops.count(mask) for mask in (is_nan, wide == math.inf, wide == -math.inf, wide == 0)]
    zero = ops.sum(wide[:0])
    finite = ops.where(is_finite, wide, zero)
    peak = ops.max(abs(finite))
    scaled = finite / ops.where(peak > 0, peak, zero + 1)
    low, high = (
        ops.min(ops.where(is_finite, wide, zero + math.inf)),
        ops.max(ops.where(is_finite, wide, zero - math.inf)),
    )
    return ops.stack([*counts, digest]), ops.stack([low, high, peak, ops.sum(scaled), ops.sum(scaled * scaled)])


def finish(wholes: Sequence[Sequence[int]], figures: Sequence[Sequence[float]], elements: int) -> Stats:
    """From the sums of each part of a vector."""
    nan, pos_inf, neg_inf, zeros, digest = map(sum, zip(*wholes, strict=True))
    if not (count := elements - nan - pos_inf - neg_inf):
        return nan, pos_inf, neg_inf, zeros, 0.0, 0.0, 0.0, 0.0, digest % 2**64
    lows, highs, peaks, totals, squares = zip(*figures, strict=True)
    peak = max(peaks) or 1.0
    mean = sum(part * (own / peak) for part, own in zip(totals, peaks, strict=True)) / count * peak
    rms = math.sqrt(sum(part * (own / peak) ** 2 for part, own in zip(squares, peaks, strict=True)) / count) * peak
    return nan, pos_inf, neg_inf, zeros, min(lows) + 0.0, max(highs) + 0.0, mean, rms, digest % 2**64
