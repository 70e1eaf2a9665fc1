"""Telling a child process that trains from one that only loads data."""

import multiprocessing
from typing import Any

import torch


def trains(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether an op shows that a child has a model or peers."""
    # A spawned child first imports the main module again, whatever it is for.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return False
    with torch._C.DisableTorchFunction():
        tensors = (it for it in args if isinstance(it, torch.Tensor))
        has_model = any(it.requires_grad or isinstance(it, torch.nn.Parameter) for it in tensors)
    return has_model or "c10d" in op.namespace
