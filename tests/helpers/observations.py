"""All that a build makes of a case, less what rightly varies from run to run."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpus import Case
from warm import warm_python

Observation = dict[str, Any]
"""By aspect: `exit`, `ops`, `digests`, `passes`, `kept`, `info`, `diagnose` and `replay`."""

READER = Path(__file__).with_name("trace_contents.py")
# Sums depend on the number of threads, and the order of a set on the hash seed.
_STEADY = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
_VARYING = [
    (re.compile(r"""(?<=[\s"'(])[^\s"'(]*[/\\](?:site-packages|(?=gradtape[/\\]+_))"""), "<packages>"),
    (re.compile(r"\b0x[0-9a-f]{8,}"), "<address>"),
]


@dataclass(frozen=True)
class Build:
    python: str
    """One that has the build installed."""
    warm: str
    """Its stand-in from `warm_python`."""

    def observe(
        self, case: Case, variables: Mapping[str, str] | None = None, aspects: Collection[str] | None = None
    ) -> Observation:
        """Records, diagnoses and replays. `variables` are added for all three. `aspects` are all that are wanted."""
        environment = {**os.environ, **_STEADY, "GRADTAPE_PYTHON": self.warm, **(variables or {})}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()

            def run(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
                options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8", "timeout": 900}
                return subprocess.run([self.python, *arguments], cwd=folder, env=environment, **options)

            def answer(*arguments: str | Path) -> dict[str, Any]:
                done = run(*arguments)
                text = done.stdout or json.dumps({"refused": done.stderr.strip().splitlines()[-1:]})
                text = text.replace(json.dumps(f"{folder}{os.sep}")[1:-1], "")
                for pattern, name in _VARYING:
                    text = pattern.sub(name, text)
                # An id also counts the storages that were freed so far, which depends on timing.
                return json.loads(text, object_pairs_hook=lambda pairs: {key: it for key, it in pairs if key != "id"})

            def ask(*arguments: str) -> dict[str, Any]:
                return answer("-m", "gradtape", *arguments, "--json")

            case.put_in(folder)
            seen = {"exit": run("-m", "gradtape", *case.command).returncode}
            if aspects is None or not {"exit", "diagnose", "replay"}.issuperset(aspects):
                seen |= answer(READER, "run.tape")
            seen["diagnose"] = ask("diagnose")
            backends = ["engine", "torch"] if case.script else ["engine"]
            seen["replay"] = {backend: ask("replay", "--backend", backend) for backend in backends}
        if not case.script:
            # The engine keeps a step every so many seconds, and runs on from the nearest.
            for key in ("from_step", "earlier_ops"):
                seen["replay"]["engine"].pop(key, None)
        return seen if aspects is None else {aspect: seen[aspect] for aspect in aspects}


@contextlib.contextmanager
def warmed(python: str = sys.executable) -> Iterator[Build]:
    with warm_python(python, os.environ | _STEADY) as warm:
        yield Build(python, warm)
