"""Records a fixed corpus with two builds, and prints where they differ. Exits 1 if they do.

It compares exit codes, op sequences, digests, passes, kept steps, `diagnose --json`, and `replay --json` on both
backends. The new build is the one in the Python that runs this. What the base made of each case is cached.
"""

import argparse
import contextlib
import functools
import gzip
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "helpers"))

import builds
import observations
from comparison import differences_from
from corpus import Case, corpus
from observations import Build, Observation, warmed

ROOT = Path(__file__).resolve().parent.parent
MOST_SHOWN = 8


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    base, add = parser.add_mutually_exclusive_group(), parser.add_argument
    base.add_argument("revision", nargs="?", default="HEAD", help="the base, which is built (default: HEAD)")
    base.add_argument("--base-python", metavar="PATH", type=os.path.abspath, help="a Python that has the base")
    add("-k", "--only", metavar="TEXT", nargs="+", help="the cases with one of these in their names, as in nan/ok_")
    add("--large", action="store_true", help="also the pretrained models")
    add("--env", metavar="NAME=VALUE", type=assignment, action="append", default=[], help="for the new build only")
    add("--all", action="store_true", help=f"show more than {MOST_SHOWN} differences of a case")
    add("--cache", metavar="FOLDER", type=Path, default=ROOT / "target/net", help="(default: target/net)")
    return parser


def cached(folder: Path, case: Case, build: Callable[[], Build]) -> Observation:
    sources = [Path(observations.__file__), observations.READER, *filter(None, [case.script])]
    key = hashlib.sha256(b"".join([repr(case.command).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    path = folder / f"{case.name}-{key}.json.gz"
    if path.exists():
        return json.loads(gzip.decompress(path.read_bytes()))
    seen = build().observe(case)
    # Two builds that both fail to run a case would agree.
    if (verdict := seen["diagnose"].get("verdict")) is None or "ops" not in seen:
        sys.exit(f"The base left no readable trace of {case.name}: {seen}")
    if verdict != case.expected.get("verdict", verdict):
        print(f"{case.name}: the base says {verdict}, where {case.expected['verdict']} is right", file=sys.stderr)
        return seen
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(gzip.compress(json.dumps(seen).encode(), 1))
    partial.replace(path)
    return seen


def main() -> int:
    parser, began = command_line(), time.monotonic()
    options = parser.parse_args()
    cases = [case for case in corpus(large=options.large) if any(text in case.name for text in options.only or [""])]
    if not cases:
        parser.error("no case has such a name")
    base_python = options.base_python or builds.built(ROOT, options.revision, options.cache.resolve())
    folder, differing = options.cache / builds.identity(base_python), 0
    with contextlib.ExitStack() as servers:
        build_in = functools.cache(lambda python: servers.enter_context(warmed(python)))
        for case in cases:
            base = cached(folder, case, lambda: build_in(base_python))
            observe = functools.partial(build_in(sys.executable).observe, case, dict(options.env))
            if found := differences_from(base, observe):
                differing += 1
                if not options.all and len(found) > MOST_SHOWN:
                    found[MOST_SHOWN:] = [f"and {len(found) - MOST_SHOWN} more"]
                print(case.name, *found, sep="\n  ", flush=True)
    print(f"{differing} of {len(cases)} cases differ ({time.monotonic() - began:.0f} s)")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
