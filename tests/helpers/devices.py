"""Environments in which a child process finds a device, though the machine has no GPU."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from warm import lasting_warm_python

POCL = Path("/etc/OpenCL/vendors/pocl.icd")
OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt.so")


@functools.cache
def built(*arguments):
    """The file of the last target that cargo names."""
    command = ["cargo", *arguments, "--release", "--locked", "--message-format=json"]
    done = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    artifact = [message for line in done.stdout.splitlines() if "filenames" in (message := json.loads(line))][-1]
    return artifact["executable"] or artifact["filenames"][0]


def primitives():
    """The program with the CPU's tests of the primitives, for the device in GRADTAPE_TEST_DEVICE."""
    return built("test", "--workspace", "--no-run", "--test=primitives")


def pocl(**settings):
    if not POCL.exists():
        pytest.skip("needs PoCL: Debian's pocl-opencl-icd")
    return os.environ | {"OCL_ICD_VENDORS": str(POCL), "GRADTAPE_TEST_DEVICE": "opencl:0"} | settings


def oclgrind():
    if not OCLGRIND.exists():
        pytest.skip("needs Oclgrind: Debian's oclgrind")
    return os.environ | {"OPENCL_DYLIB_PATH": str(OCLGRIND), "GRADTAPE_TEST_DEVICE": "opencl:0"}


@functools.cache
def _driver_folder():
    # It gets the driver's name only here, where `cargo run` will never find it.
    folder = tempfile.TemporaryDirectory()
    shutil.copy(built("build", "--package=gradtape-fake-cuda"), Path(folder.name, "libcuda.so.1"))
    return folder


def fake_cuda(**settings):
    """`fault="700@3"` sets FAKE_CUDA_FAULT. `tests/fake_cuda/src/lib.rs` lists the settings."""
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVIDIA's driver is found through LD_LIBRARY_PATH")
    own = {f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    return os.environ | {"LD_LIBRARY_PATH": _driver_folder().name, "GRADTAPE_TEST_DEVICE": "cuda:0"} | own


DEVICES = {"opencl:0": pocl, "cuda:0": fake_cuda}


@functools.cache
def _warm_beside_the_stand_in():
    variables = fake_cuda() | {"PYTHONPATH": str(Path(__file__).parent)}
    return lasting_warm_python(variables), variables


def on_stand_in(*arguments, env=(), status=0, **settings):
    """Runs `[--record] SCRIPT ARGUMENTS` as `stand_in.py` says."""
    python, variables = _warm_beside_the_stand_in()
    command = [python, "-c", "import torch, stand_in; stand_in.main()", *map(str, arguments)]
    env = fake_cuda(shares_main_memory="true", **settings) | {"PYTHONPATH": variables["PYTHONPATH"]} | dict(env)
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done
