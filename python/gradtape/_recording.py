"""Recording from Python."""

import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType

from gradtape import _keras, _session
from gradtape._endings import Ending
from gradtape._front_ends import FOLDERS, cannot_start, session_of, try_to
from gradtape._imports import when_imported
from gradtape._native import new_job
from gradtape._options import JOB_VARIABLE, Options, as_bytes, as_list, as_max_size, as_steps, as_text, say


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
    """Records the ops of a `with` block, and prints the diagnosis when the block ends.

    An existing trace gains an attempt, and is never overwritten.

    Args:
        path: The trace's folder.
        harmless: Lines (`"train.py:41"`) and modules (`"encoder.attention"`) whose NaNs, Infs or mistakes are meant.
        stop_on_harm: Raise `HarmError` at the first harm.
        eager: Turn `torch.compile`, `jax.jit` or `tf.function` off, so that every op is recorded.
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
    limit = None if memory_limit is None else as_bytes(memory_limit)
    size = None if max_size is None else as_max_size(max_size)
    options = Options(os.fspath(path), as_list(harmless), stop_on_harm, eager, quiet, recheck, limit, size, not quiet)
    options.keep = as_steps(keep)
    for session in [session for session in _session.running if session.is_dormant()]:
        session.finish(None)
    if _session.running:
        say(f"this process is already recording to {_session.running[-1].options.path}, so {path} is not written.")
        yield
        return
    with _own_variables(), contextlib.ExitStack() as undo:
        job = os.environ[JOB_VARIABLE] = new_job()
        _start(options, job, undo)
        ending = None
        try:
            yield
        except BaseException as error:
            ending = Ending.by_exception(error)
            raise
        finally:
            for session in list(_session.running):
                session.finish(ending)
            # It has this frame, which would keep the program's alive.
            del ending


def _first_framework() -> str:
    imported = (name for name in [_keras.backend(), *FOLDERS] if name in FOLDERS and sys.modules.get(name))
    installed = (name for name in FOLDERS if importlib.util.find_spec(name))
    if (first := next(itertools.chain(imported, installed), None)) is None:
        raise ModuleNotFoundError("gradtape records PyTorch, TensorFlow or JAX, and none of them is installed")
    return first


def _open(session: _session.Session) -> None:
    session.start()
    try:
        session.recorder.open()
    except FileExistsError:
        session.finish(None)
        raise
    except OSError as fault:
        session.fault(fault)


def _start(options: Options, job: str, undo: contextlib.ExitStack) -> None:
    """The likeliest framework claims its place in the trace at once, so that a wrong path is told here."""

    def start_too(module: ModuleType) -> None:
        try_to(module.__name__, lambda: session_of(module.__name__, options, dormant=False, job=job).start())

    first = _first_framework()
    try:
        _open(session_of(first, options, dormant=False, job=job))
    except (AttributeError, ImportError, RuntimeError) as fault:
        # A PyTorch that is too old may only be there to load another framework's data.
        if isinstance(fault, RuntimeError) and not any(map(importlib.util.find_spec, FOLDERS.keys() - {first})):
            raise
        cannot_start(first, fault)
    _keras.install(undo)
    for framework in FOLDERS.keys() - {first}:
        when_imported(framework, start_too, undo)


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


def mark(text: str) -> None:
    """Leaves a note at this point of the trace, such as the epoch or a sample's id. Does nothing unless recording."""
    for session in _session.running[-1:]:
        session.recorder.mark(as_text(str(text)))


def keep() -> None:
    """Keeps the values of the step that is under way, so that it replays. Does nothing unless recording.

    A step ends with `optimizer.step()`, so a call after that keeps the next one.
    """
    for session in _session.running[-1:]:
        session.recorder.keep()
