"""The engine beside PyTorch eager, at equal threads: matmul, a distilgpt2 step, an LSTM step, and recording.

Each contender is a process of its own, and they take turns at single steps, so that noise falls on all alike. The
mean of the steps after two warm-up ones counts.
Memory is the peak resident size (Linux), less what PyTorch's imports take.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MATMUL_SIZES = (256, 384, 512, 768, 1024, 1536, 2048)
WARM_UP = 2
# Both sides spin for a while after their work, which must not fall into the other's turn.
SETTLING_SECONDS = 0.05


def resident_bytes(process: int | str, field_name: str) -> int:
    found = re.search(rf"{field_name}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) << 10 if found else 0


def torch_step(workload: list[str]) -> Callable[[], object]:
    import torch
    import train

    if workload[0] == "matmul":
        size, repeats = map(int, workload[1:])
        left, right = torch.randn(2, size, size)
        return lambda: [torch.mm(left, right).shape for _ in range(repeats)]
    model, loss = train.WORKLOADS[workload[0]]()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    return lambda: (optimizer.zero_grad(), loss().backward(), optimizer.step())


def serve_torch(workload: list[str], threads: int) -> None:
    import torch
    from transformers import GPT2LMHeadModel  # noqa: F401

    torch.set_num_threads(threads)
    print(resident_bytes("self", "VmRSS"), flush=True)
    step = torch_step(workload)
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)


@dataclass
class Contender:
    process: "subprocess.Popen[str]"
    imports_bytes: int = 0
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def step(self) -> None:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        self.seconds.append(float(self.process.stdout.readline()))
        self.peak_bytes = resident_bytes(self.process.pid, "VmHWM") - self.imports_bytes
        time.sleep(SETTLING_SECONDS)

    @property
    def typical(self) -> float:
        return statistics.fmean(self.seconds[WARM_UP:])


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Contender]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield Contender(process, int(process.stdout.readline()) if command[0] == sys.executable else 0)


def race(commands: list[list[str]], steps: int) -> list[Contender]:
    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(started(command)) for command in commands]
        for _ in range(WARM_UP + steps):
            for contender in contenders:
                contender.step()
    return contenders


def build_worker() -> str:
    command = ["cargo", "build", "--release", "--workspace", "--example=engine_worker", "--message-format=json"]
    messages = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return str(next(path for message in reversed(messages) if (path := json.loads(message).get("executable"))))


def report(what: str, ratio: float, bound: float, detail: str, *, at_least: bool = False) -> bool:
    met = ratio >= bound if at_least else ratio <= bound
    print(f"{what:<28}{ratio:5.2f}x  {'met' if met else 'MISSED'} {'>=' if at_least else '<='} {bound:<5} {detail}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["matmul", "gpt2", "lstm"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_torch(args.serve, args.threads)
        return 0

    engine = [build_worker(), "--threads", str(args.threads)]
    pytorch = [sys.executable, __file__, "--threads", str(args.threads), "--serve"]
    met = []
    for size in MATMUL_SIZES if args.only in (None, "matmul") else ():
        repeats = max(1, 2**32 // size**3)
        workload = ["matmul", str(size), str(repeats)]
        ours, theirs = race([engine + workload, pytorch + workload], args.steps)
        speeds = " against ".join(f"{2 * size**3 * repeats / side.typical / 1e9:.0f}" for side in (ours, theirs))
        met.append(
            report(f"matmul {size}, speed", theirs.typical / ours.typical, 0.9, f"{speeds} GFLOP/s", at_least=True)
        )

    def compare_times(what: str, ours: Contender, theirs: Contender, bound: float) -> None:
        detail = f"{ours.typical * 1000:.0f} against {theirs.typical * 1000:.0f} ms"
        met.append(report(what, ours.typical / theirs.typical, bound, detail))

    if args.only in (None, "lstm"):
        ours, theirs = race([[*engine, "lstm"], [*pytorch, "lstm"]], args.steps)
        compare_times("LSTM step, time", ours, theirs, 1.5)
    if args.only in (None, "gpt2"):
        from huggingface_hub import snapshot_download

        workload = [
            "gpt",
            "--weights",
            snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.safetensors"]),
        ]
        with tempfile.TemporaryDirectory() as folder:
            recording = [*engine, "--record", str(Path(folder, "run.tape")), *workload]
            ours, theirs, recorded = race([engine + workload, [*pytorch, "gpt2"], recording], args.steps)
        compare_times("distilgpt2 step, time", ours, theirs, 1.25)
        detail = f"{ours.peak_bytes >> 20} against {theirs.peak_bytes >> 20} MiB"
        met.append(report("distilgpt2 step, memory", ours.peak_bytes / theirs.peak_bytes, 1.25, detail))
        compare_times("distilgpt2 step, recorded", recorded, ours, 1.1)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
