"""For torchrun. One rank meets a negative count, and its NaN reaches all."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(6):
    counts = torch.rand(16, 8)
    if (dist.get_rank(), step) == (1, 3):
        counts[5, 2] = -9
    optimizer.zero_grad()
    model(torch.log1p(counts)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
