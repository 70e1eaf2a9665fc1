#!/usr/bin/env python3
"""What statistics cost on a GPU, as far as that can be counted without one.

    gpu_costs.py                      # calls to the stand-in driver, and the kernel's machine code for an H100
    gpu_costs.py --before 6b99eab     # the machine code of that revision too

Exits 0 if an op that writes makes one call to the driver, and a step waits once.
"""

import argparse
import collections
import functools
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/helpers"))
from devices import on_stand_in  # noqa: E402

PTXAS, NVDISASM = "nvidia-cuda-nvcc==13.0.88", "nvidia-cuda-nvdisasm==13.2.86"
VECTOR_BYTES_IN_A_TURN = 64
DIGEST_FACTOR = "-0x7a143595"
Code = list[tuple[str, list[int]]]
"""Each instruction, and the places that it may branch to."""

PROGRAM = """
import pathlib, torch, gradtape, stand_in
def counts():
    return stand_in.driver.fakeCallCount(), pathlib.Path("calls.log").read_text().count("wait")

def cost(work, rounds):
    for _ in range(4):
        work()
    before = counts()
    for _ in range(rounds):
        work()
    return [(now - then) / rounds for now, then in zip(counts(), before)]

def step():
    layer(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 4, 8)
optimizer, many = torch.optim.SGD(layer.parameters(), foreach=True), [torch.ones(3) for _ in range(400)]
print(cost(step, 8)[1])
for work in [lambda: x * 2, x.aminmax, x.mT.detach, lambda: torch._foreach_neg(many)]:
    print(cost(work, 16)[0])
"""
CALLS = ["an op that writes", "an op with two results", "a view", "a _foreach_ op on 400 tensors"]


def tool(package: str, name: str) -> Path:
    folder = runpy.run_path(str(ROOT / "gpu/build_ptx.py"))["installed"](package)
    return next(path for path in folder.rglob(f"{name}*") if path.stem == name and path.is_file())


def machine_code(ptx: bytes, kernel: str) -> Code:
    Path("in.ptx").write_bytes(ptx)
    subprocess.run(
        [tool(PTXAS, "ptxas"), "--gpu-name=sm_90", f"--entry={kernel}", "-o=out.cubin", "in.ptx"], check=True
    )
    listing = subprocess.check_output([tool(NVDISASM, "nvdisasm"), "--print-code", "out.cubin"], encoding="utf-8")
    texts, places = [], {}
    for label, text in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]+\*/\s+(.*?) ?;", listing, re.MULTILINE):
        places[label] = len(texts)
        texts += [text] * bool(text)
    return [(text, [places[to] for to in re.findall(r"\.L_\w+", text) if re.search("BR[AX]", text)]) for text in texts]


def turns(code: Code, pick: Callable[..., list[str]]) -> Iterator[list[str]]:
    """For each loop, the longest or the shortest way through it that adds to a digest."""
    for end, (_, starts) in enumerate(code):

        @functools.cache
        def way(at: int, has_digest: bool, end: int = end) -> list[str] | None:
            text, targets = code[at]
            has_digest |= DIGEST_FACTOR in text
            if at == end:
                return [text] if has_digest else None
            goes_on = text.startswith("@") or not re.match(r"BRA `|BRX|EXIT", text)
            onward = [it for it in [at + 1] * goes_on + targets if at < it <= end]
            ways = [found for it in onward if (found := way(it, has_digest))]
            return [text, *pick(ways, key=len)] if ways else None

        if starts and starts[0] < end and (found := way(starts[0], False)):
            yield found


def vector_loops() -> dict[int, int]:
    """The most instructions in a turn, by the bytes of an element. Each element takes two comparisons."""
    found: dict[int, int] = collections.defaultdict(int)
    for turn in turns(machine_code((ROOT / "gpu/measure.ptx").read_bytes(), "measure_few"), max):
        elements = sum("FMNMX" in text for text in turn) // 2
        if elements in (16, 32, 64):
            found[VECTOR_BYTES_IN_A_TURN // elements] = max(found[VECTOR_BYTES_IN_A_TURN // elements], len(turn))
    return found


def scalar_loop(revision: str) -> int:
    """The fewest instructions for one element, in the kernel that took them one at a time."""
    ptx = subprocess.check_output(["git", "show", f"{revision}:gpu/kernels.ptx"], cwd=ROOT)
    return min(map(len, turns(machine_code(ptx, "measure"), min)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--before", metavar="REVISION")
    before = parser.parse_args().before
    sys.setrecursionlimit(100_000)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(PROGRAM, encoding="utf-8")
        waits, *calls = map(float, on_stand_in("--record", "train.py", log="calls.log", lag=1000).stdout.split())
        print(f"waits in a step: {waits:g}")
        for what, count in zip(CALLS, calls, strict=True):
            print(f"calls to the driver for {what}: {count:g}")
        loops, earlier = vector_loops(), scalar_loop(before) if before else None
        for size, length in sorted(loops.items(), reverse=True):
            then = f", and at least {earlier / size:.1f} before" if earlier else ""
            now = length / VECTOR_BYTES_IN_A_TURN
            print(f"instructions for each byte of {8 * size}-bit floats: at most {now:.1f}{then}")
        os.chdir(ROOT)
    return 0 if (waits, calls[0]) == (1, 1) else 1


if __name__ == "__main__":
    sys.exit(main())
