#!/usr/bin/env python3
"""What `gradtape record` costs a model under torch.compile: step time, peak memory, and a start with warm caches.

Each kind of run fills the compiler's caches once. Then they take turns, and the least of each figure counts.
Exits 0 if every ratio meets its target and recording left the final weights as they were.
"""

import argparse
import sys

from overhead import STEPS_AND_TARGET, run

TARGETS = {"step_s": 1.05, "peak_mb": 1.1, "start_s": 1.25}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", nargs="?", default="gpt2", choices=STEPS_AND_TARGET)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def both() -> list[dict]:
        return [run(options.workload, watcher, "--compile") for watcher in ("none", "gradtape")]

    both()
    plain, recorded = zip(*(both() for _ in range(options.rounds)), strict=True)
    met = len({result["weights"] for result in plain + recorded}) == 1
    print("The weights are the same." if met else "THE WEIGHTS DIFFER.")
    for figure, target in TARGETS.items():
        before, after = (min(result[figure] for result in results) for results in (plain, recorded))
        print(f"{figure}: {before:.2f} unwatched, {after:.2f} recorded, {after / before:.2f}x (target {target})")
        met &= after / before <= target
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
