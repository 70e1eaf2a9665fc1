"""Fits a LightningModule, and prints its final weights. With an argument, a batch of the second epoch goes wrong."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, index):
        inputs, targets = batch
        weight = 0.0 if len(sys.argv) > 1 and self.global_step == 5 else 1.0
        loss = ((self.body(inputs) - targets) * weight).square().mean().sqrt()  # here
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        inputs, targets = batch
        self.log("error", (self.body(inputs) - targets).abs().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(32, 4), torch.randn(32, 1)), batch_size=8)
model = Regressor()
stop = lightning.pytorch.callbacks.EarlyStopping("error", check_finite=False)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=2, gradient_clip_val=1.0, callbacks=[stop], enable_progress_bar=False
)
trainer.fit(model, loader, loader)
print([parameter.tolist() for parameter in model.parameters()])
