"""Runs a script with its CPU tensors as a GPU's, on the stand-in driver: on_stand_in.py [--record] SCRIPT ARGS."""

import contextlib
import ctypes
import runpy
import sys

import torch

import gradtape
from gradtape._torch import _bridge
from gradtape._torch._bridge import Bridge

# PyTorch's part: the primary context, and a stream in it.
driver, context, stream = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), ctypes.c_void_p()
if not driver.cuInit(0):
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuStreamCreate(ctypes.byref(stream), 1)


def synchronize():
    gradtape.pretend_loss = driver.cuStreamSynchronize(stream) == 700


def is_capturing():
    if getattr(gradtape, "pretend_loss", False):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    return getattr(gradtape, "pretend_capture", False)


gradtape.pretend_synchronize, _bridge._is_capturing = synchronize, is_capturing
Bridge.reads_main_memory = False
Bridge.cuda_number = lambda self, device: 0
Bridge.current_stream = staticmethod(lambda device: stream.value or 0)
Bridge.is_capturing = staticmethod(is_capturing)

records = sys.argv[1] == "--record"
sys.argv = sys.argv[1 + records :]
with gradtape.record(quiet=True) if records else contextlib.nullcontext():
    runpy.run_path(sys.argv[0], run_name="__main__")
