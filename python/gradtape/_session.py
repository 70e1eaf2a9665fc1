"""One front end's recording, from its start to the diagnosis that it ends with."""

import abc
import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

from gradtape import _endings, _native, _notebook, _patching, _processes, _trials
from gradtape._endings import Ending, Frames, ProcessEnding, frames_of, signal_handled_in
from gradtape._options import PARENT_PLACE_VARIABLE, PATH_VARIABLE, HarmError, Opening, Options, as_text, say

_LONGEST_MESSAGE = 20_000

running: list["Session"] = []
"""One for each framework that the program has imported. The latest to open a trace is last."""


class Recorder(Protocol):
    def open(self) -> None: ...
    def watch_for_signals(self) -> None: ...
    def has_seen_this_thread(self) -> bool: ...
    def note(self, text: str) -> None: ...
    def mark(self, text: str) -> None: ...
    def keep(self) -> None: ...
    def raised(self, kind: str, message: str, frames: Frames, caught: bool, /) -> None: ...
    def exiting(self, code: int | None, signal: str | None, frames: Frames) -> None: ...
    def close(self, environment: dict[str, str], gave_up: str | None) -> str | None: ...
    def abandon(self) -> None: ...


class Session(abc.ABC):
    recorder: Recorder
    wrapped: Callable[..., contextlib.AbstractContextManager[None]] = staticmethod(_patching.wrapped)

    def __init__(self, options: Options, *, dormant: bool = False, job: str | None = None) -> None:
        """A dormant one waits until its process trains. With `job`, this process began that, and speaks for it all."""
        self.options = options
        self._dormant, self._job = dormant, job
        self._undo = contextlib.ExitStack()
        self._notices: set[str] = set()
        self._attempt: int | None = None
        self._rank = 0
        self._closed = self._gave_up = self._has_ending = self._finished = self._is_for_process = False
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._watcher: _native.Watcher | None = None
        self._began = time.time()

    @abc.abstractmethod
    def _install(self, undo: contextlib.ExitStack) -> None:
        """Puts the front end's hooks in place."""

    @abc.abstractmethod
    def _environment(self) -> dict[str, str]: ...

    def _will_finish(self) -> None:  # noqa: B027
        """For what a front end has left open."""

    def start(self) -> None:
        with contextlib.ExitStack() as undo:
            _endings.install(self, undo)
            undo.enter_context(_trials.watched(functools.partial(self._record_error, caught=True)))
            self._install(undo)
            self._undo = undo.pop_all()
        running.insert(0 if self._attempt is None else len(running), self)

    def start_for_process(self) -> None:
        """Records until the process ends."""
        self.start()
        ending, self._is_for_process = ProcessEnding(), True
        self._undo.enter_context(self.wrapped(sys, "exit", ending.watch_exit))
        atexit.register(lambda: self.finish(ending.find(), is_at_exit=True))

    def is_dormant(self) -> bool:
        return self._dormant and self._attempt is None

    def has_ops(self) -> bool:
        return self._attempt is not None and self.recorder.has_seen_this_thread()

    def is_on_its_thread(self) -> bool:
        return (self._thread, self._process) == (threading.get_ident(), os.getpid())

    def give_way(self) -> None:
        """Another framework trains, so this one may only be loading its data. It is recorded once it trains too."""
        if self._attempt is None and not self._dormant and self.is_on_its_thread():
            self.finish(None)
            again = type(self)(self.options, dormant=True, job=self._job)
            again.start_for_process() if self._is_for_process else again.start()

    def _facts(self) -> dict[str, str]:
        return {name: as_text(value) for name, value in self._environment().items()}

    def opening(self, place_in_world: tuple[int, int] | None) -> Opening:
        options = self.options
        limits = options.max_size, options.tells_all, options.keep
        return Opening(options.path, place_in_world, _processes.worker(), options.harmless, self._facts(), *limits)

    def opened(self, attempt: int, rank: int, world_size: int) -> None:
        self._attempt, self._rank = attempt, rank
        running.sort(key=lambda session: session is self)
        self.recorder.watch_for_signals()
        if rank == 0 and not self.options.quiet:
            self._watcher = _native.Watcher(self.options.path, self._began, say)
        os.environ.pop(PATH_VARIABLE, None)
        os.environ.update(self.options.for_children() | {PARENT_PLACE_VARIABLE: f"{rank}/{world_size}"})

    def notice(self, text: str) -> None:
        """Tells the user once, and leaves the same words in the trace."""
        if text not in self._notices:
            self._notices.add(text)
            self.recorder.note(text)
            say(text)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Turns a fault in the body into the end of the recording, and not of the program."""
        try:
            yield
        except Exception as error:
            self.fault(error)

    def fault(self, fault: BaseException) -> None:
        """Gives up, unless this only passed through gradtape on its way to the program."""
        if not isinstance(fault, Exception) or isinstance(fault, HarmError) or signal_handled_in(frames_of(fault)):
            raise fault
        reason = as_text(str(fault) if isinstance(fault, OSError) else f"{type(fault).__name__}: {fault}")
        if not self._closed:
            self._closed = self._gave_up = True
            say(f"recording has stopped, and the program goes on without it: {reason}")
            with contextlib.suppress(Exception):
                self.recorder.close({}, reason)

    def stop_at_harm(self) -> NoReturn:
        self._close()
        raise HarmError(f"gradtape stopped the run at its first harm, as asked. The trace is {self.options.path}")

    def _close(self) -> None:
        if not self._closed:
            with self.shielded():
                if failure := self.recorder.close(self._facts(), None):
                    raise OSError(failure)
            self._closed = True

    def _record_error(self, error: Exception, *, caught: bool) -> None:
        if self._attempt is not None:
            with self.shielded():
                message = as_text(str(error))[:_LONGEST_MESSAGE]
                self.recorder.raised(type(error).__name__, message, frames_of(error), caught)

    def record_error_of_thread(self, error: Exception) -> None:
        if self.has_ops():
            self._record_error(error, caught=False)

    def record_ending(self, ending: Ending) -> None:
        """Only the first counts: an exception is followed by the exit status that it causes."""
        if self._attempt is None or self._has_ending:
            return
        self._has_ending = True
        if ending.error is not None:
            self._record_error(ending.error, caught=False)
        if ending.status is not None or ending.signal is not None:
            with self.shielded():
                self.recorder.exiting(ending.status, ending.signal, ending.frames)

    def _detach(self) -> None:
        running[:] = [session for session in running if session is not self]
        if self._watcher is not None:
            self._watcher.stop()
        self._undo.close()

    def finish(self, ending: Ending | None, *, is_at_exit: bool = False) -> None:
        if self._finished:
            return
        self._finished = True
        with self.shielded():
            self._will_finish()
        if ending is not None:
            self.record_ending(ending)
        self._close()
        with self.shielded():
            self._detach()
        # The last to finish speaks for them all.
        if self._attempt is None or any(other._attempt is not None for other in running):
            return
        path, prints = self.options.path, not self.options.quiet
        # `raise SystemExit` shows only in the exit status, so the diagnosis waits for that if it can.
        waits = is_at_exit and not self._gave_up
        if (waits and _native.watch_exit_status(path, self._attempt, self._rank, self._job, prints)) or not prints:
            return
        try:
            text = _native.diagnosis_text(path, self._attempt, self._job)
            if _notebook.shows_html() and not self._is_for_process:
                _notebook.show(_native.diagnosis_page(path, self._attempt, self._job), text)
            else:
                print(text, file=sys.stderr, end="")
        except (OSError, ValueError) as reason:
            # One warning is enough.
            if not self._gave_up:
                say(str(reason))

    def forked(self, is_recorded: bool) -> None:
        """Runs in the child, which gets a session of its own."""
        self.recorder.abandon()
        if self._watcher is not None:
            self._watcher.abandon()
        self._closed, self._finished, self._attempt = True, True, None
        self._detach()
        # If the parent has run no op it is a launcher, and the child is the run.
        options = dataclasses.replace(self.options, quiet=self.options.quiet or is_recorded)
        if not self._gave_up:
            type(self)(options, dormant=self._dormant or is_recorded).start_for_process()


def _after_fork() -> None:
    is_recorded = any(session._attempt is not None for session in running)
    for session in list(running):
        session.forked(is_recorded)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
