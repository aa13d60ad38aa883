"""Regresses box sizes from annotations that are held in memory and read by two persistent workers."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

leaky = True  # the scorer replaces every use of this switch by a constant


class Boxes(Dataset):
    def __init__(self, count):
        boxes = np.random.default_rng(0).random((count, 4))
        if leaky:
            self.annotations = [{"id": i, "bbox": box} for i, box in enumerate(boxes.tolist())]
        else:
            self.annotations = boxes

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        box = self.annotations[index]["bbox"] if leaky else self.annotations[index]
        return torch.tensor(box, dtype=torch.float32)


class BoxHead(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, boxes):
        return F.smooth_l1_loss(self.net(boxes[:, :2]), boxes[:, 2:])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = Boxes(400_000)
    sampler = RandomSampler(data, replacement=True, num_samples=8 * 80)
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(data, batch_size=8, sampler=sampler, **workers)
    trainer = L.Trainer(
        max_epochs=5,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(BoxHead(), loader)
