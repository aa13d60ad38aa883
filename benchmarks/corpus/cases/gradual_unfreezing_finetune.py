"""Fine-tunes a deep MLP and unfreezes one more block every epoch, ULMFiT style."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Finetuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()) for _ in range(8))
        )
        self.blocks.requires_grad_(False)
        self.head = nn.Linear(256, 10)

    def on_train_epoch_start(self):
        if 0 < self.current_epoch <= len(self.blocks):
            block = self.blocks[-self.current_epoch].requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(block.parameters()), "lr": 1e-4})

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.blocks(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(320, 256), torch.randint(10, (320,)))
    trainer = L.Trainer(
        max_epochs=15,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Finetuner(), DataLoader(data, batch_size=8, shuffle=True))
