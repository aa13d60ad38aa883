"""Fits a road segmenter briefly, tests it, and then predicts a mask for every aerial image."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Roads(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 1))

    def training_step(self, images):
        return F.cross_entropy(self.net(images), images.argmax(1))

    def test_step(self, images):
        self.log("loss", self.training_step(images))

    def predict_step(self, images):
        return {"probabilities": self.net(images).softmax(1)}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    images, model = torch.rand(3600, 3, 32, 32), Roads()
    trainer = L.Trainer(
        max_epochs=2,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(images[:160], batch_size=4))
    trainer.test(model, DataLoader(images[:160], batch_size=4), verbose=False)
    print("batches", len(trainer.predict(model, DataLoader(images, batch_size=4))))
