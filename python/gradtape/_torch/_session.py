"""The recording of a PyTorch program."""

import contextlib

import torch

from gradtape import _native, _session
from gradtape._options import Options
from gradtape._torch import _environment, _frames, _hooks, _patching, _threads
from gradtape._torch._allocator import Allocator
from gradtape._torch._bridge import Bridge
from gradtape._torch._compiled import _compiler
from gradtape._torch._compiled._calls import Calls
from gradtape._torch._compiled._cuda_graphs import CudaGraphs
from gradtape._torch._keras_optimizers import KerasOptimizers
from gradtape._torch._mode import RecordingMode
from gradtape._torch._naming import Naming
from gradtape._torch._optimizers import Optimizers
from gradtape._torch._recheck import Rechecker
from gradtape._torch._samples import Samples
from gradtape._watchdog import Watchdog


class Session(_session.Session):
    recorder: _native.Recorder
    wrapped = staticmethod(_patching.wrapped)

    def __init__(self, options: Options, *, dormant: bool = False, job: str | None = None) -> None:
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            raise RuntimeError(f"gradtape needs PyTorch 2.10 or newer, and this is {torch.__version__}")
        super().__init__(options, dormant=dormant, job=job)
        self.naming = Naming()
        self.allocator = Allocator(options.memory_limit)
        self.calls, self.cuda_graphs = Calls(self), CudaGraphs(self)
        self.optimizers = Optimizers(self)
        self.recorder = _native.Recorder(Bridge(self), options.stop_on_harm, dormant)
        dispatch = self.recorder.dispatch
        self.mode = RecordingMode(Rechecker(self, dispatch) if options.recheck else dispatch)
        self._watchdog: Watchdog | None = None

    def _install(self, undo: contextlib.ExitStack) -> None:
        if self.options.eager:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if self.options.eager and not self._dormant:
            self.notice("torch.compile is off for this run, as asked, so that every op is recorded.")
        _hooks.install(self, undo)
        self.optimizers.install(undo)
        KerasOptimizers(self).install(undo)
        Samples(self).install(undo)
        _compiler.install(self, undo)
        self.cuda_graphs.install(undo)
        undo.callback(self.calls.release)
        undo.callback(_frames.forget_code)
        undo.callback(self._release_allocator)
        undo.enter_context(self.mode.on_this_thread())
        undo.callback(lambda: self._watchdog.stop() if self._watchdog else None)

    def _environment(self) -> dict[str, str]:
        return _environment.describe(self.options.memory_limit)

    def _will_finish(self) -> None:
        self.cuda_graphs.leave_capture()

    def _release_allocator(self) -> None:
        # A forked child must not touch CUDA.
        if self._attempt is not None:
            self.allocator.close()

    def watchdog(self) -> Watchdog:
        """It starts once the process is known to have peers."""
        self._watchdog = self._watchdog or Watchdog(self.recorder, self._thread)
        return self._watchdog

    def opened(self, attempt: int, rank: int, world_size: int) -> None:
        super().opened(attempt, rank, world_size)
        if world_size > 1:
            self.watchdog()

    def forked(self, is_recorded: bool) -> None:
        _threads.threads.cache_clear()
        super().forked(is_recorded)
