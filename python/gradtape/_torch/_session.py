"""One recording, from its start to the diagnosis that it ends with."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import torch

from gradtape import _native, _trials
from gradtape._options import PARENT_PLACE_VARIABLE, PATH_VARIABLE, HarmError, Options, as_text, say
from gradtape._torch import _endings, _environment, _frames, _hooks, _threads
from gradtape._torch._allocator import Allocator
from gradtape._torch._bridge import Bridge
from gradtape._torch._compiled import _compiler
from gradtape._torch._compiled._calls import Calls
from gradtape._torch._compiled._cuda_graphs import CudaGraphs
from gradtape._torch._endings import Ending, ProcessEnding, frames_of, signal_handled_in
from gradtape._torch._mode import RecordingMode
from gradtape._torch._naming import Naming
from gradtape._torch._optimizers import Optimizers
from gradtape._torch._patching import wrapped
from gradtape._torch._recheck import Rechecker
from gradtape._torch._samples import Samples
from gradtape._watchdog import Watchdog

_LONGEST_MESSAGE = 20_000

current: "Session | None" = None


class Session:
    def __init__(self, options: Options, *, dormant: bool = False, job: str | None = None) -> None:
        """A dormant one waits until its process trains. With `job`, this process began that, and speaks for it all."""
        self.options = options
        self.naming = Naming()
        self.allocator = Allocator(options.memory_limit)
        self.calls, self.cuda_graphs = Calls(self), CudaGraphs(self)
        self.optimizers = Optimizers(self)
        self.recorder = _native.Recorder(Bridge(self), options.stop_on_harm, dormant)
        dispatch = self.recorder.dispatch
        self.mode = RecordingMode(Rechecker(self, dispatch) if options.recheck else dispatch)
        self._dormant, self._job = dormant, job
        self._undo = contextlib.ExitStack()
        self._notices: set[str] = set()
        self._attempt: int | None = None
        self._rank = 0
        self._closed = self._gave_up = self._has_ending = self._finished = False
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._watchdog: Watchdog | None = None
        self._watcher: _native.Watcher | None = None
        self._began = time.time()

    def start(self) -> None:
        global current
        with contextlib.ExitStack() as undo:
            if self.options.eager:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            if self.options.eager and not self._dormant:
                self.notice("torch.compile is off for this run, as asked, so that every op is recorded.")
            _hooks.install(self, undo)
            self.optimizers.install(undo)
            Samples(self).install(undo)
            _compiler.install(self, undo)
            self.cuda_graphs.install(undo)
            _endings.install(self, undo)
            undo.callback(self.calls.release)
            undo.callback(_frames.forget_code)
            undo.enter_context(_trials.watched(functools.partial(self._record_error, caught=True)))
            undo.callback(self._release_allocator)
            undo.enter_context(self.mode.on_this_thread())
            self._undo = undo.pop_all()
        current = self

    def start_for_process(self) -> None:
        """Records until the process ends."""
        self.start()
        ending = ProcessEnding()
        self._undo.enter_context(wrapped(sys, "exit", ending.watch_exit))
        atexit.register(lambda: self.finish(ending.find(), is_at_exit=True))

    def is_dormant(self) -> bool:
        return self._dormant and self._attempt is None

    def is_on_its_thread(self) -> bool:
        return (self._thread, self._process) == (threading.get_ident(), os.getpid())

    def _release_allocator(self) -> None:
        # A forked child must not touch CUDA.
        if self._attempt is not None:
            self.allocator.close()

    def watchdog(self) -> Watchdog:
        """It starts once the process is known to have peers."""
        self._watchdog = self._watchdog or Watchdog(self.recorder, self._thread)
        return self._watchdog

    def opened(self, attempt: int, rank: int, world_size: int) -> None:
        self._attempt, self._rank = attempt, rank
        self.recorder.watch_for_signals()
        if world_size > 1:
            self.watchdog()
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
                if failure := self.recorder.close(_environment.describe(self.options.memory_limit), None):
                    raise OSError(failure)
            self._closed = True

    def _record_error(self, error: Exception, *, caught: bool) -> None:
        if self._attempt is not None:
            with self.shielded():
                message = as_text(str(error))[:_LONGEST_MESSAGE]
                self.recorder.raised(type(error).__name__, message, frames_of(error), caught)

    def record_error_of_thread(self, error: Exception) -> None:
        if self._attempt is not None and self.recorder.has_seen_this_thread():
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
        global current
        current = None
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._watcher is not None:
            self._watcher.stop()
        self._undo.close()

    def finish(self, ending: Ending | None, *, is_at_exit: bool = False) -> None:
        if self._finished:
            return
        self._finished = True
        with self.shielded():
            self.cuda_graphs.leave_capture()
        if ending is not None:
            self.record_ending(ending)
        self._close()
        with self.shielded():
            self._detach()
        if self._attempt is None:
            return
        path, prints = self.options.path, not self.options.quiet
        # `raise SystemExit` shows only in the exit status, so the diagnosis waits for that if it can.
        waits = is_at_exit and not self._gave_up
        if (waits and _native.watch_exit_status(path, self._attempt, self._rank, self._job, prints)) or not prints:
            return
        try:
            print(_native.diagnosis_text(path, self._attempt, self._job), file=sys.stderr, end="")
        except (OSError, ValueError) as reason:
            # One warning is enough.
            if not self._gave_up:
                say(str(reason))

    def forked(self) -> None:
        """Runs in the child, which gets a session of its own."""
        is_recorded = self._attempt is not None
        self.recorder.abandon()
        if self._watcher is not None:
            self._watcher.abandon()
        self._closed, self._finished, self._attempt = True, True, None
        self._detach()
        _threads.threads.cache_clear()
        # If the parent has run no op it is a launcher, and the child is the run.
        options = dataclasses.replace(self.options, quiet=self.options.quiet or is_recorded)
        if not self._gave_up:
            Session(options, dormant=self._dormant or is_recorded).start_for_process()


def _after_fork() -> None:
    if current is not None:
        current.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
