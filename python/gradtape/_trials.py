"""The errors of an Optuna study's trials. Optuna catches them, so they never end the program, but it logs them."""

import contextlib
import logging
from collections.abc import Callable, Iterator


class _Listener(logging.Handler):
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self._on_error = on_error

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, Exception):
            self._on_error(error)


@contextlib.contextmanager
def watched(on_error: Callable[[Exception], None]) -> Iterator[None]:
    logger, listener = logging.getLogger("optuna"), _Listener(on_error)
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)
