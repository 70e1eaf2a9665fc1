"""How long a trace's answer takes through ssh, with 50 ms of delay and 5 MB/s. Needs Linux and `sshd`.

python benchmarks/remote.py .venv/bin/gradtape large.tape
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/helpers"))
from cluster import cluster

gradtape, trace = sys.argv[1], Path(sys.argv[2]).resolve()
size = sum(file.stat().st_size for file in [trace, *trace.rglob("*")])


def diagnose(address: str, variables: dict[str, str]) -> str:
    start = time.perf_counter()
    done = subprocess.run([gradtape, "diagnose", address], env=os.environ | variables, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return f"diagnose {time.perf_counter() - start:.1f} s"


def view(address: str, variables: dict[str, str]) -> str:
    """The viewer's own benchmark, up to its first figure."""
    command = ["cargo", "bench", "--quiet", "--bench", "viewer_speed", "--", address]
    variables = os.environ | variables
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True) as bench:
        assert bench.stdout is not None
        first = bench.stdout.readline()
        os.killpg(bench.pid, signal.SIGKILL)
    return " ".join(first.split())


for task in (diagnose, view):
    print(f"On this machine: {task(str(trace), {})}")
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(f"{folder}/ssh", gradtape, delay=0.05, bytes_per_second=5e6) as (line, variables),
    ):
        for turn in ("Through ssh", "And again"):
            line.received = 0
            print(f"{turn}: {task(f'cluster:{trace}', variables)}; {line.received / 1e6:.1f} of {size / 1e6:.0f} MB")
