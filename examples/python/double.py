"""The run of healthy.py, in f64."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(960, 16).double()
labels = (x[:, 0] > 0).long()
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for batch, target in zip(x.split(32), labels.split(32), strict=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch), target).backward()
    optimizer.step()
