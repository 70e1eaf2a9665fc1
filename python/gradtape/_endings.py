"""How a program ends: by an exception, an exit status or an interrupt, in any of its threads and processes."""

import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtape import _processes
from gradtape._patching import Function

if TYPE_CHECKING:
    from gradtape._session import Session

Frames = list[tuple[FrameType, int]]
"""With their lines, innermost first."""


def frames_of(error: BaseException) -> Frames:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def signal_handled_in(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The signal whose handler is among these. Python runs one wherever the main thread happens to be."""
    codes = {frame.f_code for frame, _ in frames}
    # Where one handler serves several, these are the likeliest.
    for number in dict.fromkeys([signal.SIGTERM, signal.SIGINT, *signal.Signals]):
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        if any(getattr(each, "__code__", None) in codes for each in (handler, type(handler).__call__)):
            return number.name
    return None


class Ending(NamedTuple):
    frames: Frames
    error: Exception | None = None
    """What was raised, or what was being handled when the program exited."""
    status: int | None = None
    signal: str | None = None

    @classmethod
    def by_exit(cls, code: object, handling: BaseException | None, frames: Frames) -> "Ending":
        status = 0 if code is None else max(min(int(code), 2**32), -(2**32)) if isinstance(code, int) else 1
        if stop := "SIGINT" if isinstance(handling, KeyboardInterrupt) else signal_handled_in(frames):
            return cls(frames, None, status, stop)
        return cls(frames, handling if status and isinstance(handling, Exception) else None, status or None)

    @classmethod
    def by_exception(cls, error: BaseException) -> "Ending":
        if isinstance(error, SystemExit):
            return cls.by_exit(error.code, error.__context__, frames_of(error))
        if isinstance(error, KeyboardInterrupt):
            return cls(frames_of(error), signal="SIGINT")
        return cls(frames_of(error), error if isinstance(error, Exception) else None)


class ProcessEnding:
    """Exit functions are told of an uncaught exception, but not of a call to `sys.exit`."""

    def __init__(self) -> None:
        self._latest: tuple[Ending, int] | None = None
        # A process that a notebook has forked begins with the last error of a cell.
        self._inherited = id(getattr(sys, "last_value", None))

    def watch_exit(self, original: Function) -> Function:
        def exit(*args: Any) -> Any:
            if threading.current_thread() is threading.main_thread() and len(args) < 2:
                frames = list(traceback.walk_stack(sys._getframe(1)))
                ending = Ending.by_exit(args[0] if args else None, sys.exc_info()[1], frames)
                self._latest = ending, frames[-1][0].f_lasti
            return original(*args)

        return exit

    def find(self) -> Ending | None:
        # The interpreter leaves it there, whoever has replaced sys.excepthook.
        if isinstance(error := getattr(sys, "last_value", None), BaseException) and id(error) != self._inherited:
            return Ending.by_exception(error)
        if self._latest is None:
            return None
        # If the program caught that exit, its outermost frame went on.
        ending, instruction = self._latest
        return ending if ending.frames[-1][0].f_lasti == instruction else None


def _watch_hard_exit(session: "Session", original: Function) -> Function:
    """It runs no exit functions. Forked workers end so."""
    ending = ProcessEnding()

    def hard_exit(status: Any) -> Any:
        # Another thread may be a watchdog that means to end a hang, and must not wait for the recording.
        if session.is_on_its_thread() and isinstance(status, int):
            with contextlib.suppress(Exception):
                frames = list(traceback.walk_stack(sys._getframe()))[1:]
                # An exit function may call it, after an uncaught exception has ended the main thread.
                uncaught = None if threading.main_thread().is_alive() else ending.find()
                session.finish(uncaught or Ending.by_exit(status, sys.exc_info()[1], frames))
        return original(status)

    return hard_exit


def _watch_worker(session: "Session", original: Function) -> Function:
    """`multiprocessing` catches what a worker raises, and keeps only an exit status."""

    def bootstrap(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_tell() -> None:
            try:
                run()
            except BaseException as error:
                session.record_ending(Ending.by_exception(error))
                raise

        if _processes.loads_data(process):
            session.finish(None)
        else:
            process.run = run_and_tell  # type: ignore[method-assign]
        return original(process, *args, **kwargs)

    return bootstrap


def watch_thread(session: "Session", thread: threading.Thread) -> None:
    """The exception of a thread that has run ops is a failure, though the process goes on."""
    report = thread._invoke_excepthook  # type: ignore[attr-defined]

    def tell_and_report(thread: threading.Thread) -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            session.record_error_of_thread(error)
        report(thread)

    thread._invoke_excepthook = tell_and_report  # type: ignore[attr-defined]


def install(session: "Session", undo: contextlib.ExitStack) -> None:
    undo.enter_context(session.wrapped(os, "_exit", functools.partial(_watch_hard_exit, session)))
    undo.enter_context(session.wrapped(BaseProcess, "_bootstrap", functools.partial(_watch_worker, session)))
