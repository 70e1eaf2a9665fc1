"""Builds the wheel: maturin's, with the `gradtape` executable added, and on Linux tagged by auditwheel.

maturin packs either a module or an executable. The viewer needs the executable, since a module that held it would load
the system's window libraries into every training process.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import maturin
from maturin import build_sdist, prepare_metadata_for_build_wheel

__all__ = ["build_editable", "build_sdist", "build_wheel", "prepare_metadata_for_build_wheel"]

Settings = Mapping[str, str] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if shutil.which("cargo") is None:
        sys.exit("gradtape is built from its source, which needs Rust. Install that from https://rustup.rs")
    return []


def _executable() -> Path:
    # Naming the module's package too gives every crate the features with which maturin has just built it.
    build = "cargo build --release --locked -p gradtape-cli -p gradtape-python --bin gradtape"
    output = subprocess.check_output([*build.split(), "--message-format=json-render-diagnostics"])
    return next(Path(found) for line in output.splitlines() if (found := json.loads(line).get("executable")))


def _run(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with TemporaryDirectory() as temporary:
        work = Path(temporary)
        wheel = work / maturin.build_wheel(temporary, config_settings, metadata_directory)
        _run("wheel", "unpack", wheel, "--dest", work / "unpacked")
        [contents] = (work / "unpacked").iterdir()
        shutil.copy(_executable(), contents / "gradtape")
        wheel.unlink()
        _run("wheel", "pack", contents, "--dest-dir", work)
        if "-linux_" in wheel.name:
            _run("auditwheel", "repair", wheel, "--wheel-dir", work / "repaired")
            [wheel] = (work / "repaired").iterdir()
        return Path(shutil.copy(wheel, wheel_directory)).name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    name: str = maturin.build_editable(wheel_directory, config_settings, metadata_directory)
    shutil.copy(_executable(), "python/gradtape")
    return name
