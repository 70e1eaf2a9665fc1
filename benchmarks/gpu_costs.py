#!/usr/bin/env python3
"""What statistics cost on a GPU, as far as that can be counted without one.

It counts calls to the stand-in driver, and instructions in the kernel's machine code for an H100.
Exits 0 if an op that writes makes one call to the driver, and a step waits once.
"""

import collections
import functools
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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


def machine_code() -> Code:
    flags = ["--gpu-name=sm_90", "--entry=measure_few", "-o=out.cubin"]
    subprocess.run([tool(PTXAS, "ptxas"), *flags, ROOT / "gpu/measure.ptx"], check=True)
    listing = subprocess.check_output([tool(NVDISASM, "nvdisasm"), "--print-code", "out.cubin"], encoding="utf-8")
    texts, places = [], {}
    for label, text in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]+\*/\s+(.*?) ?;", listing, re.MULTILINE):
        places[label] = len(texts)
        texts += [text] * bool(text)
    return [(text, [places[to] for to in re.findall(r"\.L_\w+", text) if re.search("BR[AX]", text)]) for text in texts]


def turns(code: Code) -> Iterator[list[str]]:
    """For each loop, the longest way through it that adds to a digest."""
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
            return [text, *max(ways, key=len)] if ways else None

        if starts and starts[0] < end and (found := way(starts[0], False)):
            yield found


def vector_loops() -> dict[int, int]:
    """The most instructions in a turn, by the bytes of an element. Each element takes two comparisons."""
    found: dict[int, int] = collections.defaultdict(int)
    for turn in turns(machine_code()):
        elements = sum("FMNMX" in text for text in turn) // 2
        if elements in (16, 32, 64):
            found[VECTOR_BYTES_IN_A_TURN // elements] = max(found[VECTOR_BYTES_IN_A_TURN // elements], len(turn))
    return found


def main() -> int:
    sys.setrecursionlimit(100_000)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(PROGRAM, encoding="utf-8")
        waits, *calls = map(float, on_stand_in("--record", "train.py", log="calls.log", lag=1000).stdout.split())
        print(f"waits in a step: {waits:g}")
        for what, count in zip(CALLS, calls, strict=True):
            print(f"calls to the driver for {what}: {count:g}")
        for size, length in sorted(vector_loops().items(), reverse=True):
            print(f"instructions for each byte of {8 * size}-bit floats: at most {length / VECTOR_BYTES_IN_A_TURN:.1f}")
        os.chdir(ROOT)
    return 0 if (waits, calls[0]) == (1, 1) else 1


if __name__ == "__main__":
    sys.exit(main())
