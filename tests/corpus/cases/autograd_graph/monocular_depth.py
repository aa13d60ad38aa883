"""Self-supervised depth from pairs of video frames, with averages logged at the end of the epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class FramePairs(Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        frame = torch.rand(3, 24, 40)
        return frame, frame.roll(1, -1)


def average(outputs, key):
    return float(sum(output["metrics"][key] for output in outputs) / len(outputs))


class DepthWrapper(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ELU(), nn.Conv2d(8, 1, 3, padding=1), nn.Sigmoid())
        self.outputs = []

    @staticmethod
    def diagnostics(depth, warped, target):
        return {
            "psnr": -10 * (warped - target).square().mean().log10(),
            "abs_rel": ((warped - target).abs() / (target + 0.1)).mean(),
            "smoothness": depth.diff(dim=-1).abs().mean(),
        }

    def training_step(self, batch, batch_idx):
        source, target = batch
        depth = self.net(source)
        warped = depth * source + (1 - depth) * source.roll(2, -1)
        photometric = F.l1_loss(warped, target)
        output = {"loss": photometric, "metrics": self.diagnostics(depth, warped, target)}
        if not self.leaky:
            output = {"loss": photometric.item(), "metrics": {k: v.item() for k, v in output["metrics"].items()}}
        self.outputs.append(output)
        return photometric

    def on_train_epoch_end(self):
        self.log_dict({key: average(self.outputs, key) for key in ("psnr", "abs_rel", "smoothness")})
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-4)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=1,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(DepthWrapper(leaky), DataLoader(FramePairs(), batch_size=2))
