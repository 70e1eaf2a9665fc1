"""Running a function on several ranks: real processes, with gloo on the loopback interface."""

import contextlib
import datetime
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import gradtape

LOOPBACK = {"GLOO_SOCKET_IFNAME": {"linux": "lo", "darwin": "lo0"}[sys.platform]} if os.name == "posix" else {}

# Importing PyTorch takes seconds, so one server does it for all ranks of all tests.
_context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "pytest"])


def _run_rank(program, rank, world_size, store, options, variables):
    os.environ.update(LOOPBACK | dict(variables))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size, timeout=timeout)
    with contextlib.nullcontext() if options is None else gradtape.record(quiet=True, **options):
        result = program(rank)
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()


@contextlib.contextmanager
def started(program, world_size=2, *, recorded=True, env=(), **options):
    """`program` takes its rank. Yields the processes, and kills those that are left at the end."""
    store = Path(tempfile.mkdtemp(dir="."), "store").absolute().as_uri()
    shared = world_size, store, options if recorded else None, env
    processes = [_context.Process(target=_run_rank, args=(program, rank, *shared)) for rank in range(world_size)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_codes(processes):
    for process in processes:
        process.join(600)
    return [process.exitcode for process in processes]


def run(program, world_size=2, **options):
    """Gives what each rank returned."""
    with started(program, world_size, **options) as processes:
        assert exit_codes(processes) == [0] * world_size
    return [torch.load(f"result-{rank}.pt") for rank in range(world_size)]
