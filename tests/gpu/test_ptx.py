"""The PTX that we ship: it is up to date, NVIDIA's assembler takes it, and its arithmetic is exact."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BUILDER = Path(__file__).resolve().parents[2] / "gpu" / "build_ptx.py"
PTX, MEASURING_PTX = BUILDER.with_name("kernels.ptx"), BUILDER.with_name("measure.ptx")
NVCC = "nvidia-cuda-nvcc==13.0.88"
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
SAMPLE = ["sm_75", "sm_90", "sm_120"]
PRODUCTS = ["small_product", "large_product", "double_product"]

FLOAT_TYPE = re.compile(r"(b?f16(x2)?|t?f32(x2)?|f64)")
# Without a rounding mode, the assembler may fuse some of these and approximate the others.
ROUNDED = {"add", "sub", "mul", "mad", "fma", "div", "rcp", "sqrt"}

needs_nvidia_wheels = pytest.mark.skipif(sys.platform == "darwin", reason="NVIDIA has no compilers for macOS")


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        metafunc.parametrize("architecture", ARCHITECTURES if metafunc.config.getoption("--full") else SAMPLE)


@pytest.fixture(scope="module")
def ptxas():
    folder = runpy.run_path(str(BUILDER))["installed"](NVCC)
    return next(path for path in folder.rglob("ptxas*") if path.stem == "ptxas")


def spilled_bytes(report):
    """By function, from what `ptxas --verbose` says."""
    pattern = r"Function properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
    return {name: int(stores) + int(loads) for name, stores, loads in re.findall(pattern, report)}


def flaw_of(opcode):
    name, *modifiers = opcode.split(".")
    if not any(map(FLOAT_TYPE.fullmatch, modifiers)):
        return None
    if {"approx", "full"} & set(modifiers) or name in {"mma", "wmma", "wgmma"}:
        return "approximate"
    if "ftz" in modifiers:
        return "flushing"
    if name in {"atom", "red"}:
        return "unordered"
    if name in ROUNDED and "rn" not in modifiers:
        return "misrounded" if {"rz", "rm", "rp"} & set(modifiers) else "contractible"
    return None


def flaws(ptx):
    opcodes = re.findall(r"(?<![\w.%$])[a-z]\w*(?:\.[\w:]+)+", re.sub(r"//.*", "", ptx))
    return {opcode: flaw for opcode in set(opcodes) if (flaw := flaw_of(opcode))}


@needs_nvidia_wheels
def test_the_ptx_is_not_stale():
    done = subprocess.run([sys.executable, BUILDER, "--check"], capture_output=True, encoding="utf-8", timeout=1800)
    assert done.returncode == 0, done.stderr


def spills_in(ptx, ptxas, architecture):
    command = [ptxas, "--verbose", f"--gpu-name={architecture}", "--output-file=kernels.cubin", ptx]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    return spilled_bytes(done.stdout + done.stderr)


@needs_nvidia_wheels
def test_it_assembles_with_no_spills_in_the_products(ptxas, architecture):
    spilled = spills_in(PTX, ptxas, architecture)
    assert {name: spilled[name] for name in PRODUCTS} == dict.fromkeys(PRODUCTS, 0)


@needs_nvidia_wheels
def test_the_kernels_that_measure_assemble_with_few_spills(ptxas, architecture):
    spilled = spills_in(MEASURING_PTX, ptxas, architecture)
    assert max(spilled["measure_few"], spilled["measure_many"]) <= 256, spilled


@pytest.mark.parametrize("ptx", [PTX, MEASURING_PTX], ids=lambda path: path.name)
def test_every_floating_point_instruction_is_exact(ptx):
    assert flaws(ptx.read_text()) == {}


def test_the_lint_notices_lost_rounding_modes_in_the_real_text():
    assert flaws(PTX.read_text().replace("mul.rn.f32", "mul.f32")) == {"mul.f32": "contractible"}


@pytest.mark.parametrize(
    ("opcode", "flaw"),
    [
        ("ex2.approx.f32", "approximate"),
        ("rsqrt.approx.f64", "approximate"),
        ("div.full.f32", "approximate"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "approximate"),
        ("add.rn.ftz.f32", "flushing"),
        ("setp.lt.ftz.f32", "flushing"),
        ("cvt.ftz.f64.f32", "flushing"),
        ("add.f32", "contractible"),
        ("sub.f64", "contractible"),
        ("mul.f16x2", "contractible"),
        ("fma.rz.f32", "misrounded"),
        ("atom.global.add.f32", "unordered"),
        ("red.shared::cta.add.f64", "unordered"),
    ],
)
@pytest.mark.parametrize("before", ["\t", "\t@!%p1 ", "$L__BB0_1: ", "{ neg.f32 %f2, %f1;"])
def test_the_lint_catches(before, opcode, flaw):
    assert flaws(f"{before}{opcode} \t%f1, %f2, %f3;") == {opcode: flaw}


def test_the_lint_allows_what_is_exact():
    assert flaws("fma.rn.f32 %f1, %f1, %f1, %f1; atom.global.add.u64 %rd1, [%rd2], 1; // add.f32") == {}
