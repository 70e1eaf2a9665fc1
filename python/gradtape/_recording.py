"""Recording from Python."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gradtape._native import new_job
from gradtape._options import JOB_VARIABLE, Options, as_bytes, as_list, as_max_size, as_steps, as_text, check_torch, say

if TYPE_CHECKING:
    from gradtape._torch._session import Session


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str] = "run.tape",
    *,
    harmless: str | Iterable[str] = (),
    stop_on_harm: bool = False,
    eager: bool = False,
    quiet: bool = False,
    recheck: float = 0.0,
    memory_limit: int | str | None = None,
    max_size: int | str | None = None,
    keep: int | Iterable[int] = (),
) -> Iterator[None]:
    """Records the PyTorch ops of a `with` block, and prints the diagnosis when the block ends.

    An existing trace gains an attempt, and is never overwritten.

    Args:
        path: The trace's folder.
        harmless: Lines (`"train.py:41"`) and modules (`"encoder.attention"`) whose NaNs, Infs or mistakes are meant.
        stop_on_harm: Raise `HarmError` at the first harm.
        eager: Turn `torch.compile` off, so that every op is recorded.
        quiet: Print only warnings, and no diagnosis.
        recheck: The share of ops to run twice, comparing the bits, to catch faulty hardware.
        memory_limit: Raise `torch.OutOfMemoryError` as a device of this size would: bytes, or as in `"16GiB"`.
        max_size: The most that the trace may take: by default 16 GiB, or a quarter of the disk's free space if that
            is less. The oldest ops make room for new ones.
        keep: The steps whose values to keep, so that they replay.

    Raises:
        FileExistsError: The path holds something other than a trace. Any other fault only ends the recording, with a
            warning.
    """
    check_torch()
    from gradtape._torch import _session
    from gradtape._torch._endings import Ending

    limit = None if memory_limit is None else as_bytes(memory_limit)
    size = None if max_size is None else as_max_size(max_size)
    options = Options(os.fspath(path), as_list(harmless), stop_on_harm, eager, quiet, recheck, limit, size, not quiet)
    options.keep = as_steps(keep)
    if _session.current is not None and _session.current.is_dormant():
        _session.current.finish(None)
    if _session.current is not None:
        say(f"this process is already recording to {_session.current.options.path}, so {path} is not written.")
        yield
        return
    with _own_variables():
        job = os.environ[JOB_VARIABLE] = new_job()
        session = _session.Session(options, job=job)
        try:
            session.recorder.open()
        except FileExistsError:
            raise
        except OSError as fault:
            session.fault(fault)
        session.start()
        try:
            yield
        except BaseException as error:
            session.finish(Ending.by_exception(error))
            raise
        session.finish(None)


@contextlib.contextmanager
def _own_variables() -> Iterator[None]:
    """Puts back the variables by which a recording passes itself on to child processes."""

    def ours() -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name.startswith("GRADTAPE_")}

    before = ours()
    try:
        yield
    finally:
        for name in ours().keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _current_session() -> "Session | None":
    """Importing the session would import PyTorch."""
    return getattr(sys.modules.get("gradtape._torch._session"), "current", None)


def mark(text: str) -> None:
    """Leaves a note at this point of the trace, such as the epoch or a sample's id. Does nothing unless recording."""
    if session := _current_session():
        session.recorder.mark(as_text(str(text)))


def keep() -> None:
    """Keeps the values of the step that is under way, so that it replays. Does nothing unless recording.

    A step ends with `optimizer.step()`, so a call after that keeps the next one.
    """
    if session := _current_session():
        session.recorder.keep()
