"""Sets up `.venv` with PyTorch and a fresh build of gradtape, and runs the Rust and Python tests.

Arguments go to pytest. `--full` runs the long suites whole, in place of a seeded sample. `--oldest` then also installs
the wheel beside the oldest PyTorch that it supports, in `.venv-oldest`, and runs the front end's tests there.

Unless the arguments choose some tests, those of JAX and TensorFlow run too: in `.venv-arrays`, which has no PyTorch,
and with `--full` also on their oldest versions.
"""

import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TESTS = [
    "debugger/test_mechanisms.py",
    "debugger/test_runtime_errors.py",
    "pytorch/test_accessors.py",
    "pytorch/test_compiled.py::test_a_model_with_dropout_is_explained_and_replays[on time]",
    "pytorch/test_compiled.py::test_a_warm_cache_gives_the_right_file_and_line",
    "pytorch/test_fan_in.py",
    "pytorch/test_modules.py::test_a_deep_graph_is_freed_without_overflowing_the_stack",
    "pytorch/test_modules.py::test_fast_paths_and_modules_that_pytorch_has_no_samples_for",
    "pytorch/test_recording.py",
    "recorder/test_keyframes.py",
]


def python_in(environment: str) -> Path:
    return ROOT / environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command: str | Path, **more_variables: str) -> None:
    print("+", *command, flush=True)
    # One interpreter for every build, so that they all share the target folder's work.
    variables = os.environ | {"PYO3_PYTHON": str(python_in(".venv"))} | more_variables
    # PyTorch's idle threads would spin on the core that the other test process needs.
    variables["OMP_WAIT_POLICY"] = "PASSIVE"
    # Packages are installed without bytecode, since the tests import few of their modules, and those very often.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if code := subprocess.run(command, cwd=ROOT, env=variables).returncode:
        sys.exit(code)


def new_environment(environment: str) -> Path:
    python = python_in(environment)
    if not python.exists():
        venv.create(ROOT / environment, with_pip=True, symlinks=os.name != "nt")
    run(python, "-m", "pip", "install", "--quiet", "pip>=25.1")
    return python


def install(python: Path, group: str) -> Path:
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--group", group)
    return python


def with_wheel(python: Path, wheel: Path) -> Path:
    run(python, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", wheel)
    return python


def test_pytorch(python: Path, *arguments: str) -> None:
    run(python, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *arguments)


def test_backends(pythons: dict[str, Path]) -> None:
    """Keras takes one backend in a process."""
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "--confcutdir=tests/arrays", "tests/arrays"]
    with ThreadPoolExecutor(2) as backends:
        list(backends.map(lambda name: run(pythons[name], *pytest, KERAS_BACKEND=name), pythons))


is_full, arguments = "--full" in sys.argv, [argument for argument in sys.argv[1:] if argument != "--oldest"]
has_arrays = set(arguments) <= {"--full"}
groups = ["oldest"] * ("--oldest" in sys.argv) + ["arrays", "oldest-arrays"][: has_arrays * (1 + is_full)]
python = new_environment(".venv")
with tempfile.TemporaryDirectory() as wheels, ThreadPoolExecutor(1) as downloads:
    newest = downloads.submit(install, python, "test")
    others = {group: downloads.submit(install, new_environment(f".venv-{group}"), group) for group in groups}
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", wheels, ".")
    [wheel] = Path(wheels).glob("*.whl")
    run("cargo", "test", "--release", "--locked", "--workspace", "--", *["--include-ignored"] * is_full)
    test_pytorch(with_wheel(newest.result(), wheel), *arguments)
    for group, installed in others.items():
        other = with_wheel(installed.result(), wheel)
        if group == "oldest":
            test_pytorch(other, *(f"tests/{name}" for name in OLDEST_TESTS))
        else:
            test_backends({"tensorflow": other, "jax": other} | ({"torch": python} if group == "arrays" else {}))
