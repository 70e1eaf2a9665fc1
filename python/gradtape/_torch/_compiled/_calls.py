"""The calls of compiled code in the pass that is under way, any of which may yet have to be run again."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gradtape._native import RegionCall
from gradtape._torch import _tensors
from gradtape._torch._compiled import _graph
from gradtape._torch._compiled._call import Call, Code
from gradtape._torch._compiled._region import Region
from gradtape._torch._compiled._shortage import WithinMemory
from gradtape._torch._mode import RecordingMode, lifted

if TYPE_CHECKING:
    from gradtape._torch._session import Session

GRAPH_ATTRIBUTE = "gradtape_graph"
"""Of compiled code: its graph, which may be pickled."""

_MOST_CALLS, _MOST_HELD_BYTES = 1024, 256 << 20
"""Of calls that no backward pass will follow."""
_MOST_PASSES_BEFORE_BACKWARD = 2
_ABORT = "A check in a compiled kernel failed, and that ended the process."


class _Thread(threading.local):
    is_busy = False
    """What it compiles and calls is gradtape's own, or is inside another call."""


def _in_an_optimizer(call: Callable[..., Any], *args: Any) -> Any:
    """Its frame gives the phase, since compiling may have done away with the optimizer's own."""
    return call(*args)


class Calls:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._regions = WeakIdKeyDictionary()
        self._calls: list[Call] = []
        self._forwards: dict[int, Call] = {}
        """By the numbers of their autograd nodes."""
        self._has_run_backward = False
        self._thread = _Thread()
        self._running: tuple[Call, tuple[Any, ...], int] | None = None
        """With its arguments and its thread."""

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Nothing that this thread does meanwhile is recorded."""
        was_busy, self._thread.is_busy = self._thread.is_busy, True
        was_ignored = self._session.recorder.ignore_this_thread(True)
        try:
            with lifted(RecordingMode), lifted(WithinMemory):
                yield
        finally:
            self._session.recorder.ignore_this_thread(was_ignored)
            self._thread.is_busy = was_busy

    def _unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.unseen():
            return function(*args)

    def is_watching(self) -> bool:
        session = self._session
        return not self._thread.is_busy and session.mode.is_on_this_thread() and not session.is_dormant()

    def _region_of(self, compiled: Any, forward: Call | None) -> Region:
        if (region := self._regions.get(compiled)) is None:
            graph: _graph.Graph | None = None
            closed: str | None = "its graph is not known. It may have been compiled before recording began"
            with contextlib.suppress(Exception), self.unseen():
                known = getattr(compiled, GRAPH_ATTRIBUTE)
                graph, closed = known if isinstance(known, _graph.Graph) else _graph.from_bytes(known), None
            region = Region(graph, closed, forward.region if forward else None, self._session.recorder)
            self._regions[compiled] = region
            if region.closed:
                self._session.notice(f"gradtape cannot see inside some compiled code, since {region.closed}.")
        return region  # type: ignore[no-any-return]

    def _forward_of_this_node(self) -> Call | None:
        node = torch._C._current_autograd_node()
        return self._forwards.get(node._sequence_nr()) if hasattr(node, "_compiled_autograd_key") else None

    def _prepare(self, compiled: Any, code: Code) -> tuple[Region, Call | None]:
        region = self._region_of(compiled, forward := self._forward_of_this_node())
        if region.is_backward:
            self._has_run_backward = True
        elif torch._C._current_graph_task_id() < 0 and (self._has_run_backward or self._holds_too_much()):
            self._session.recorder.catch_up()
            self.release()
        if region.graph is None or region.closed or (region.is_backward and forward is None) or _tensors.is_capturing():
            return region, None
        call = Call(region, region.graph, code, compiled, forward if region.is_backward else None)
        if call.forward:
            call.forward.awaits_backward = False
        elif call.awaits_backward:
            self._forwards.setdefault(torch._C._autograd._get_sequence_nr() - 1, call)
        return region, call

    def call(self, compiled: Any, code: Code, inputs: list[Any]) -> Sequence[Any]:
        """The code empties the list, so that it can free each input once it has used that."""
        session, prepared = self._session, None
        session.cuda_graphs.has_unseen_work("compiled code")
        if self.is_watching():
            with session.shielded():
                prepared = self._prepare(compiled, code)
        if prepared is None:
            return code(inputs)
        region, call = prepared
        arguments = region.arguments(inputs)

        def run(may_go_wrong: bool) -> Sequence[Any]:
            if call is not None:
                # Without the memory for its copies, the call goes ahead and cannot be run again.
                with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
                    call.keep(arguments, may_go_wrong)
            self._running = (call, arguments, threading.get_ident()) if call else None
            try:
                return code(inputs)
            finally:
                self._running = None

        try:
            results = self._record(region, call, arguments, run)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                self.run_again()
            raise
        if not self._forwards and session.recorder.is_first_pass():
            self.run_again()
        return results

    def _record(
        self, region: Region, call: Call | None, arguments: tuple[Any, ...], run: Callable[[bool], Any]
    ) -> Sequence[Any]:
        def recorded(number: RegionCall) -> None:
            if call is not None:
                call.recorded = number
                self._calls.append(call)

        record = functools.partial(self._session.recorder.call_region, region, arguments)
        results: Sequence[Any] = (functools.partial(_in_an_optimizer, record) if region.is_optimizer else record)(
            functools.partial(self._unseen, run), recorded
        )
        return results

    def aborted(self) -> None:
        """Runs on another thread while the process dies. An op of the graph that refuses its inputs is the cause."""
        if self._running is None:
            return
        call, arguments, thread = self._running

        def fail(_: bool) -> None:
            raise RuntimeError(_ABORT)

        with contextlib.suppress(RuntimeError):
            self._record(call.region, call, arguments, fail)
        self.run_again()
        if call.has_raised:
            frames = list(traceback.walk_stack(sys._current_frames()[thread]))
            self._session.recorder.raised("SIGABRT", _ABORT, frames, False)

    def _holds_too_much(self) -> bool:
        held = sum(call.held_bytes for call in self._calls if not call.awaits_backward)
        return len(self._calls) > _MOST_CALLS or held > _MOST_HELD_BYTES

    def release(self) -> None:
        """A pass has ended. A forward pass may still wait for its backward, as a generator's does in a GAN."""
        for call in self._calls:
            call.age += 1
        self._keep([it for it in self._calls if it.awaits_backward and it.age < _MOST_PASSES_BEFORE_BACKWARD])
        self._has_run_backward = False

    def forget_spoilt(self) -> None:
        """A call whose weights have changed cannot be run again, and the optimizer may need its inputs' room."""
        if self._calls:
            with self._session.shielded(), self.unseen():
                self._keep([call for call in self._calls if call.awaits_backward or call.is_intact()])

    def _keep(self, calls: list[Call]) -> None:
        self._calls = calls
        self._forwards = {number: call for number, call in self._forwards.items() if call in calls}

    @contextlib.contextmanager
    def _as_in(self, call: Call) -> Iterator[None]:
        """Only the recording sees the ops, though this may be inside any other op or hook."""
        with (
            _disable_current_modes(),
            torch._C._ForceDispatchKeyGuard(*call.keys),
            WithinMemory(self._session.options.memory_limit, self._session.recorder.live_bytes),
            self._session.mode.on_this_thread(),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            _tensors.free_to_wait(),
        ):
            yield

    def run_again(self) -> None:
        """In order, since a backward call takes what its forward call saved."""
        with self._session.shielded():
            for call in [] if _tensors.is_capturing() else list(self._calls):
                if not call.has_run_again:
                    with self._as_in(call):
                        call.run_again(self._session.recorder, self._unseen)
