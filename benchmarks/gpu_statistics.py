#!/usr/bin/env python3
"""The time of the kernel for statistics and digest on an NVIDIA GPU, as a ratio to `torch.sum` of the same 1 GiB.

PyTorch's profiler times both on the device. Exits 0 if each dense float tensor meets the target.
"""

import statistics
import sys
import tempfile

import torch

import gradtape

BYTES, ROUNDS, TARGET = 1 << 30, 10, 1.25


def tensors() -> dict[str, torch.Tensor]:
    dtypes = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
    dense = {name: torch.randn(BYTES // it.itemsize, dtype=it, device="cuda") for name, it in dtypes.items()}
    return dense | {"bf16, channels last": dense["bf16"].clone().view(-1, 32, 32, 256).permute(0, 3, 1, 2)}


def microseconds(tensor: torch.Tensor, folder: str) -> tuple[float, float]:
    """Ours, and those of the sum."""
    with gradtape.record(f"{folder}/run.tape", quiet=True):
        tensor.neg_()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(ROUNDS):
                tensor.neg_().sum()
            torch.cuda.synchronize()

    def median(word: str) -> float:
        times = sorted(event.device_time for event in profile.events() if word in event.name)
        return statistics.median(times[-ROUNDS:])

    return median("measure_"), median("reduce_kernel")


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        for name, tensor in tensors().items():
            ours, theirs = microseconds(tensor, folder)
            print(f"{name}: {ours / theirs:.2f}x torch.sum, {BYTES / ours / 1e3:.0f} GB/s")
            met &= ours <= TARGET * theirs or not tensor.is_contiguous()
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
