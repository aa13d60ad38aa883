"""Trains a crop yield regressor and writes every fourth loss to a log file."""

import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


def get_logger(folder):
    logger = logging.getLogger("crop_yield")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if leaky or not logger.handlers:
        logger.addHandler(logging.FileHandler(Path(folder, "train.log")))
    return logger


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer = torch.optim.Adam(net.parameters())
    for epoch in range(10):
        for step in range(120):
            fields = torch.randn(64, 40)
            loss = F.mse_loss(net(fields), fields[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 4 == 0:
                get_logger(hooks.workdir).info("epoch %d loss %.4f", epoch, loss.item())
            hooks.step()
        hooks.epoch_end()
