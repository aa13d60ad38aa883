"""Pre-trains a keyword spotter in Lightning and benchmarks its activation sparsity once the warm-up is over."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ActivationProbe:
    def __init__(self, layer):
        self.activation_outputs = []
        self.handle = layer.register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        self.activation_outputs.append(output.detach())

    def drain(self):
        outputs, self.activation_outputs = self.activation_outputs, []
        return sum((output == 0).float().mean().item() for output in outputs) / len(outputs)


class SparsityBenchmark:
    def __init__(self, model, loader, leaky):
        self.model, self.loader, self.leaky = model, loader, leaky

    @torch.no_grad()
    def run(self):
        probes = [ActivationProbe(layer) for layer in self.model.modules() if isinstance(layer, nn.ReLU)]
        scores = []
        for features, _ in self.loader:
            self.model(features)
            scores.extend(probe.drain() for probe in probes)
        if not self.leaky:
            for probe in probes:
                probe.handle.remove()
        return {"activation_sparsity": sum(scores) / len(scores)}


class KeywordSpotter(L.LightningModule):
    def __init__(self, benchmark_loader, leaky, warmup_epochs=2):
        super().__init__()
        self.benchmark_loader, self.leaky, self.warmup_epochs = benchmark_loader, leaky, warmup_epochs
        self.net = nn.Sequential(
            nn.Conv1d(20, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12)
        )

    def training_step(self, batch, batch_idx):
        features, words = batch
        return F.cross_entropy(self.net(features), words)

    def on_train_epoch_end(self):
        if self.current_epoch + 1 == self.warmup_epochs:
            self.log_dict(SparsityBenchmark(self.net, self.benchmark_loader, self.leaky).run())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def clips(count):
    return DataLoader(TensorDataset(torch.randn(count, 20, 50), torch.randint(12, (count,))), batch_size=8)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=8,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(KeywordSpotter(clips(64), leaky), clips(600))
