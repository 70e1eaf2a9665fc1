"""Signs of life from a rank that has gone quiet, which tell one that hangs from one that is dead, and show where."""

import os
import sys
import threading
import time
import traceback

from gradtape._native import Recorder

_SECONDS_BETWEEN_LOOKS = 0.5
_FIRST_REPORT_SECONDS = 2.0


class Watchdog:
    def __init__(self, recorder: Recorder, watched_thread: int) -> None:
        self._recorder = recorder
        self._watched, self._process = watched_thread, os.getpid()
        self._latest = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gradtape-watchdog", daemon=True)
        self._thread.start()

    def saw_collective(self) -> None:
        self._latest = time.monotonic()

    def _watch(self) -> None:
        since, due = self._latest, _FIRST_REPORT_SECONDS
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            if since != self._latest:
                since, due = self._latest, _FIRST_REPORT_SECONDS
            if (seconds := time.monotonic() - since) >= due:
                due = 2 * seconds
                self._report(seconds)

    def _report(self, seconds: float) -> None:
        frame = sys._current_frames().get(self._watched)
        self._recorder.quiet(seconds, list(traceback.walk_stack(frame)) if frame else [])

    def stop(self) -> None:
        # A forked child has no such thread, and may have been forked while the thread held a lock.
        if os.getpid() == self._process:
            self._stopping.set()
            self._thread.join()
