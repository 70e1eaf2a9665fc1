"""Recording from Python."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from gradtape._frames import as_text
from gradtape._options import Options, as_bytes, as_list, check_torch, say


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
) -> Iterator[None]:
    """Records the PyTorch ops of a `with` block, and prints the diagnosis when the block ends.

    An existing trace gains an attempt, and is never overwritten.

    Args:
        path: The trace's folder.
        harmless: Lines (`"train.py:41"`) and modules (`"encoder.attention"`) whose NaNs and Infs are no harm.
        stop_on_harm: Raise `HarmError` at the first harm.
        eager: Turn `torch.compile` off, so that every op is recorded.
        quiet: Print no diagnosis.
        recheck: The share of ops to run twice, comparing the bits, to catch faulty hardware.
        memory_limit: Raise `torch.OutOfMemoryError` as a device of this size would: bytes, or as in `"16GiB"`.

    Raises:
        OSError: The trace cannot be created. A fault after that only ends the recording, with a warning.
    """
    check_torch()
    from gradtape import _session

    limit = None if memory_limit is None else as_bytes(memory_limit)
    options = Options(os.fspath(path), as_list(harmless), stop_on_harm, eager, quiet, recheck, limit)
    if _session.current is not None:
        say(f"this process is already recording to {_session.current.options.path}, so {path} is not written.")
        yield
        return
    session = _session.Session(options)
    session.recorder.open()
    session.start()
    try:
        yield
    except BaseException as error:
        session.finish(error)
        raise
    session.finish(None)


def mark(text: str) -> None:
    """Leaves a note at this point of the trace, such as the epoch or a sample's id. Does nothing unless recording."""
    session = getattr(sys.modules.get("gradtape._session"), "current", None)
    if session is not None:
        session.recorder.mark(as_text(str(text)))
