"""One recording, from its start to the diagnosis that it ends with."""

import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch

from gradtape import _environment, _hooks, _native, _trials
from gradtape._allocator import Allocator
from gradtape._bridge import Bridge
from gradtape._frames import as_text
from gradtape._mode import RecordingMode
from gradtape._naming import Naming
from gradtape._options import PARENT_VARIABLE, PATH_VARIABLE, HarmError, Options, say
from gradtape._recheck import Rechecker
from gradtape._watchdog import Watchdog

_LONGEST_MESSAGE = 20_000

current: "Session | None" = None


def _is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler wherever the main thread happens to be."""
    handlers = [getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals())]
    codes = [getattr(each, "__code__", None) for handler in handlers for each in (handler, type(handler).__call__)]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.naming = Naming()
        self.allocator = Allocator(options.memory_limit)
        self.recorder = _native.Recorder(Bridge(self), options.stop_on_harm)
        dispatch = self.recorder.dispatch
        self.mode = RecordingMode(Rechecker(self, dispatch) if options.recheck else dispatch)
        self._undo = contextlib.ExitStack()
        self._notices: set[str] = set()
        self._attempt: int | None = None
        self._closed = self._gave_up = False
        self._thread = threading.get_ident()
        self._watchdog: Watchdog | None = None

    def start(self) -> None:
        global current
        with contextlib.ExitStack() as undo:
            if self.options.eager:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
                self.notice("torch.compile is off for this run, as asked, so that every op is recorded.")
            _hooks.install(self, undo)
            undo.enter_context(_trials.watched(functools.partial(self._record_error, caught=True)))
            undo.callback(self._release_allocator)
            undo.enter_context(self.mode.on_this_thread())
            self._undo = undo.pop_all()
        current = self

    def _release_allocator(self) -> None:
        # A forked child must not touch CUDA.
        if self._attempt is not None:
            self.allocator.close()

    def watchdog(self) -> Watchdog:
        """It starts once the process is known to have peers."""
        self._watchdog = self._watchdog or Watchdog(self.recorder, self._thread)
        return self._watchdog

    def opened(self, attempt: int, world_size: int) -> None:
        self._attempt = attempt
        if world_size > 1:
            self.watchdog()
        # This process is the run. Its children, data loaders among them, are not.
        if os.environ.pop(PATH_VARIABLE, None) and "LOCAL_RANK" not in os.environ:
            os.environ[PARENT_VARIABLE] = self.options.path

    def notice(self, text: str) -> None:
        """Tells the user once, and leaves the same words in the trace."""
        if text not in self._notices:
            self._notices.add(text)
            self.recorder.note(text)
            say(text)

    def look_for_compiled_code(self) -> None:
        compiler = sys.modules.get("torch._dynamo.convert_frame")
        if getattr(compiler, "FRAME_COUNTER", 0) and not self.options.eager:
            self.notice(
                "This program uses PyTorch's compiler, and gradtape cannot see inside the kernels that torch.compile "
                "makes. Record with --eager to see every op at its own line."
            )

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Turns a fault in the body into the end of the recording, and not of the program."""
        try:
            yield
        except Exception as error:
            self.fault(error)

    def fault(self, fault: BaseException) -> None:
        """Gives up, unless this only passed through gradtape on its way to the program."""
        if not isinstance(fault, Exception) or isinstance(fault, HarmError) or _is_from_signal_handler(fault):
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
                self.look_for_compiled_code()
                if failure := self.recorder.close(_environment.describe(self.options.memory_limit), None):
                    raise OSError(failure)
            self._closed = True

    def _record_error(self, error: Exception, *, caught: bool) -> None:
        if self._attempt is not None:
            with self.shielded():
                frames = list(traceback.walk_tb(error.__traceback__))[::-1]
                self.recorder.raised(type(error).__name__, as_text(str(error))[:_LONGEST_MESSAGE], frames, caught)

    def _detach(self) -> None:
        global current
        current = None
        if self._watchdog is not None:
            self._watchdog.stop()
        self._undo.close()

    def finish(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._record_error(error, caught=False)
        self._close()
        with self.shielded():
            self._detach()
        if self._attempt is not None and not self.options.quiet:
            try:
                print(_native.diagnosis_text(self.options.path, self._attempt), file=sys.stderr, end="")
            except (OSError, ValueError) as reason:
                # One warning is enough.
                if not self._gave_up:
                    say(str(reason))

    def forked(self) -> None:
        """Runs in the child. If the parent has run no op it is a launcher, and the child may be the run."""
        if self._attempt is not None:
            self.recorder.abandon()
            self._closed, self._attempt = True, None
            self._detach()


def _after_fork() -> None:
    if current is not None:
        current.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
