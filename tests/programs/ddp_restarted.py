"""Rank 1 is killed at step 3. After the restart, it makes a NaN at step 2 that its loss does not show."""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn

restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
# Built before the ranks have met, so each has only its environment to go by.
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
# The launcher's store outlives a restart, with the addresses of the dead in it.
store = dist.FileStore(f"store-{restarts}", 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = nn.parallel.DistributedDataParallel(model)
for step in range(5):
    if (restarts, rank, step) == (0, 1, 3):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    weight = torch.full((6, 1), float((restarts, rank, step) != (1, 1, 2)))
    loss = (model(torch.randn(6, 4)).square() * weight).sqrt().mean()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
    model.zero_grad()
dist.destroy_process_group()
