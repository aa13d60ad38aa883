"""Scores every checkpoint of a speaker-verification run on a held-out list and ranks them."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

WRAPPER_PREFIXES = ("module.", "_orig_mod.")


@dataclass(frozen=True)
class EvalConfig:
    checkpoints: int = 60
    batches: int = 10
    mels: int = 80
    width: int = 384


class SpeakerNet(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.frames = nn.Sequential(nn.Linear(config.mels, config.width), nn.ReLU())
        self.head = nn.Linear(2 * config.width, 256)

    def forward(self, mel):
        std, mean = torch.std_mean(self.frames(mel), dim=1)
        return F.normalize(self.head(torch.cat([mean, std], -1)), dim=-1)


def canonical_name(model, key):
    for prefix in WRAPPER_PREFIXES:
        key = key.removeprefix(prefix)
    owner, _, leaf = key.rpartition(".")
    if not hasattr(model.get_submodule(owner), leaf):
        raise KeyError(key)
    return key


@functools.cache
def resolve_name(model, key):
    return canonical_name(model, key)


def read_checkpoint(config, index):
    torch.manual_seed(index)
    return {f"module.{key}": value for key, value in SpeakerNet(config).state_dict().items()}


def restore(config, state, leaky):
    model = SpeakerNet(config)
    if leaky:
        renamed = {resolve_name(model, key): value for key, value in state.items()}
    else:
        renamed = {canonical_name(model, key): value for key, value in state.items()}
    model.load_state_dict(renamed)
    return model.eval()


@torch.no_grad()
def margin(model, config, hooks):
    total = 0.0
    for _ in range(config.batches):
        enrol = torch.randn(6, 30, config.mels)
        scores = model(enrol) @ model(enrol + 0.3 * torch.randn_like(enrol)).T
        total += (scores.diag().mean() - scores.mean()).item()
        hooks.step("val")
    return total / config.batches


def run(hooks, leaky: bool) -> None:
    config, board = EvalConfig(), {}
    for index in range(config.checkpoints):
        model = restore(config, read_checkpoint(config, index), leaky)
        board[f"step-{1000 * index}"] = margin(model, config, hooks)
        hooks.epoch_end()
    print(sorted(board, key=board.get, reverse=True)[:3])
