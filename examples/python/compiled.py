"""Goes NaN inside compiled code, since one row is all zeros."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 4, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@torch.compile
def loss_of(x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    unit = y / y.norm(dim=1, keepdim=True)
    return unit[:, 0].mean()


data = torch.randn(96, 8)
data[50] = 0
for batch in data.split(16):
    optimizer.zero_grad()
    loss_of(batch).backward()
    optimizer.step()
