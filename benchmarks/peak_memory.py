"""The peak that gradtape reports for each workload, beside what PyTorch's profiler measures with nothing recording.

python benchmarks/peak_memory.py [WORKLOAD...]
"""

import sys
import tempfile

import torch
from torch.profiler import ProfilerActivity, profile
from train import WORKLOADS

import gradtape

STEPS = 2


def run(workload: str) -> None:
    torch.manual_seed(0)
    model, loss = WORKLOADS[workload]()
    # Pretrained weights may stay mapped from their file, where the profiler does not count them.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def profiled_peak(workload: str) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run(workload)
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def reported_peak(workload: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with gradtape.record(folder, quiet=True):
            run(workload)
        return int(gradtape.open(folder).diagnose()["memory"]["peak_bytes"])


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        measured, reported = profiled_peak(name), reported_peak(name)
        figures = f"profiler {measured / 2**20:8.1f} MiB   gradtape {reported / 2**20:8.1f} MiB"
        print(f"{name:12}{figures}   {reported / measured - 1:+.1%}", flush=True)
