"""Builds the wheel for Windows, installs it with PyTorch under Wine, and runs the tests of this folder.

Run it with `.venv/bin/python`, after `tests/run.py`. It needs `micromamba`, and Debian's `wine`, `wine64` and
`gcc-mingw-w64-x86-64`. All that it makes is in `target/windows`. Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORK = ROOT / "target/windows"
TARGET = "x86_64-pc-windows-gnu"
SYSROOT, PYTHON, WHEELS = WORK / "sysroot", WORK / "python", WORK / "wheels"
WINE = {"WINEPREFIX": str(WORK / "wine"), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
# Wine 8 lacks functions that NumPy takes from the C runtime, and that OpenMP takes to pin its threads.
WINE |= {"WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d", "KMP_AFFINITY": "disabled"}


def run(*command: str | Path, **variables: str | Path) -> None:
    print("+", *command, flush=True)
    # Python under Wine does not start with a file for a standard stream.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | WINE | variables, **streams) as process:
        for line in process.stdout:
            print(line.decode(errors="replace"), end="", flush=True)
    if process.returncode:
        sys.exit(process.returncode)


def from_conda_forge(prefix: Path, *packages: str) -> None:
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *packages)


def build_standard_library() -> None:
    """From its source, since MinGW's is not on conda-forge and MSVC's needs Microsoft's libraries to link."""
    version = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    from_conda_forge(WORK / "rust-src", f"rust-src={version}")
    source, libraries = WORK / "rust-src/lib/rustlib/src/rust/library", WORK / "std/lib/rustlib" / TARGET / "lib"
    libraries.mkdir(parents=True, exist_ok=True)
    for name in ("rsbegin", "rsend"):
        startup = ["--crate-type=lib", "--emit=obj", "-o", libraries / f"{name}.o", source / f"rtstartup/{name}.rs"]
        run("rustc", "--target", TARGET, *startup, RUSTC_BOOTSTRAP="1")
    build = ["--manifest-path", source / "std/Cargo.toml", "--target", TARGET, "--target-dir", WORK / "std-build"]
    flags = f"-Zforce-unstable-if-unmarked -L {libraries}"
    run("cargo", "build", "--release", "--features=panic-unwind", *build, RUSTC_BOOTSTRAP="1", RUSTFLAGS=flags)
    for library in (WORK / "std-build" / TARGET / "release/deps").glob("*.r[lm][ie][bt]*"):
        shutil.copy(library, libraries)
    (WORK / "std").rename(SYSROOT)


def set_up_python() -> None:
    from_conda_forge(PYTHON, "--platform", "win-64", "python=3.11")
    run("wine", "winecfg", "-v", "win10")
    system = WORK / "wine/drive_c/windows/system32"
    if not (system / "bcryptprimitives.dll").exists():
        run("x86_64-w64-mingw32-gcc", "-shared", "-o", system / "bcryptprimitives.dll", HERE / "random.c", "-ladvapi32")
    # This pip would take PyTorch's requirements for Linux, so they are named.
    packages = "torch numpy filelock fsspec jinja2 markupsafe mpmath~=1.3.0 networkx sympy typing-extensions"
    for_windows = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", "--no-deps", "--no-compile"]
    into = ["--upgrade", "--target", PYTHON / "Lib/site-packages"]
    run(sys.executable, "-m", "pip", "install", "--quiet", *for_windows, *into, "pip", "setuptools", *packages.split())


WORK.mkdir(parents=True, exist_ok=True)
if not SYSROOT.exists():
    build_standard_library()
if not (PYTHON / "Lib/site-packages/torch").exists():
    set_up_python()
shutil.rmtree(WHEELS, ignore_errors=True)
cross = {"CARGO_BUILD_TARGET": TARGET, "CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS": f"--sysroot={SYSROOT}"}
run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", WHEELS, ".", **cross)
[wheel] = WHEELS.iterdir()
run("wine", PYTHON / "python.exe", "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-index", wheel)
run(sys.executable, "-m", "pytest", "--confcutdir", HERE, HERE, *sys.argv[1:], WINDOWS_PYTHON=PYTHON)
