"""Runs a script on the stand-in driver, its CPU tensors taken for a GPU's: on_stand_in.py [--record] SCRIPT ARGS."""

import contextlib
import ctypes
import runpy
import sys

import gradtape
from gradtape._bridge import Bridge

# PyTorch's part: the primary context, and a stream in it.
driver, context, stream = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), ctypes.c_void_p()
if not driver.cuInit(0):
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuStreamCreate(ctypes.byref(stream), 1)

Bridge.reads_main_memory = False
Bridge.cuda_number = lambda self, device: 0
Bridge.current_stream = staticmethod(lambda device: stream.value or 0)
Bridge.is_capturing = staticmethod(lambda: getattr(gradtape, "pretend_capture", False))

records = sys.argv[1] == "--record"
sys.argv = sys.argv[1 + records :]
with gradtape.record(quiet=True) if records else contextlib.nullcontext():
    runpy.run_path(sys.argv[0], run_name="__main__")
