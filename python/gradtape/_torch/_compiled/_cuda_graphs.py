"""A CUDA graph that the program captures by hand is a region, and each of its replays is a call."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradtape._torch import _tensors
from gradtape._torch._compiled._capture import Capture
from gradtape._torch._compiled._graph import Graph
from gradtape._torch._patching import Function, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session


@dataclass
class _Captured:
    gradtape_graph: Graph
    tensors: list[torch.Tensor]
    after_each_replay: list[Callable[[], None]]


class CudaGraphs:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._captured = WeakIdKeyDictionary()
        self._during = contextlib.ExitStack()
        self.capture: Capture | None = None
        """The one that is under way. Its ops do not run, so they are not recorded."""

    def has_unseen_work(self, what: str) -> None:
        if self.capture is not None:
            self.capture.closed = f"its CUDA graph has {what}"

    def _begin(self, original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if self._session.calls.is_watching() and self.capture is None:
            self.capture = Capture(self._session.naming)
            self._during.enter_context(self._session.calls.unseen())
            self._during.enter_context(self.capture)

    def leave_capture(self) -> Capture | None:
        """A program that fails may never end its capture."""
        capture, self.capture = self.capture, None
        self._during.close()
        return capture

    def _end(self, original: Function, graph: Any, *args: Any, **kwargs: Any) -> None:
        capture = self.leave_capture()
        original(graph, *args, **kwargs)
        if capture is not None:
            with self._session.shielded(), _tensors.own_work():
                self._captured[graph] = _Captured(*capture.finish(), capture.after_each_replay)

    def _replay(self, original: Function, graph: Any) -> None:
        session, captured = self._session, self._captured.get(graph)
        if not session.calls.is_watching():
            original(graph)
        elif captured is None:
            session.notice(
                "This program replays a CUDA graph from before recording began. A NaN there may go unnoticed."
            )
            original(graph)
        else:
            session.calls.call(captured, lambda _: original(graph) or [], captured.tensors)
            # This is the step's one wait. After it the call would belong to the step before.
            if captured.after_each_replay:
                session.recorder.catch_up()
            for action in captured.after_each_replay:
                action()

    def install(self, undo: contextlib.ExitStack) -> None:
        def wrap(watch: Function, original: Function) -> Function:
            return lambda *args, **kwargs: watch(original, *args, **kwargs)

        for name, watch in {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}.items():
            undo.enter_context(wrapped(torch.cuda.CUDAGraph, name, functools.partial(wrap, watch)))
