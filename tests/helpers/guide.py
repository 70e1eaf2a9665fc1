"""Running the commands of a page of the manual, and holding them to the output that it shows."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guide"
# These move with the processor, the framework's release and the disk.
FIGURE, COUNT = r"-?\d+(\.\d+(e-?\d+)?|e-?\d+)( [KMGT]iB)?", r"[\d,]+ (ops|allocations|B)\b"
VARYING = re.compile(rf"{FIGURE}|{COUNT}|\bop \d+|\d+(?= +(forward|optimizer) +aten)|[ ▁-█]*[▁-█]")


def examples_in(page):
    """Each command of its `console` blocks, with the lines below it."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [example.partition("\n")[::2] for block in blocks for example in re.split(r"(?m)^\$ ", block)[1:]]


def plain(text):
    """Output is wrapped and aligned to its terminal."""
    return " ".join(VARYING.sub(" # ", text).split())


def is_shown(output, shown):
    """A line of `...` stands for any text."""
    parts = (re.escape(plain(part)) for part in re.split(r"(?m)^ *\.\.\.$", shown))
    return re.fullmatch(".*".join(parts), plain(output)) is not None


def assert_is_true(page):
    """In the working folder, which gets the examples."""
    shutil.copytree(ROOT / "examples/python", ".", dirs_exist_ok=True)
    variables = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    assert examples_in(page), "a page shows at least one command"
    for line, shown in examples_in(page):
        line = line.replace("../../", f"{ROOT}/")
        done = subprocess.run(line, shell=True, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = done.stdout.decode().replace(f"{ROOT}/", "../../")
        assert is_shown(output, shown), f"$ {line}\n{output}"
