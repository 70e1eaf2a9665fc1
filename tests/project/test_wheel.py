"""The installed wheel."""

import importlib.metadata
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import gradtape
from commands import python


def test_the_module_that_records_has_nothing_of_the_viewer():
    module = Path(gradtape._native.__file__)
    [executable] = (path for path in module.parent.iterdir() if path.stem == "gradtape")
    viewer = re.compile(rb"eframe|winit|glutin")
    assert viewer.search(executable.read_bytes()) and not viewer.search(module.read_bytes())


@pytest.mark.skipif(sys.platform != "linux", reason="manylinux is for Linux")
def test_auditwheel_agrees_with_its_manylinux_tag():
    installed = importlib.metadata.distribution("gradtape")
    tags = re.findall(r"Tag: (\S+)", installed.read_text("WHEEL"))
    files = [file for file in installed.files if ".." not in file.parts]
    for file in files:
        Path("wheel", file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.locate(), Path("wheel", file))
    next(Path("wheel").glob("*/RECORD")).write_text("".join(f"{file},,\n" for file in files))
    name = f"gradtape-{installed.version}-{tags[0]}.whl"
    Path(shutil.make_archive("packed", "zip", "wheel")).rename(name)
    found = json.loads(python("-m", "auditwheel", "show", "--json", name).stdout)["overall_tag"]
    assert found.startswith("manylinux_") and f"cp310-abi3-{found}" in tags
