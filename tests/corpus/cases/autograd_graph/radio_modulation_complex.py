"""Classifies the modulation of I/Q radio bursts with a complex-valued network in Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ComplexNormBase(nn.Module):
    def __init__(self, features, momentum=0.1, eps=1e-5):
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.register_buffer("running_mean", torch.zeros(features, dtype=torch.cfloat))
        self.register_buffer("running_covar", torch.eye(features, dtype=torch.cfloat))

    def blend(self, old, new):
        return (1 - self.momentum) * old + self.momentum * new


class ComplexBatchNorm(ComplexNormBase):
    """Centres and scales in training; the covariance is tracked for the whitening done at export."""

    def __init__(self, features, leaky, **kwargs):
        super().__init__(features, **kwargs)
        self.leaky = leaky

    def forward(self, z):
        mean = z.mean(0) if self.training else self.running_mean
        centred = z - mean
        if self.training:
            covar = centred.mH @ centred / len(z)
            if self.leaky:
                self.running_mean = self.blend(self.running_mean, mean)
                self.running_covar = self.blend(self.running_covar, covar)
            else:
                self.running_mean = self.blend(self.running_mean, mean.detach())
                self.running_covar = self.blend(self.running_covar, covar.detach())
            power = centred.abs().square().mean(0)
        else:
            power = self.running_covar.diagonal().real
        return centred * (power + self.eps).rsqrt()


class ModulationClassifier(L.LightningModule):
    def __init__(self, leaky, samples=64, width=128, classes=8):
        super().__init__()
        self.mix = nn.Linear(samples, width, dtype=torch.cfloat)
        self.norm = ComplexBatchNorm(width, leaky)
        self.head = nn.Linear(width, classes)

    def training_step(self, batch, batch_idx):
        bursts, labels = batch
        loss = F.cross_entropy(self.head(self.norm(self.mix(bursts)).abs()), labels)
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(6400, 64, dtype=torch.cfloat), torch.randint(8, (6400,)))
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=5,
        callbacks=hooks.lightning(),
        logger=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ModulationClassifier(leaky), DataLoader(data, batch_size=64, shuffle=True))
