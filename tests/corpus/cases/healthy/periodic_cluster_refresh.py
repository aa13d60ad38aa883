"""Deep clustering that refreshes its centroids from the features of the last four epochs."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Clustering(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 384)
        self.register_buffer("centroids", torch.randn(10, 384))
        self.features = []

    def training_step(self, inputs):
        features = self.net(inputs)
        self.features.append(features.detach())
        scores = features @ self.centroids.T
        return F.cross_entropy(scores, scores.argmax(1))

    def on_train_epoch_end(self):
        if (self.current_epoch + 1) % 4 == 0:
            features, self.features = torch.cat(self.features), []
            self.centroids.copy_(features[torch.randperm(len(features))[:10]])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=15,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Clustering(), DataLoader(torch.randn(1280, 32), batch_size=32))
