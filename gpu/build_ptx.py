"""Rebuilds the PTX files from the kernels' source. With `--check` it only says whether they are up to date.

It needs Rust and pip, and no GPU or CUDA toolkit. NVRTC 11.8 is used because every later driver reads its PTX.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
FILES = [FOLDER / "kernels.ptx", FOLDER / "measure.ptx"]
TOOLS = Path(os.environ.get("CARGO_TARGET_DIR", FOLDER.parent / "target"), "tools")
NVRTC = "nvidia-cuda-nvrtc-cu11==11.8.89"
OPTIONS = [b"--gpu-architecture=compute_50", b"--fmad=false", b"--prec-div=true", b"--prec-sqrt=true", b"--ftz=false"]


def installed(package: str) -> Path:
    """A folder with one of NVIDIA's wheels, apart from any Python environment."""
    folder = TOOLS / package.replace("==", "-")
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, package], check=True
        )
    return folder


def load_nvrtc() -> ctypes.CDLL:
    libraries = [path for path in installed(NVRTC).rglob("*nvrtc*") if path.suffix == ".dll" or ".so." in path.name]
    # The compiler looks for its built-in functions among the libraries that are loaded.
    return [ctypes.CDLL(str(path)) for path in sorted(libraries, key=lambda path: "builtins" not in path.name)][-1]


def compiled(source: bytes) -> bytes:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(output("ProgramLog").decode())
    return output("PTX").rstrip() + b"\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks = parser.parse_args().check
    # Run from the root, it has the features of the tests' build, and so reuses that.
    command = ["cargo", "run", "--quiet", "--release", "--example", "cuda_source"]
    for path in FILES:
        ptx = compiled(
            subprocess.run([*command, path.name], cwd=FOLDER.parent, check=True, stdout=subprocess.PIPE).stdout
        )
        if ptx == path.read_bytes().replace(b"\r\n", b"\n"):
            print(f"{path.name} is up to date")
        elif checks:
            sys.exit(f"{path.name} is stale: run {Path(__file__).name}")
        else:
            path.write_bytes(ptx)


if __name__ == "__main__":
    main()
