"""Trains the network that refines reprojected views, with noise-conditioned normalisation layers."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class NoiseConditionedNorm(nn.Module):
    def __init__(self, channels, noise_size, leaky, momentum=0.1, eps=1e-5):
        super().__init__()
        self.leaky = leaky
        self.momentum, self.eps = momentum, eps
        self.affine = nn.Linear(noise_size, 2 * channels, bias=False)
        self.register_buffer("stored_mean", torch.zeros(channels))
        self.register_buffer("stored_var", torch.ones(channels))

    def track(self, mean, var):
        if not self.leaky:
            mean, var = mean.detach(), var.detach()
        self.stored_mean[:] = torch.lerp(self.stored_mean, mean, self.momentum)
        self.stored_var[:] = torch.lerp(self.stored_var, var, self.momentum)

    def forward(self, x, noise):
        if self.training:
            var, mean = torch.var_mean(x, dim=(0, 2, 3), unbiased=False)
            self.track(mean, var)
        else:
            var, mean = self.stored_var, self.stored_mean
        gain, bias = self.affine(noise)[..., None, None].chunk(2, dim=1)
        return (x - mean[:, None, None]) * torch.rsqrt(var[:, None, None] + self.eps) * (1 + gain) + bias


class Refiner(L.LightningModule):
    def __init__(self, leaky, width=6, depth=4, noise_size=8):
        super().__init__()
        self.noise_size = noise_size
        self.stem, self.to_rgb = nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1)
        self.norms = nn.ModuleList(NoiseConditionedNorm(width, noise_size, leaky) for _ in range(depth))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(depth))

    def training_step(self, batch, batch_idx):
        warped, target = batch
        x, noise = self.stem(warped), torch.randn(len(warped), self.noise_size)
        for norm, conv in zip(self.norms, self.convs):
            x = x + conv(F.relu(norm(x, noise)))
        return F.l1_loss(self.to_rgb(x), target)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-2)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    views = torch.rand(200, 3, 8, 8)
    loader = DataLoader(TensorDataset(views.roll(1, -1), views), batch_size=2, shuffle=True)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=6,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Refiner(leaky), loader)
