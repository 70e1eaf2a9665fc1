"""A diagnosis in Python."""

import json
from typing import Any

from gradtape import _notebook
from gradtape._native import Reader, TraceError

Asked = tuple[int | None, list[str], int | None]
"""The failure, the places that are harmless, and a limit on memory."""


def in_html(reader: Reader, asked: Asked) -> str | None:
    """`None` if the trace has no answer, so that a notebook shows the repr."""
    try:
        return _notebook.embedded(reader.page(asked), reader.text(asked))
    except TraceError:
        return None


class Diagnosis(dict[str, Any]):
    """What `gradtape diagnose --json` prints. A notebook shows it as a page."""

    _reader: Reader | None = None
    """Not in a copy that a library has made with the constructor."""
    _asked: Asked

    @classmethod
    def of(cls, reader: Reader, asked: Asked) -> "Diagnosis":
        diagnosis = cls(json.loads(reader.diagnose(asked)))
        diagnosis._reader, diagnosis._asked = reader, asked
        return diagnosis

    def __reduce__(self) -> tuple[type[dict[str, Any]], tuple[dict[str, Any]]]:
        return dict, (dict(self),)

    def _repr_html_(self) -> str | None:
        return in_html(self._reader, self._asked) if self._reader else None

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(self._reader.text(self._asked).rstrip() if self._reader else repr(self))
