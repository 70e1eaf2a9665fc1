"""Which samples of its data set each batch of a DataLoader holds.

A loader draws a batch's indices in the main process, whoever fetches it, and gives batches in the order of their draws.
"""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter as Batches
from torch.utils.data.dataloader import _DatasetKind

from gradtape._torch import _tensors
from gradtape._torch._patching import Function, hide_from_compiler, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session

_DEEPEST = 4
_MOST_TENSORS = 64


def _tensors_in(batch: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if torch.is_tensor(batch):
        yield batch
    elif depth < _DEEPEST and isinstance(batch, Mapping | list | tuple):
        for part, _ in zip(batch.values() if isinstance(batch, Mapping) else batch, range(_MOST_TENSORS), strict=False):
            yield from _tensors_in(part, depth + 1)


def _as_numbers(indices: Any) -> list[int]:
    return [operator.index(it) for it in (indices.tolist() if hasattr(indices, "tolist") else indices)]


def _in_whole(dataset: Any, drawn: Any) -> list[int] | None:
    """Through `random_split` and other subsets. None for indices that are no numbers."""
    try:
        indices = _as_numbers(drawn) if isinstance(drawn, list | tuple) or hasattr(drawn, "tolist") else None
        while indices is not None and type(dataset) is Subset:
            dataset, indices = dataset.dataset, _as_numbers([dataset.indices[index] for index in indices])
    except (TypeError, IndexError):
        return None
    return indices if indices and min(indices) >= 0 and max(indices) < 2**64 else None


class Samples:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._drawn: WeakKeyDictionary[Batches, deque[Any]] = WeakKeyDictionary()

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(wrapped(Batches, "_reset", self._watch_reset))
        undo.enter_context(wrapped(Batches, "_next_index", self._watch_draw))
        undo.enter_context(wrapped(Batches, "__next__", self._watch_batch))
        hide_from_compiler(Samples._tell, and_its_calls=True)

    def _watch_reset(self, original: Function) -> Function:
        def reset(batches: Batches, *args: Any, **kwargs: Any) -> Any:
            if batches._dataset_kind == _DatasetKind.Map and getattr(batches, "_in_order", True):
                self._drawn[batches] = deque()
            return original(batches, *args, **kwargs)

        return reset

    def _watch_draw(self, original: Function) -> Function:
        def next_index(batches: Batches) -> Any:
            drawn = original(batches)
            # Workers draw ahead, so theirs can be followed only from a reset.
            if batches._num_workers == 0 and batches._dataset_kind == _DatasetKind.Map:
                self._drawn[batches] = deque()
            if batches in self._drawn:
                # A sampler may fill the same list again.
                self._drawn[batches].append(drawn.copy() if type(drawn) is list else drawn)
            return drawn

        return next_index

    def _watch_batch(self, original: Function) -> Function:
        def next_batch(batches: Batches) -> Any:
            try:
                batch = original(batches)
            except BaseException:
                # Whether this used up a draw is not known.
                self._drawn.pop(batches, None)
                raise
            if waiting := self._drawn.get(batches):
                self._tell(batches._dataset, waiting.popleft(), batch)
            return batch

        return next_batch

    def _tell(self, dataset: Any, drawn: Any, batch: Any) -> None:
        with self._session.shielded(), _tensors.own_work():
            if indices := _in_whole(dataset, drawn):
                plain = (it for it in _tensors_in(batch) if it.layout == torch.strided and not it.is_nested)
                self._session.recorder.samples([it for it in plain if it.shape[:1] == (len(indices),)], indices)
