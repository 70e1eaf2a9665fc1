"""Sets up `.venv` with PyTorch and a fresh build of gradtape, and runs the Rust and Python tests.

Arguments go to pytest. `--full` runs the long suites whole, in place of a seeded sample.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    # One interpreter for every build, so that they all share the target folder's work.
    if code := subprocess.run(command, cwd=ROOT, env=os.environ | {"PYO3_PYTHON": str(PYTHON)}).returncode:
        sys.exit(code)


if not PYTHON.exists():
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
run(PYTHON, "-m", "pip", "install", "--quiet", "pip>=25.1")
run(PYTHON, "-m", "pip", "install", "--quiet", "--group", "test")
run(PYTHON, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", ".")
run("cargo", "test", "--release", "--locked", "--workspace", "--", *["--include-ignored"] * ("--full" in sys.argv))
run(PYTHON, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *sys.argv[1:])
