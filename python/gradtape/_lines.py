"""What a line of Python is to a trace."""

import linecache
import os
import re
import sysconfig
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple

from gradtape import _notebook
from gradtape._options import as_text

_LONGEST_SOURCE = 400
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# Generated code has no file that a user could open.
_GENERATED = re.compile(r"<(frozen |eval_with_key)|torchinductor_")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str
    library: bool
    mark: str
    """What its presence says about an op. Plumbing is left out of the stack."""


@cache
def _is_library(file: str, package: str) -> bool:
    path = PurePath(os.path.abspath(file))
    installed = not _PACKAGE_FOLDERS.isdisjoint(path.parts)
    standard = any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "scripts"))
    return package in ("torch", "gradtape") or installed or standard or _GENERATED.search(file) is not None


def _notebook_name(file: str) -> str | None:
    """`In[3]` for a cell, whose own file name is a hash in a temporary folder."""
    count = getattr(getattr(_notebook.shell(), "compile", None), "_filename_map", {}).get(file)
    return None if count is None else f"In[{count}]"


def describe_line(file: str, line: int, function: str, variables: dict[str, Any] | None = None) -> Frame:
    """`variables` are the globals of its module."""
    source = linecache.getline(file, line, variables).rstrip()[:_LONGEST_SOURCE]
    library = _is_library(file, str((variables or {}).get("__name__")).partition(".")[0])
    return Frame(as_text(_notebook_name(file) or file), line, as_text(function), as_text(source), library, "")
