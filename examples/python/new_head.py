"""Barely learns, since its head is replaced after the optimizer is made."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.head = nn.Linear(32, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.stem(x).relu())


torch.manual_seed(0)
x = torch.randn(960, 16)
labels = (x[:, 0] > 0).long()
net = Net()
optimizer = torch.optim.Adam(net.parameters())
net.head = nn.Linear(32, 2)

for batch, target in zip(x.split(32), labels.split(32), strict=True):
    net.zero_grad()
    nn.functional.cross_entropy(net(batch), target).backward()
    optimizer.step()
