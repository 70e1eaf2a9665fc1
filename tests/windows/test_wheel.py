"""The wheel, recording PyTorch."""

import re
import subprocess
from pathlib import Path

import pytest
from wine import EXECUTABLE, INSTALLED, PYTHON, ask, run, start

import commands as linux
from guide import GUIDE, ROOT, examples_in, is_shown

WITH_WORKERS = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    if __name__ == "__main__":
        torch.manual_seed(0)
        größen = torch.rand(64, 4)
        größen[37] = -1
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for [batch] in DataLoader(TensorDataset(größen), batch_size=8, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            model(batch.sqrt()).square().mean().backward()  # wurzel ä
            optimizer.step()
            print(model.bias.item())
"""


def test_only_the_executable_imports_a_window_library():
    def libraries(file):
        headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", file], text=True)
        return {name.lower() for name in re.findall(r"DLL Name: (\w+)", headers)}

    [module] = EXECUTABLE.parent.glob("_native*.pyd")
    windowing = {"opengl32", "gdi32", "user32", "dwmapi", "uxtheme", "imm32"}
    assert not libraries(module) & windowing and libraries(EXECUTABLE) >= {"opengl32", "user32"}


def test_a_program_with_spawned_workers_is_one_attempt_and_keeps_its_results():
    script = linux.script(WITH_WORKERS, "training ä.py")
    output, errors = run(INSTALLED, "record", script)
    assert output == run(PYTHON / "python.exe", script)[0] and "It began at" in errors
    found = ask("diagnose")
    assert (found["op"], found["line"], found["rows"]["sample"]) == ("aten.sqrt.default", 13, 37), found
    assert found["source"].endswith("# wurzel ä") and found["file"].endswith(script)
    assert [ask("info")[key] for key in ("attempts", "ranks", "complete")] == [1, 1, True]
    on_torch = ask("replay", "--backend", "torch", program=INSTALLED)
    assert (on_torch["result"], on_torch["reproduced"]) == ("identical", True), on_torch
    there, here = ask("replay"), linux.ask("replay")
    assert there["reproduced"] and there["digest"] == here["digest"]
    made = ask("report", program=INSTALLED)
    assert made["reproduced"] and "pytest" not in made["markdown"]


def test_a_block_is_recorded():
    script = linux.script("""
        import os, torch, gradtape

        with gradtape.record("ein lauf ä.tape"):
            torch.ones(3).log().reciprocal().mul(0).sum().item()
        print(gradtape.open("ein lauf ä.tape").info()["ops"], flush=True)
    """)
    assert run(PYTHON / "python.exe", script)[0] == "6\n"


@pytest.mark.parametrize(("crash", "signal"), [("_sigabrt", "SIGABRT"), ("_read_null", "SIGSEGV")])
def test_a_crash_is_told_with_its_last_op_and_keeps_its_status(crash, signal):
    script = linux.script(f"import faulthandler, torch\ntorch.ones(3).sum()\nfaulthandler.{crash}()")
    with start(PYTHON / "python.exe", script) as unwatched:
        unwatched.communicate()
    run(INSTALLED, "record", script, status=unwatched.returncode)
    found = ask("diagnose")
    assert (found["mechanism"], found["op"]) == ("crash", "aten.sum.default") and signal in found["explanation"], found


def test_the_guides_commands_give_the_output_that_it_shows():
    Path("distance.py").write_bytes((ROOT / "examples/python/distance.py").read_bytes().replace(b"\n", b"\r\n"))
    for line, shown in examples_in(GUIDE / "windows.md"):
        output = "".join(run(INSTALLED, *line.split()[1:], status=(0, 1)))
        assert is_shown(output, shown), output
