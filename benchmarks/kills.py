"""Ends a recorded run at random moments, in each way that a job dies, and finds how much its trace lacks.

    python benchmarks/kills.py                  # 200 moments for each way
    python benchmarks/kills.py --moments 20 SIGTERM segfault

Runs are forked from one process that has imported PyTorch, so this needs Unix. Their traces are small enough to rotate,
and a step is kept now and then. Prints JSON, and exits 1 if a trace lacks more than a second.
"""

import argparse
import ctypes
import faulthandler
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports this, which would be most of each run.

import gradtape

WAYS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "Ctrl-C": lambda: os.kill(os.getpid(), signal.SIGINT),
    "segfault": lambda: ctypes.string_at(0),
    "os._exit": lambda: os._exit(1),
}
LONGEST_RUN_SECONDS = 2.5
BETWEEN_STEPS_SECONDS = 0.02
AT_ONCE = 10


def run(folder: Path, way: str, seconds: float) -> None:
    """Logs the time at which each step ends, and that of the death."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def die() -> None:
        os.write(log, f"death {time.monotonic()}\n".encode())
        WAYS[way]()

    model = torch.nn.Sequential(torch.nn.Linear(16, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with gradtape.record(folder / "run.tape", quiet=True, max_size="200kB"):
        timer = threading.Timer(seconds, die)
        while True:
            if random.random() < 0.2:
                gradtape.keep()
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            os.write(log, f"step {time.monotonic()}\n".encode())
            # On a busy machine the first step could take the whole run, and leave nothing to lose.
            if timer.ident is None:
                timer.start()
            time.sleep(BETWEEN_STEPS_SECONDS)


def lacking_seconds(folder: Path) -> float:
    """From the end of the first step that the trace lacks, to the death."""
    lines = [line.split() for line in (folder / "log").read_text().splitlines()]
    steps, [death] = ([float(at) for kind, at in lines if kind == wanted] for wanted in ("step", "death"))
    info = gradtape.open(folder / "run.tape").info()
    damage = [text for text in info["missing"] if "has no end" not in text and "middle of a chunk" not in text]
    if damage or info["steps"] > len(steps) + 1:
        sys.exit(f"after {len(steps)} steps, the trace is wrong: {info}")
    return max(death - steps[info["steps"]], 0) if info["steps"] < len(steps) else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--moments", type=int, default=200)
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=", ".join(WAYS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    chance, lacking = random.Random(0), {way: [] for way in options.ways}
    deaths = [(way, chance.uniform(0, LONGEST_RUN_SECONDS)) for way in options.ways for _ in range(options.moments)]
    for first in range(0, len(deaths), AT_ONCE):
        with tempfile.TemporaryDirectory() as root:
            runs = [(Path(tempfile.mkdtemp(dir=root)), *death) for death in deaths[first : first + AT_ONCE]]
            children = [multiprocessing.get_context("fork").Process(target=run, args=args) for args in runs]
            for child in children:
                child.start()
            for child, (folder, way, _) in zip(children, runs, strict=True):
                child.join()
                lacking[way].append(lacking_seconds(folder))
    print(json.dumps({way: {"opened": len(all), "most_seconds": round(max(all), 3)} for way, all in lacking.items()}))
    return int(max(map(max, lacking.values())) > 1)


if __name__ == "__main__":
    sys.exit(main())
