"""Data-parallel training on two ranks, one of which gets a batch whose weights are all 0."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def train(rank):
    if os.name == "posix":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(5):
        weight = torch.full((6, 1), float((rank, step) != (1, 2)))
        loss = (model(torch.randn(6, 4)).square() * weight).sqrt().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork" if sys.platform == "linux" else "spawn")
