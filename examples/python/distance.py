"""Goes NaN, since the two halves of one pair are the same."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
left, right = torch.randn(2, 128, 8)
right[70] = left[70]
model = nn.Sequential(nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters())

for a, b in DataLoader(TensorDataset(left, right), batch_size=16):
    optimizer.zero_grad()
    squared = (model(a) - model(b)).square().sum(1)
    distance = torch.sqrt(squared)
    distance.mean().backward()
    optimizer.step()
