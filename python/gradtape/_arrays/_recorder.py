"""The native recorder as a session needs it: opened late, and by one thread at a time."""

import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gradtape._arrays._array import Arrays
from gradtape._arrays._step import Step
from gradtape._endings import Frames
from gradtape._lines import describe_line
from gradtape._native import ArrayRecorder, RecordedOp
from gradtape._options import say

if TYPE_CHECKING:
    from gradtape._arrays._session import Session

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|OOM when allocating|failed to allocate memory")


def is_out_of_memory(message: str) -> bool:
    return _OUT_OF_MEMORY.search(message) is not None


class Failure(NamedTuple):
    """Of the latest op that raised."""

    op: RecordedOp | None
    message: str


class Open(NamedTuple):
    native: ArrayRecorder
    step: Step
    arrays: Arrays


class Recorder:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.lock = threading.RLock()
        self.opened: Open | None = None
        self.failure: Failure | None = None
        self.threads: set[int] = set()
        """Those that have made a call."""
        self._notes: list[str] = []

    def open(self) -> None:
        session = self._session
        native = ArrayRecorder(session.framework, session.opening(session.place_in_world()))
        self.opened = Open(native, Step(native, session.assignment), Arrays())
        session.opened(*native.place)
        for text in self._notes:
            native.note(text)

    def _tell(self, tell: Callable[[Open], object]) -> None:
        with self._session.own_work():
            if self.opened is not None:
                tell(self.opened)

    @staticmethod
    def _stack(native: ArrayRecorder, frames: Frames) -> int:
        lines = ((frame.f_code, line, frame.f_globals) for frame, line in frames)
        return native.stack(
            [describe_line(code.co_filename, max(line or 0, 0), code.co_name, own) for code, line, own in lines]
        )

    def watch_for_signals(self) -> None:
        self._tell(lambda it: it.native.watch_for_signals())

    def has_seen_this_thread(self) -> bool:
        return threading.get_ident() in self.threads

    def note(self, text: str) -> None:
        self._notes.append(text)
        self._tell(lambda it: it.native.note(text))

    def mark(self, text: str) -> None:
        self._tell(lambda it: it.native.mark(text))

    def keep(self) -> None:
        self._tell(lambda it: it.native.keep())
        self._tell(lambda it: it.step.look_closely())

    def raised(self, kind: str, message: str, frames: Frames, caught: bool, /) -> None:
        # A framework may add a heading to an op's message.
        own = self.failure.op if self.failure and self.failure.message[-200:] in message else None

        def tell(opened: Open) -> None:
            session, stack = self._session, self._stack(opened.native, frames)
            if own is None:
                opened.step.close()
            op = own or session.record_refused_op(opened, message, frames)
            refusal = (
                (session.requested_bytes(message), *session.fullest_device()) if is_out_of_memory(message) else None
            )
            opened.native.raised((kind, message, stack), caught, op, refusal)
            opened.step.look_closely()

        self._tell(tell)

    def exiting(self, code: int | None, signal: str | None, frames: Frames) -> None:
        self._tell(lambda it: it.native.exiting(code, signal, self._stack(it.native, frames)))

    def close(self, environment: dict[str, str], gave_up: str | None) -> str | None:
        if gave_up is None:
            self._tell(lambda it: it.step.close())
        with self.lock:
            opened, self.opened = self.opened, None
            if opened is None:
                return None
            notices, failure = opened.native.close(environment, gave_up)
            opened.arrays.clear()
        for text in notices:
            say(text)
        return failure

    def abandon(self) -> None:
        if self.opened is not None:
            self.opened.native.abandon()
        self.opened, self.lock = None, threading.RLock()
