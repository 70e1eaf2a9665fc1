#!/usr/bin/env python3
"""Checks gradtape on a real NVIDIA GPU: the engine, the PyTorch front end, runs with known answers, and the overhead.

Run it from a checkout, with the Python that has gradtape and PyTorch. It needs no network. It writes one zip file with
every answer, figure and small trace, and exits 1 if anything fails.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from checks import adapter, cases

import gradtape

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
WORKLOADS = ["gpt2", "llama", "resnet", "lstm", "bert"]
MOST_SECONDS, MOST_SECONDS_FOR_ONE = 520, 150
LARGEST_KEPT_FOLDER = 4 << 20
# Each check has a process group of its own, which the terminal's Ctrl-C does not reach.
INTERRUPTED = threading.Event()


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]
    is_timed: bool = False
    """Then it has the GPU to itself."""


def jobs() -> list[Job]:
    overhead = [str(BENCHMARKS / "gpu_overhead.py"), "--kernels"]
    return [
        *(Job(f"cases/{it}", [cases.__file__, it]) for it in cases.CASES),
        *(Job(f"adapter/{it}", [adapter.__file__, it], it in adapter.TIMED) for it in adapter.NAMES + adapter.TIMED),
        Job("speed/statistics", [str(BENCHMARKS / "gpu_statistics.py")], is_timed=True),
        *(Job(f"speed/{it}", [*overhead, it], is_timed=True) for it in WORKLOADS),
    ]


def run(job: Job, folder: Path, deadline: float) -> tuple[bool, str]:
    """Whether all is as expected, and a line that says so."""
    folder.mkdir(parents=True)
    began, output = time.monotonic(), folder / "output.txt"
    with output.open("wb") as file:
        command = [sys.executable, *job.arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file, start_new_session=True)
        end = min(began + MOST_SECONDS_FOR_ONE, deadline)
        while process.poll() is None and time.monotonic() < end and not INTERRUPTED.is_set():
            time.sleep(0.05)
    said = output.read_text("utf-8", "replace").strip()[-3000:]
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        outcome, said = "FAILED", f"it {'was interrupted' if INTERRUPTED.is_set() else 'ran out of time'}. {said}"
    elif missing := re.search(r"No module named '\w+'", said if process.returncode else ""):
        outcome, said = "skipped", missing[0]
    else:
        outcome = "FAILED" if process.returncode else "ok"
    line = f"{outcome:8}{job.name} ({time.monotonic() - began:.0f} s) {said}"
    print(line, flush=True)
    return outcome != "FAILED", line


def pack(root: Path, archive: Path, report: str) -> None:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("report.txt", report)
        for entry in sorted(root.glob("*/*/*")):
            files = [path for path in [entry, *entry.rglob("*")] if path.is_file()]
            if sum(path.stat().st_size for path in files) <= LARGEST_KEPT_FOLDER:
                for path in files:
                    packed.write(path, path.relative_to(root))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the checks to run, such as cases or lstm")
    parser.add_argument("-o", "--output", type=Path, default="gpu-check.zip")
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="after which the remaining checks fail")
    options = parser.parse_args()
    chosen = [job for job in jobs() if any(part in job.name for part in options.only or [""])]
    for part in options.only:
        if not any(part in job.name for job in chosen):
            parser.error(f"no check has {part!r} in its name")
    deadline = time.monotonic() + options.seconds
    if not torch.cuda.is_available():
        parser.exit(2, f"PyTorch {torch.__version__} finds no CUDA GPU.\n")
    versions = f"gradtape {gradtape.__version__}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    print(heading := f"{versions}, {torch.cuda.get_device_name()}", flush=True)
    signal.signal(signal.SIGINT, lambda *_: INTERRUPTED.set())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root, ThreadPoolExecutor(os.cpu_count()) as pool:

        def run_in_folder(job: Job) -> tuple[bool, str]:
            return run(job, Path(root, job.name), deadline)

        results = list(pool.map(run_in_folder, [job for job in chosen if not job.is_timed]))
        results += [run_in_folder(job) for job in chosen if job.is_timed]
        pack(Path(root), options.output, "\n".join([heading, *(line for _, line in results)]))
    failures = sum(not is_right for is_right, _ in results)
    print(f"{failures} of {len(results)} failed. {options.output} has the answers, figures and traces.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
