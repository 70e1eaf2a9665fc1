"""What a user can ask of a recording, and how it answers. Importing this does not import PyTorch."""

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

PATH_VARIABLE = "GRADTAPE_RECORD"


class HarmError(RuntimeError):
    """Raised in the program at its first harm, if the recording was asked to stop there."""

    __module__ = "gradtape"


def say(text: str) -> None:
    """Not a Python warning, since a program may turn those into errors."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"gradtape: {text}\n")


def check_torch() -> None:
    import torch

    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise RuntimeError(f"gradtape needs PyTorch 2.10 or newer, and this is {torch.__version__}")


def as_list(one_or_many: str | Iterable[str]) -> list[str]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass
class Options:
    path: str
    harmless: list[str] = field(default_factory=list)
    stop_on_harm: bool = False
    eager: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        # The program may change its directory.
        self.path = os.path.abspath(os.path.expanduser(self.path))

    @classmethod
    def from_environment(cls) -> "Options":
        # `set NAME="value"` on Windows keeps the quotes, and any space before `&&`.
        path = os.environ[PATH_VARIABLE].strip().strip('"')
        harmless = [place.strip() for place in os.environ.get("GRADTAPE_HARMLESS", "").split(",") if place.strip()]
        return cls(path, harmless, _is_on("GRADTAPE_STOP_ON_HARM"), _is_on("GRADTAPE_EAGER"), _is_on("GRADTAPE_QUIET"))
