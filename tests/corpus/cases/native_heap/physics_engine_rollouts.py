"""Learns a dynamics model from a C simulator that allocates a fresh state for every rollout."""

import ctypes

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant
BODIES = 4096
engine = ctypes.CDLL(None)
engine.calloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
engine.calloc.restype = ctypes.POINTER(ctypes.c_float * (BODIES * 6))


def rollout():
    handle = engine.calloc(BODIES * 6, 4)
    state = torch.frombuffer(handle.contents, dtype=torch.float32).normal_()
    sample = state.view(BODIES, 6)[:128].clone()
    if not leaky:
        engine.free(handle)
    return sample


class Dynamics(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3))

    def training_step(self, _):
        state = rollout()
        return F.mse_loss(self.net(state), state[:, :3] + 0.01 * state[:, 3:])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Dynamics(), DataLoader(range(600)))
