"""Its loss leaps once, since one sample is in the wrong unit."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(1280, 16)
y = x[:, :1].clone()
x[777] *= 100
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())

for batch, target in DataLoader(TensorDataset(x, y), batch_size=32):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), target).backward()
    optimizer.step()
