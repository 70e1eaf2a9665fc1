"""Building a git revision, and telling one build from another."""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

_IDENTIFY = """
import hashlib, importlib.metadata, pathlib, sys, gradtape
digest = hashlib.sha256(f"{sys.version} {importlib.metadata.version('torch')}".encode())
for path in sorted(pathlib.Path(gradtape.__file__).parent.rglob("*")):
    if path.is_file() and path.suffix != ".pyc":
        digest.update(path.read_bytes())
print(digest.hexdigest()[:16])
"""


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def identity(python: str) -> str:
    """It changes with the code of gradtape, and with the version of Python or PyTorch."""
    return _output(python, "-c", _IDENTIFY)


def built(repository: Path, revision: str, cache: Path) -> str:
    """A Python that has this revision's wheel, and borrows every other package from the running one."""
    commit = _output("git", "-C", repository, "rev-parse", "--verify", "--short=12", f"{revision}^{{commit}}")
    environment = cache / f"venv-{commit}"
    python = str(environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    if (environment / "complete").exists():
        return python
    print(f"Building {commit}", file=sys.stderr)
    venv.create(environment, clear=True, symlinks=os.name != "nt")
    with tempfile.TemporaryDirectory() as folder:
        archive, source = Path(folder, "source.zip"), Path(folder, "source")
        _output("git", "-C", repository, "archive", "--output", archive, commit)
        with zipfile.ZipFile(archive) as files:
            files.extractall(source)
        install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", source]
        # Revisions share their compiled dependencies.
        subprocess.run(install, check=True, env=os.environ | {"CARGO_TARGET_DIR": str(cache / "target")})
    packages = _output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    borrowed = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    Path(packages, "borrowed.pth").write_text("\n".join(borrowed))
    (environment / "complete").touch()
    return python
