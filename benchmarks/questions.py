"""The time, CPU time and peak memory of `info`, `diagnose`, `layers` and a page: the best of three runs. Needs Unix.

python benchmarks/questions.py target/release/gradtape small.tape large.tape
"""

import os
import subprocess
import sys
import tempfile
import time


def cost(command: list[str]) -> tuple[float, float, int]:
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


folder = tempfile.TemporaryDirectory()
FLAGS = {"info": [], "diagnose": [], "layers": [], "export": ["--format", "html", "-o", f"{folder.name}/run.html"]}
for trace in sys.argv[2:]:
    for verb, flags in FLAGS.items():
        seconds, cpu_seconds, kib = min(cost([sys.argv[1], verb, trace, *flags]) for _ in range(3))
        print(f"{verb} {trace}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {kib * 1024 / 1e6:.0f} MB", flush=True)
    print(f"The page takes {os.path.getsize(FLAGS['export'][-1]) / 1e6:.2f} MB")
