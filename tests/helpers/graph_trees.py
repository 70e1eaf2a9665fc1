"""Inductor's CUDA graphs (`mode="reduce-overhead"`), for a script on the stand-in. Importing this turns them on.

As in PyTorch's `cudagraph_trees`, a graph is warmed up, then captured, and from then on it writes its results where the
last ones were, with no op. When the next step begins, any touch of the results of the step before raises an error.
"""

import ctypes

import torch
from torch._inductor import compile_fx, config, cudagraph_utils, output_code
from torch.multiprocessing.reductions import StorageWeakRef

OVERWRITTEN = "accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run"
given, replays = [], []


def begin_step():
    for reference, place in given:
        if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, OVERWRITTEN)
        # The memory is free for the next graph of the pool.
        ctypes.memset(place.data_ptr(), 0xFF, place.nbytes())
    given.clear()


def moved_to(place, result):
    ctypes.memmove(place.data_ptr(), result.untyped_storage().data_ptr(), place.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(place.data_ptr(), result.device, place.nbytes())
    given.append((StorageWeakRef(storage), place))
    return result.new_empty(0).set_(storage, result.storage_offset(), result.shape, result.stride())


def cudagraphify(code, *, is_backward, **_):
    places, graph, calls = {}, torch.cuda.CUDAGraph(), []

    def run(inputs):
        calls.append(None)
        own = {it.untyped_storage()._cdata for it in inputs if isinstance(it, torch.Tensor)}
        if not is_backward:
            begin_step()
        if len(calls) == 2:
            # The CPU's kernels cannot be captured, so they run beside an empty graph.
            with torch.cuda.graph(graph):
                pass
        if len(calls) >= 2:
            replays.append(graph.replay())
        results = list(code(inputs))
        for at, result in enumerate(results):
            if isinstance(result, torch.Tensor) and result.untyped_storage()._cdata not in own:
                place = places.setdefault(at, torch.UntypedStorage(result.untyped_storage().nbytes()))
                results[at] = moved_to(place, result)
        return results

    return run


# Inductor would find that the CPU has no CUDA graphs.
cudagraph_utils.check_lowering_disable_cudagraph = lambda *_, **__: None
output_code._get_runtime_cudagraph_fail_reason = lambda _: None
output_code.CompiledFxGraph.device_index = lambda _: 0
# A value that is set would hold on this thread alone.
config._config["graph_partition"].default = False
compile_fx.cudagraphify = cudagraphify
