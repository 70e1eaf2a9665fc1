"""What the tests with PyTorch share: a warm Python, and a small training loop."""

import contextlib
import functools
import os
from unittest import mock

import torch
from torch import nn

from commands import ask
from warm import lasting_warm_python

_UNPATCHED_VARIABLES = dict(os.environ)


@functools.cache
def shared_warm_python():
    return lasting_warm_python(_UNPATCHED_VARIABLES)


def assert_replays(*args, reproduced=True, substituted=0):
    answer = ask("replay", "run.tape", "--backend", "torch", "--python", shared_warm_python(), *args)
    assert (answer["result"], answer["reproduced"]) == ("identical", reproduced), answer
    assert (answer["substituted"], answer["skipped"]) == (substituted, 0), answer
    return answer


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def large_model():
    """Past the size up to which parameters are copied before each update."""
    return nn.Sequential(nn.Linear(4, 1600), nn.Dropout(), nn.Linear(1600, 1600), nn.Linear(1600, 1))


def train(loss_of=None, *, steps=5, model=None, optimizer=None):
    """`loss_of` takes the model, a batch and the step."""
    model = small_model() if model is None else model
    optimizer = optimizer(model.parameters()) if optimizer else torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        batch = torch.randn(6, 4)
        loss = loss_of(model, batch, step) if loss_of else model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def read_ahead(loader, count=7):
    """Gives each batch after `count` more have been fetched, as Trainer does when it accumulates."""
    waiting = []
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.pop(0)
    yield from waiting


@contextlib.contextmanager
def pinning():
    """A `DataLoader` pins its batches as it does beside a GPU, with the same ops on the same thread."""
    accelerator = {
        "is_available": lambda: True,
        "current_accelerator": lambda check_available=False: None,
        "current_device_index": lambda: 0,
        "set_device_index": lambda index: None,
    }
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.multiple(torch.accelerator, **accelerator),
    ):
        library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
        yield


@contextlib.contextmanager
def batch_held_back():
    """Gives a function that lets a worker's second batch go, and returns when the loader's own thread has pinned it."""
    forking = torch.multiprocessing.get_context("fork")
    released = forking.Event()

    def collate(rows):
        assert rows == [0] or released.wait(60)
        return torch.tensor(rows)

    def fetch():
        released.set()
        next(batches)

    with pinning():
        options = dict(num_workers=1, pin_memory=True, collate_fn=collate, multiprocessing_context=forking)
        batches = iter(torch.utils.data.DataLoader(range(2), **options))
        next(batches)
        yield fetch
