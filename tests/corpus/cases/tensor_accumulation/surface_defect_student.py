"""Student-teacher anomaly detection in Lightning, with a pixel threshold chosen anew after each validation."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryPrecisionRecallCurve


class AdaptiveThreshold(BinaryPrecisionRecallCurve):
    """The score that gives the best F1, searched on a sample of the pixels."""

    def __init__(self, sample=20_000, **kwargs):
        super().__init__(validate_args=False, **kwargs)
        self.sample = sample

    def compute(self):
        scores, truth = torch.cat(self.preds), torch.cat(self.target)
        chosen = torch.randint(len(scores), (self.sample,))
        scores, order = scores[chosen].sort(descending=True)
        hits = truth[chosen][order].cumsum(0)
        return scores[(2 * hits / (torch.arange(1, self.sample + 1) + hits[-1])).argmax()]


class PostProcessor(L.Callback):
    def __init__(self, leaky):
        self.leaky = leaky
        self.pixel_threshold = AdaptiveThreshold()

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.pixel_threshold.update(outputs["anomaly_map"], outputs["mask"])

    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.threshold.copy_(self.pixel_threshold.compute())
        if not self.leaky:
            self.pixel_threshold.reset()


class StudentTeacher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Conv2d(1, 8, 8, stride=8).requires_grad_(False)
        self.student = nn.Conv2d(1, 8, 8, stride=8)
        self.register_buffer("threshold", torch.tensor(0.5))

    def forward(self, images):
        return (self.student(images) - self.teacher(images)).square().mean(1, keepdim=True)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).mean()

    def validation_step(self, batch, batch_idx):
        images, masks = batch
        return {"anomaly_map": nn.functional.interpolate(self(images).tanh(), scale_factor=8), "mask": masks}

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), lr=1e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    good = TensorDataset(torch.randn(48, 1, 64, 64))
    masks = (torch.rand(40, 1, 64, 64) > 0.95).long()
    mixed = TensorDataset(torch.randn(40, 1, 64, 64) + 3 * masks, masks)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=24,
        callbacks=[PostProcessor(leaky), *hooks.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(StudentTeacher(), DataLoader(good, batch_size=4), DataLoader(mixed, batch_size=8))
