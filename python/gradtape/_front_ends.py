"""The frameworks that can be recorded. Each has a folder with a `_session.py`, which is imported only after it is."""

import importlib
from collections.abc import Callable

from gradtape import _session
from gradtape._options import Options, say

FOLDERS = {"torch": "_torch", "tensorflow": "_tensorflow", "jax": "_jax"}
"""By the framework's module. TensorFlow may import JAX by itself, so it goes before that."""


def session_of(framework: str, options: Options, *, dormant: bool, job: str | None) -> _session.Session:
    """It is dormant also where another framework is at work already."""
    kind: type[_session.Session] = importlib.import_module(f"gradtape.{FOLDERS[framework]}._session").Session
    return kind(options, dormant=dormant or any(other.has_ops() for other in _session.running), job=job)


def try_to(start: Callable[[], None]) -> None:
    try:
        start()
    except Exception as fault:
        say(f"recording could not start, and the program goes on without it: {fault}")
