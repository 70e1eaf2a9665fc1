"""A program that the warm process runs ends, and is diagnosed, as it would in a Python of its own."""

import os
import subprocess
import sys

import pytest

from commands import script
from comparison import differences
from corpus import Case
from observations import Build
from warm import CAN_FORK

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="without fork, the warm Python is the plain one")

PROGRAM = """
    import ctypes, sys, torch
    weight = torch.arange(4.0, requires_grad=True)
    weight.square().sum().backward()
    {ending}
"""


@pytest.mark.parametrize(
    ("ending", "flags", "code", "verdict"),
    [
        ("sys.exit(3)", [], 3, "error"),
        ("ctypes.string_at(0)", [], 139, "error"),
        ("kept = [torch.ones(1 << 18) for _ in range(9)]", ["--memory-limit", "4MiB"], 1, "oom"),
    ],
    ids=["exit", "crash", "memory"],
)
def test_a_fork_is_diagnosed_as_a_fresh_process_is(build, tmp_path, ending, flags, code, verdict):
    case = Case("ending", ("record", *flags, "train.py"), tmp_path / script(PROGRAM.format(ending=ending)))
    forked = build.observe(case)
    assert (forked["exit"], forked["diagnose"]["verdict"]) == (code, verdict)
    assert differences(Build(sys.executable, sys.executable).observe(case), forked) == []


@pytest.mark.parametrize(("variables", "is_warm"), [({}, True), ({"OMP_NUM_THREADS": "7"}, False)])
def test_a_variable_that_pytorch_reads_on_import_gets_a_fresh_process(warm, variables, is_warm):
    script("import os, sys; print('torch' in sys.modules, sys.argv, input(), os.environ['WORD'])")
    environment = os.environ | variables | {"WORD": "three"}
    printed = subprocess.check_output([warm, "train.py", "one"], input="two", text=True, env=environment)
    assert printed == f"{is_warm} ['train.py', 'one'] two three\n"
