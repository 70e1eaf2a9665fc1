"""What a user can ask of a recording, and how it answers. Importing this imports no framework."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gradtape._native import parse_max_size, parse_size, parse_step

PATH_VARIABLE = "GRADTAPE_RECORD"
PARENT_VARIABLE = "GRADTAPE_PARENT_RECORDS"
"""Takes the place of the other once a process is recorded. Its children then are too, from when they train."""
PARENT_PLACE_VARIABLE = "GRADTAPE_PARENT_PLACE"
JOB_VARIABLE = "GRADTAPE_JOB"

_Value = TypeVar("_Value")


class HarmError(RuntimeError):
    """Raised in the program at its first harm, if the recording was asked to stop there."""

    __module__ = "gradtape"


class Opening(NamedTuple):
    """What a recording begins with, whatever its front end."""

    path: str
    place_in_world: tuple[int, int] | None
    worker: tuple[int, int] | None
    harmless: list[str]
    environment: dict[str, str]
    max_size: int | None
    tells_all: bool
    keep: list[int]


def as_text(text: str) -> str:
    """A path or a message may hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def say(text: str) -> None:
    """Not a Python warning, since a program may turn those into errors."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"gradtape: {text}\n")


def as_list(one_or_many: str | Iterable[str]) -> list[str]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _share(variable: str) -> float:
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text or 0)) <= 1:
            return share
    say(f"{variable} is ignored, since {text} is no share from 0 to 1.")
    return 0.0


def as_bytes(size: int | str) -> int:
    return parse_size(str(size))


def as_max_size(size: int | str) -> int:
    return parse_max_size(str(size))


def _parsed(variable: str, parse: Callable[[str], _Value]) -> _Value | None:
    text = os.environ.get(variable, "").strip()
    try:
        return parse(text) if text else None
    except ValueError as reason:
        say(f"{variable} is ignored: {reason}")
        return None


def as_steps(steps: int | str | Iterable[int]) -> list[int]:
    listed = steps.split(",") if isinstance(steps, str) else steps if isinstance(steps, Iterable) else [steps]
    return [parse_step(str(step)) for step in listed if str(step).strip()]


@dataclass
class Options:
    path: str
    harmless: list[str] = field(default_factory=list)
    stop_on_harm: bool = False
    eager: bool = False
    quiet: bool = False
    recheck: float = 0.0
    memory_limit: int | None = None
    max_size: int | None = None
    tells_all: bool = True
    """Whether to say that a failure will be replayable, and not only that it will not."""
    keep: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 <= self.recheck <= 1:
            raise ValueError(f"recheck is a share of ops from 0 to 1, not {self.recheck}")
        # The program may change its directory.
        self.path = os.path.abspath(os.path.expanduser(self.path))

    def for_children(self) -> dict[str, str]:
        """The variables from which `from_environment` makes these again."""
        return {
            PARENT_VARIABLE: self.path,
            "GRADTAPE_HARMLESS": ",".join(self.harmless),
            "GRADTAPE_STOP_ON_HARM": str(self.stop_on_harm),
            "GRADTAPE_EAGER": str(self.eager),
            # The parent gives the diagnosis of them all.
            "GRADTAPE_QUIET": "diagnosis" if self.tells_all else "1",
            "GRADTAPE_RECHECK": str(self.recheck),
            "GRADTAPE_MEMORY_LIMIT": str(self.memory_limit or ""),
            "GRADTAPE_MAX_SIZE": str(self.max_size or ""),
        } | ({"GRADTAPE_KEEP": ",".join(map(str, self.keep))} if self.keep else {})

    @classmethod
    def from_environment(cls, path: str) -> "Options":
        # `set NAME="value"` on Windows keeps the quotes, and any space before `&&`.
        path = path.strip().strip('"')
        harmless = [place.strip() for place in os.environ.get("GRADTAPE_HARMLESS", "").split(",") if place.strip()]
        switches = _is_on("GRADTAPE_STOP_ON_HARM"), _is_on("GRADTAPE_EAGER"), _is_on("GRADTAPE_QUIET")
        sizes = _parsed("GRADTAPE_MEMORY_LIMIT", as_bytes), _parsed("GRADTAPE_MAX_SIZE", as_max_size)
        # `gradtape record` prints the diagnosis itself, and silences only that.
        tells_all = not _is_on("GRADTAPE_QUIET") or os.environ["GRADTAPE_QUIET"] == "diagnosis"
        keep = _parsed("GRADTAPE_KEEP", as_steps) or []
        return cls(path, harmless, *switches, _share("GRADTAPE_RECHECK"), *sizes, tells_all, keep)
