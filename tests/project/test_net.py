"""The net shows a planted difference in the aspect that it belongs to, and nothing between two runs of one build."""

import subprocess
import sys
from pathlib import Path

import pytest

import builds
from commands import TESTS, python, script
from comparison import differences, differences_from
from corpus import Case

PROGRAM = """
    import os, torch, gradtape
    planted = os.environ.get("PLANTED")
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(4):
        batch = torch.tensor([1.0, 2.0, 3.0, float(step != 3 or planted == "cure")])
        if step == 1:
            side = torch.tensor([1.0 + 2**-23 * (planted == "bit")])
            side.negative_() if planted == "op" else side.neg()
            planted == "keep" and gradtape.keep()
        optimizer.zero_grad()
        (weight * batch).sqrt().sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("planted", "aspects"),
    [
        ("nothing", set()),
        ("bit", {"digests"}),
        ("op", {"ops", "digests"}),
        ("keep", {"kept"}),
        ("cure", {"digests", "passes", "diagnose", "replay"}),
    ],
)
def test_a_planted_difference_shows_where_it_belongs(build, tmp_path, planted, aspects):
    case = Case("planted", ("record", "train.py"), tmp_path / script(PROGRAM))
    base, new = build.observe(case), build.observe(case, {"PLANTED": planted})
    assert base["diagnose"]["verdict"] == "nonfinite"
    assert {aspect for aspect in base if differences(base, new, [aspect])} == aspects


def test_the_command_exits_1_at_a_difference_and_caches_the_base():
    def net(*flags):
        return python(TESTS / "net.py", "--base-python", sys.executable, "--cache", "cache", "-k", "sqrt_pair", *flags)

    same = net()
    assert (same.returncode, same.stdout[:19]) == (0, "0 of 1 cases differ"), same
    [cached] = Path("cache").rglob("*.gz")
    written = cached.stat().st_mtime_ns
    other = net("--all", "--env", "GRADTAPE_STOP_ON_HARM=1")
    assert other.returncode == 1 and "exit: 0 became 1" in other.stdout, other
    assert cached.stat().st_mtime_ns == written


def test_an_op_more_is_told_once():
    found = differences({"ops": ["a", "b", "c"]}, {"ops": ["a", "x", "b", "c"]})
    assert found == ["ops: 3 entries became 4", "ops[1]: b became x"]


@pytest.mark.parametrize(("second", "found"), [([0, 4], []), ([0], ["kept: [0, 4] became [0]"])])
def test_a_lost_keyframe_is_a_difference_only_if_it_is_lost_again(second, found):
    assert differences_from({"kept": [0, 4]}, iter([{"kept": [0]}, {"kept": second}]).__next__) == found


def test_a_revision_is_built_as_it_was_committed(tmp_path):
    """Of a project that stands in for this one, whose build takes minutes."""
    script('[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]', "pyproject.toml")
    backend = """
        import zipfile

        def build_wheel(folder, *_, **__):
            name = "gradtape-0-py3-none-any.whl"
            with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
                wheel.write("package.py", "gradtape/__init__.py")
                wheel.writestr("gradtape-0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: gradtape\\nVersion: 0")
                wheel.writestr("gradtape-0.dist-info/WHEEL", "Wheel-Version: 1.0")
                wheel.writestr("gradtape-0.dist-info/RECORD", "")
            return name
    """
    script(backend, "backend.py")
    script("print('committed')", "package.py")
    for words in ("init --quiet", "add .", "-c user.name=a -c user.email=a@example.com commit --quiet -m first"):
        subprocess.run(["git", *words.split()], check=True)
    script("print('edited')", "package.py")
    built = builds.built(tmp_path, "HEAD", tmp_path / "cache")
    assert subprocess.check_output([built, "-c", "import gradtape, xxhash"], text=True) == "committed\n"
