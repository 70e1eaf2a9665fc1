"""Waiting for a call's results, which unwatched the program does later and elsewhere."""

import _thread
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import jax

from gradtape._jax import _places

_SECONDS_TO_TAKE_RESULTS = 0.1


class Interrupt:
    """A Ctrl-C during the wait is put off until the program has the results, since it may have donated its weights."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None

    def put_off(self) -> None:
        self._timer = threading.Timer(_SECONDS_TO_TAKE_RESULTS, _thread.interrupt_main)

    def send_soon(self) -> None:
        if self._timer is not None and self._timer.ident is None:
            self._timer.start()

    def raise_if_put_off(self) -> None:
        if self._timer is not None and threading.current_thread() is threading.main_thread():
            timer, self._timer = self._timer, None
            if not timer.finished.is_set():
                timer.cancel()
                raise KeyboardInterrupt


def wait(results: Sequence[Any], interrupt: Interrupt) -> Exception | None:
    """Returns the error that the program will meet when it reads one."""
    for _ in range(2):
        try:
            jax.block_until_ready(results)
            return None
        except KeyboardInterrupt:
            interrupt.put_off()
        except Exception as error:
            return error
    raise KeyboardInterrupt


def is_in_callback() -> bool:
    """On a thread of XLA's, for which a recorded call may be waiting."""
    if threading.current_thread() is threading.main_thread():
        return False
    *_, (outermost, _) = traceback.walk_stack(sys._getframe())
    return _places.is_plumbing(outermost.f_code.co_filename)
