"""Running the Windows programs."""

import json
import os
import subprocess
from pathlib import Path

PYTHON = Path(os.environ["WINDOWS_PYTHON"])
INSTALLED = PYTHON / "Scripts/gradtape.exe"
EXECUTABLE = PYTHON / "Lib/site-packages/gradtape/gradtape.exe"


def start(program, *args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(["wine", program, *map(str, args)], encoding="utf-8", errors="replace", **pipes | options)


def run(program, *args, status=0, **options):
    """Gives its output and its errors."""
    with start(program, *args, **options) as process:
        output = process.communicate(timeout=900)
    assert process.returncode in (status if isinstance(status, tuple) else (status,)), output
    return output


def ask(*args, program=EXECUTABLE):
    return json.loads(run(program, *args, "--json", status=(0, 1))[0])
