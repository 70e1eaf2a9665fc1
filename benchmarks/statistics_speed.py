"""The time of statistics and digest, as a ratio to `torch.sum` of the same f32 tensor at equal threads.

Run it on a quiet machine. The two alternate, and the fastest call of each counts.
"""

import sys
import time
from collections.abc import Callable

import torch

from gradtape import _native
from gradtape._torch import _threads

SIZES = {"16 KiB": 16 << 10, "256 KiB": 256 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
SECONDS_FOR_EACH = 2.0
TARGET_SIZE, TARGET_RATIO = "256 MiB", 2.0


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(size_bytes: int) -> tuple[float, float]:
    tensor, threads = torch.randn(size_bytes // 4), _threads.threads()
    ours, theirs = [], []
    end = time.perf_counter() + SECONDS_FOR_EACH
    while time.perf_counter() < end:
        ours.append(seconds(lambda: _native.measure(tensor, threads)))
        theirs.append(seconds(tensor.sum))
    return min(ours), min(theirs)


def main() -> int:
    met = True
    for count in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(count)
        for name, size_bytes in SIZES.items():
            ours, theirs = fastest(size_bytes)
            print(f"{count} threads {name:>8}: {ours / theirs:5.2f}x torch.sum, {size_bytes / ours / 1e9:5.1f} GB/s")
            met &= name != TARGET_SIZE or ours <= TARGET_RATIO * theirs
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
