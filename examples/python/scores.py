"""Trains well, and saves each class's accuracy. No sample has the third class, so its accuracy is 0 / 0."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(960, 16)
labels = (x[:, 0] > 0).long()
model = nn.Linear(16, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for batch, target in zip(x.split(32), labels.split(32), strict=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch), target).backward()
    optimizer.step()

right = labels[model(x).argmax(1) == labels]
accuracy = right.bincount(minlength=3) / labels.bincount(minlength=3)
torch.save({"model": model.state_dict(), "accuracy": accuracy}, "checkpoint.pt")
