"""Running a sample of ops a second time, to catch a wrong result that is no NaN."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from gradtape._options import say
from gradtape._torch import _schema, _statistics, _tensors
from gradtape._torch._dispatch_keys import is_composite

if TYPE_CHECKING:
    from gradtape._torch._session import Session

# A kernel that adds in whatever order its threads finish would hardly agree with itself this often.
_RUNS_TO_SETTLE = 8


@functools.cache
def _results_of(op: Any) -> list[int]:
    """The places of the results that mean something, if the op may run again with no effect on the program."""
    schema = _schema.describe(op)
    writes = any(access in ("update", "overwrite") for access in schema.access)
    if not schema.name.startswith("aten.") or writes or schema.random or schema.feels_autocast or is_composite(op):
        return []
    return [index for index, kind in enumerate(schema.produces) if kind == "result"]


def _digests(op: Any, result: Any) -> list[int]:
    results = result if len(op._schema.returns) > 1 else [result]
    tensors = _tensors.strided_tensors([results[index] for index in _results_of(op)])
    with torch._C._DisableTorchDispatch():
        return [_statistics.of(tensor)[-1] for tensor in tensors if _tensors.is_plain(type(tensor))]


class Rechecker:
    def __init__(self, session: "Session", dispatch: Callable[..., Any]) -> None:
        self._session, self._dispatch = session, dispatch
        # The program's own random numbers must not move.
        self._random = random.Random()
        self._noisy: set[Any] = set()

    def __call__(self, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._dispatch(mode, op, types, args, kwargs)
        if self._random.random() < self._session.options.recheck and not types and op not in self._noisy:
            # A second run that fails, as for want of memory, proves nothing.
            with self._session.shielded(), contextlib.suppress(RuntimeError, TypeError, ValueError):
                self._recheck(op, result, lambda: op(*args, **(kwargs or {})))
        return result

    def _recheck(self, op: Any, result: Any, run: Callable[[], Any]) -> None:
        if not _results_of(op) or _tensors.is_capturing():
            return
        first = _digests(op, result)
        if not first or (second := _digests(op, run())) == first:
            return
        later = [_digests(op, run()) for _ in range(_RUNS_TO_SETTLE)]
        if later[0] not in (first, second) or any(each != later[0] for each in later):
            self._noisy.add(op)
            self._session.notice(f"{op} gives other bits from one run to the next, so it is no longer rechecked.")
            return
        digest = next(own for own, other in zip(first, second, strict=True) if own != other)
        self._session.recorder.mismatch(digest, later[0] == second)
        say(f"{op} gave two different results for the same inputs. The hardware may be at fault.")
