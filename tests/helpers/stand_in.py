"""Runs a script with its CPU tensors as a GPU's, on the stand-in driver: `on_stand_in` in devices.py starts it.

It plays PyTorch's part as well as it can: a context, streams and captures, a thread of autograd's own, and ops that
have the results of CUDA's. A script can import it, to provoke what only a GPU does.
"""

import _thread
import contextlib
import ctypes
import queue
import runpy
import sys
import threading
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

import cuda_ops
import gradtape
from gradtape._torch import _frames, _tensors
from gradtape._torch._bridge import Bridge

driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
driver.fakeCallCount.restype = ctypes.c_uint64


def check(code):
    words = ctypes.c_char_p()
    if code and not driver.cuGetErrorString(code, ctypes.byref(words)):
        raise torch.AcceleratorError(f"CUDA error: {words.value.decode()}")


class Stream:
    def __init__(self, is_default=False):
        self.handle = ctypes.c_void_p()
        if not is_default:
            check(driver.cuStreamCreate(ctypes.byref(self.handle), 1))

    def wait_stream(self, other):
        """The CPU has done all of its work already."""

    def synchronize(self):
        check(driver.cuStreamSynchronize(self.handle))

    def destroy(self):
        check(driver.cuStreamDestroy_v2(self.handle))


class Current(threading.local):
    stream = Stream(is_default=True)


current, lost = Current(), []


@contextlib.contextmanager
def stream(chosen):
    before, current.stream = current.stream, chosen
    yield
    current.stream = before


@contextlib.contextmanager
def capture(side=None):
    """It raises at its end if anything has spoilt it."""
    driver.cuCtxPushCurrent_v2(context)
    with stream(side or Stream()):
        check(driver.cuStreamBeginCapture_v2(current.stream.handle, 0))
        yield
        check(driver.cuStreamEndCapture(current.stream.handle, ctypes.byref(ctypes.c_void_p())))


class CUDAGraph(TorchDispatchMode):
    """The CPU has to run what is captured, so its writes are undone. A replay runs the ops again in the same memory."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for tensor in _tensors.strided_tensors([args, [*(kwargs or {}).values()]]):
            self.before.setdefault(tensor.untyped_storage(), tensor.untyped_storage().clone())
        result = op(*args, **(kwargs or {}))
        # Aliases, so that only the program decides which of its own objects last, and when a gradient is taken over.
        if op.namespace == "aten":
            self.ops.append(tree_map_only(torch.Tensor, torch.Tensor.detach, (op, args, kwargs or {}, result)))
        return result

    def capture_begin(self):
        self.ops, self.before, self.during = [], {}, contextlib.ExitStack()
        self.during.enter_context(capture())
        # The lowest mode, as a driver is below them all.
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in _get_current_dispatch_mode_stack()]
        for mode in [self, *reversed(modes)]:
            torch._C._push_on_torch_dispatch_stack(mode)

    def capture_end(self):
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in _get_current_dispatch_mode_stack()]
        for storage, before in self.before.items():
            storage.copy_(before)
        for mode in reversed(modes[:-1]):
            torch._C._push_on_torch_dispatch_stack(mode)
        self.during.close()

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            for op, args, kwargs, result in self.ops:
                for place, value in zip(*map(_tensors.strided_tensors, [result, op(*args, **kwargs)]), strict=True):
                    if not op.is_view:
                        place.copy_(value)


@contextlib.contextmanager
def graph(captured):
    captured.capture_begin()
    try:
        yield
    finally:
        captured.capture_end()


def is_capturing():
    for code in lost:
        check(code)
    status = ctypes.c_uint()
    driver.cuStreamIsCapturing(current.stream.handle, ctypes.byref(status))
    return bool(status)


def meet_any_fault():
    """From then on, any question to CUDA raises it."""
    lost.append(driver.cuStreamSynchronize(current.stream.handle))


def waiting(method):
    """For a method that waits for the stream, which spoils a capture."""

    def wait_and_call(tensor):
        if is_capturing():
            current.stream.synchronize()
        return method(tensor)

    return wait_and_call


def work(jobs):
    """Autograd's thread for a GPU. It has no frame of the program's, and counts its own nodes."""
    driver.cuCtxPushCurrent_v2(context)
    while True:
        modes, current.stream, call, arguments, keywords, answer = jobs.get()
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)
        try:
            outcome = call(*arguments, **keywords), None
        except Exception as error:
            outcome = None, error
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)
        del arguments, keywords
        answer.put(outcome)
        del outcome


def on_a_thread(run_backward):
    jobs = queue.SimpleQueue()
    worker = _thread.start_new_thread(work, (jobs,))

    def run(*arguments, **keywords):
        if threading.get_ident() == worker:
            return run_backward(*arguments, **keywords)
        answer = queue.SimpleQueue()
        jobs.put((_get_current_dispatch_mode_stack(), current.stream, run_backward, arguments, keywords, answer))
        result, error = answer.get()
        if error:
            raise error
        return result

    return run


def install():
    # A build of PyTorch for CUDA finds the stand-in too, and cannot use it.
    warnings.filterwarnings("ignore", "CUDA initialization")
    if not driver.cuInit(0):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxPushCurrent_v2(context)
    _frames._MARKS.update({(__name__, None): "plumbing", ("cuda_ops", None): "plumbing"})
    _tensors.is_capturing, Bridge.is_capturing = is_capturing, staticmethod(is_capturing)
    Bridge.reads_main_memory, Bridge.cuda_number = False, lambda self, device: 0
    Bridge.current_stream = staticmethod(lambda device: current.stream.handle.value or 0)
    torch.autograd._engine_run_backward = on_a_thread(torch.autograd._engine_run_backward)
    torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream = Stream, stream, lambda *_: current.stream
    torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, graph
    torch.cuda.set_device, torch.cuda.set_sync_debug_mode = lambda _: None, lambda _: None
    torch.Tensor.cuda, torch.nn.Module.cuda = lambda tensor, **_: tensor.to("cpu", copy=True), lambda module: module
    torch.Tensor.__bool__, torch.Tensor.__int__ = waiting(torch.Tensor.__bool__), waiting(torch.Tensor.__int__)
    cuda_ops.install()


def main():
    install()
    records = sys.argv[1] == "--record"
    sys.argv = sys.argv[1 + records :]
    with gradtape.record(quiet=True) if records else contextlib.nullcontext():
        runpy.run_path(sys.argv[0], run_name="__main__")
