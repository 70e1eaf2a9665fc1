"""Fits a LightningModule, and prints its final weights. With `fault`, step 5 goes wrong on the last rank."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 2 if "ddp" in sys.argv else 1


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, index):
        inputs, targets = batch
        weight = 0.0 if "fault" in sys.argv and (self.global_step, self.global_rank) == (5, RANKS - 1) else 1.0
        loss = ((self.body(inputs) - targets) * weight).square().mean().sqrt()  # here
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        inputs, targets = batch
        self.log("error", (self.body(inputs) - targets).abs().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(32 * RANKS, 4), torch.randn(32 * RANKS, 1)), batch_size=8)
model = Regressor()
stop = lightning.pytorch.callbacks.EarlyStopping("error", check_finite=False)
trainer = lightning.Trainer(
    accelerator="cpu", devices=RANKS, max_epochs=2, gradient_clip_val=1.0, callbacks=[stop], enable_progress_bar=False
)
trainer.fit(model, loader, loader)
print([parameter.tolist() for parameter in model.parameters()])
