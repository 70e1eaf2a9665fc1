"""The recording of a JAX or TensorFlow program."""

import abc
import contextlib
import re
import threading
from collections.abc import Iterator

from gradtape import _keras, _machine, _session
from gradtape._arrays._recorder import Open, Recorder
from gradtape._endings import Frames
from gradtape._native import RecordedOp, parse_size
from gradtape._options import Options, say

_REQUEST = re.compile(r"(?:allocat\w+|request for) (\d+(?:\.\d+)?) ?([KMGT]i?B|B\b|bytes)")


class _Thread(threading.local):
    is_busy = False
    """What it asks of the framework is gradtape's own."""


class Session(_session.Session):
    recorder: Recorder
    framework: str
    assignment: str
    """The name of the op that puts a step's results in the place of the state."""

    def __init__(self, options: Options, *, dormant: bool = False, job: str | None = None) -> None:
        super().__init__(options, dormant=dormant, job=job)
        self.recorder = Recorder(self)
        self._own = _Thread()
        self._has_trained = False

    @abc.abstractmethod
    def fullest_device(self) -> tuple[str | None, int | None]:
        """With its capacity. `None` is the CPU."""

    def requested_bytes(self, message: str) -> int:
        """By an error for want of memory. 0 if that does not say."""
        said = _REQUEST.search(message)
        return parse_size(said[1] + said[2].replace("bytes", "B")) if said else 0

    def record_refused_op(self, opened: Open, message: str, frames: Frames) -> RecordedOp | None:
        """For an error that no call has raised."""
        return None

    def place_in_world(self) -> tuple[int, int] | None:
        return None

    def _environment(self) -> dict[str, str]:
        memory = _machine.main_memory()
        return _machine.describe(["CUDA_VISIBLE_DEVICES", "XLA_FLAGS"]) | (
            {"memory.cpu": str(memory)} if memory else {}
        )

    def opened(self, attempt: int, rank: int, world_size: int) -> None:
        super().opened(attempt, rank, world_size)
        for flag, value in [("--memory-limit", self.options.memory_limit), ("--recheck", self.options.recheck)]:
            if value:
                self.notice(f"{flag} is for PyTorch and the engine, so it is ignored.")

    def is_busy(self) -> bool:
        return self._own.is_busy

    def is_watching(self) -> bool:
        return not self._own.is_busy and not self._closed

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """A fault in the body ends the recording, and not the program."""
        with self.recorder.lock:
            was_busy, self._own.is_busy = self._own.is_busy, True
            try:
                with self.shielded():
                    yield
            finally:
                self._own.is_busy = was_busy

    def recording(self, *, trains: bool, is_of_program: bool) -> Open | None:
        """Opens the trace, unless this framework may only be loading the data for another."""
        others = [other for other in _session.running if other is not self]
        if self.recorder.opened is None and not self._closed:
            is_free = not self._dormant and not any(other.has_ops() for other in others)
            # Nobody needs to choose TensorFlow as the backend of Keras, so that says nothing.
            is_chosen = _keras.backend() == self.framework != "tensorflow"
            if trains or (is_of_program and is_chosen) or (is_free and (is_of_program or not others)):
                self.recorder.open()
        if trains and not self._has_trained:
            self._has_trained = True
            for other in others:
                other.give_way()
        if self.recorder.opened is not None:
            self.recorder.threads.add(threading.get_ident())
        return self.recorder.opened

    def hear_news(self) -> None:
        """Call after each of the program's calls. It raises if the user wants the run stopped at its first harm."""
        if self.recorder.opened is not None:
            notices, is_harmed = self.recorder.opened.native.news()
            for text in notices:
                say(text)
            if is_harmed and self.options.stop_on_harm:
                self.stop_at_harm()
