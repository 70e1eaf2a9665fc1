"""Finding threads for statistics."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import torch

from gradtape._native import Threads

_OMP_PAUSE_SOFT = 1


@cache
def threads() -> Threads:
    """PyTorch's own OpenMP threads where they can be borrowed, and otherwise as many of our own."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return Threads.pool(torch.get_num_threads())
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"), mode=os.RTLD_NOLOAD)
        parallel = library.GOMP_parallel
        release_threads = library.omp_pause_resource_all
    except (OSError, AttributeError):
        return Threads.pool(torch.get_num_threads())
    # GNU OpenMP hangs in a child if the parent had started its threads, which unwatched it might not have.
    os.register_at_fork(before=lambda: release_threads(_OMP_PAUSE_SOFT))
    # This also applies PyTorch's thread count to OpenMP.
    torch.get_num_threads()
    return Threads.openmp(ctypes.cast(parallel, ctypes.c_void_p).value or 0)
