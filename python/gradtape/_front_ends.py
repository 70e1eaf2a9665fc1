"""The frameworks that can be recorded. Each has a folder with a `_session.py`, which is imported only after it is."""

import importlib
import sys
from collections.abc import Callable

from gradtape import _session
from gradtape._options import Options, say

FOLDERS = {"torch": "_torch", "tensorflow": "_tensorflow", "jax": "_jax"}
"""By the framework's module. TensorFlow may import JAX by itself, so it goes before that."""


def session_of(framework: str, options: Options, *, dormant: bool, job: str | None) -> _session.Session:
    """It is dormant also where another framework is at work already."""
    kind: type[_session.Session] = importlib.import_module(f"gradtape.{FOLDERS[framework]}._session").Session
    return kind(options, dormant=dormant or any(other.has_ops() for other in _session.running), job=job)


def cannot_start(framework: str, fault: Exception) -> None:
    """A front end leans on private names, which any version may move."""
    version, reason = getattr(sys.modules.get(framework), "__version__", "in this version"), str(fault)
    if isinstance(fault, AttributeError | ImportError):
        reason = f"this gradtape does not know {framework} {version} ({fault})"
    say(f"recording could not start, and the program goes on without it: {reason}")


def try_to(framework: str, start: Callable[[], None]) -> None:
    try:
        start()
    except Exception as fault:
        cannot_start(framework, fault)
