"""A stand-in for a Python that has already imported PyTorch, which takes seconds.

Name it to the real command, with `--python` or `GRADTAPE_PYTHON`. Each program that the command records or replays is
then a fork of one server (`warm_server.py`), with the command's streams, folder and variables, and ends as it would
have. It is not for programs that are sent signals, leave files unflushed, or configure PyTorch before importing it.
"""

import atexit
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
# macOS's system libraries may crash in a child that does not exec.
CAN_FORK = hasattr(os, "fork") and sys.platform != "darwin"
# The server takes a script, or `-c` with code that uses PyTorch.
_STAND_IN = """#!/bin/sh
case "$1$2" in -c*torch*) ;; -*) exec {python} "$@" ;; esac
exec {client} "$@"
"""


@contextlib.contextmanager
def warm_python(python: str = sys.executable, variables: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yields the stand-in's path, or where there is no fork, `python`. PyTorch is imported under `variables`."""
    if not CAN_FORK:
        yield python
        return
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        address, stand_in = Path(folder, "socket"), Path(folder, "python")
        Path(folder, "variables.json").write_text(json.dumps(dict(variables or os.environ)))
        client = shlex.join([python, "-IS", str(HERE / "warm_client.py"), python, folder])
        stand_in.write_text(_STAND_IN.format(client=client, python=shlex.quote(python)))
        stand_in.chmod(0o700)
        command = [python, HERE / "warm_server.py", address]
        # The server leaves when its input closes, so it cannot outlive this process.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as server:
            if b"ready\n" not in server.stdout:
                raise RuntimeError(f"{python} could not import PyTorch")
            yield str(stand_in)


def lasting_warm_python(variables: Mapping[str, str]) -> str:
    """Its server stays until this process ends."""
    servers = contextlib.ExitStack()
    atexit.register(servers.close)
    return servers.enter_context(warm_python(variables=variables))
