"""Raises an error, since one label is beyond the classes."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x, labels = torch.randn(256, 16), torch.randint(10, (256,))
labels[123] = 10
model = nn.Linear(16, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for batch, target in DataLoader(TensorDataset(x, labels), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch), target).backward()
    optimizer.step()
