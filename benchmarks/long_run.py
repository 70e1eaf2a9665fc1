"""The recorder's memory and cost over a long run, in each tenth of it.

    python benchmarks/long_run.py --steps 100000 --max-size 20MB

The cost is the CPU time of all threads. Memory is read from /proc, so this needs Linux.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch

import gradtape


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--max-size", default="20MB")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tenth = options.steps // 10
    with tempfile.TemporaryDirectory() as folder:
        with gradtape.record(folder, quiet=True, max_size=options.max_size):
            for part in range(1, 11):
                start = time.process_time()
                for _ in range(tenth):
                    optimizer.zero_grad()
                    (model(torch.randn(32, 16)) - torch.randn(32, 1)).square().mean().backward()
                    optimizer.step()
                cost = (time.process_time() - start) / tenth * 1e6
                print(f"step {part * tenth}: {cost:.0f} us a step, {resident_mib():.1f} MiB resident", flush=True)
        info = gradtape.open(folder).info()
        summary = sum(path.stat().st_size for path in Path(folder).rglob("summary.*"))
        print(f"{info['ops']} ops, {info['bytes']} bytes, of which {summary / info['steps']:.0f} a step are summary")


if __name__ == "__main__":
    main()
