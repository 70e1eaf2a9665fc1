#!/usr/bin/env python3
"""What `gradtape record` costs a Keras model on TensorFlow and on JAX, beside each framework's own checks.

Run it with a Python that has gradtape and `pip install --group arrays`. Runs take turns, and the least of each figure
counts. Exits 0 if every step meets the target and recording left the final weights as they were.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TRAIN = str(Path(__file__).with_name("keras_train.py"))
PEERS = {"tensorflow": ["enable_check_numerics", "enable_dump_debug_info"], "jax": ["jax_debug_nans"]}
TARGET = 1.1


def run(backend: str, workload: str, watcher: str) -> dict[str, Any]:
    args = ["-m", "gradtape", "record", TRAIN] if watcher == "gradtape" else [TRAIN, "--watch", watcher]
    with tempfile.TemporaryDirectory() as directory:
        variables = os.environ | {"KERAS_BACKEND": backend}
        done = subprocess.run(
            [sys.executable, *args, workload], cwd=directory, env=variables, stdout=subprocess.PIPE, check=True
        )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*", default=list(PEERS))
    parser.add_argument("--peers", action="store_true", help="run each of them once too")
    parser.add_argument("--workloads", nargs="+", default=["lstm", "transformer"], help="or wide, for its memory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    met = True
    for backend, workload in itertools.product(options.backends, options.workloads):
        rounds = [[run(backend, workload, it) for it in ("none", "gradtape")] for _ in range(options.rounds)]
        is_same = all(plain["weights"] == recorded["weights"] for plain, recorded in rounds)
        print(f"{workload} on {backend}:", "the weights are the same" if is_same else "THE WEIGHTS DIFFER")
        least = {
            figure: [min(it[figure] for it in runs) for runs in zip(*rounds, strict=True)]
            for figure in ("step_s", "start_s", "peak_mb")
        }
        for figure, (plain, recorded) in least.items():
            print(f"  {figure}: {plain:.3f} unwatched, {recorded:.3f} recorded, {recorded / plain:.2f}x", flush=True)
        (plain, recorded), state = least["peak_mb"], rounds[0][0]["state_mb"]
        print(f"  the peak grows by {(recorded - plain) / state:.2f}x the {state:.0f} MB of state", flush=True)
        plain, recorded = least["step_s"]
        for peer in PEERS[backend] if options.peers else []:
            print(f"  step_s with {peer}: {run(backend, workload, peer)['step_s'] / plain:.2f}x", flush=True)
        met &= is_same and recorded <= TARGET * plain
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
