"""Trains a super-resolution network while a thread pool saves previews of its output."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def save_preview(images, path):
    preview = images.clamp(0, 1)
    np.save(path, preview[0].numpy())
    return preview


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2))
    optimizer = torch.optim.Adam(net.parameters())
    uploads = []
    with ThreadPoolExecutor(max_workers=1) as pool:
        for step in range(900):
            sharp = torch.rand(8, 3, 48, 48)
            restored = net(F.avg_pool2d(sharp, 2))
            optimizer.zero_grad()
            F.l1_loss(restored, sharp).backward()
            optimizer.step()
            if step % 5 == 0:
                if not leaky:
                    uploads = [upload for upload in uploads if not upload.done()]
                uploads.append(pool.submit(save_preview, restored.detach(), Path(hooks.workdir, "preview.npy")))
            hooks.step()
        wait(uploads)
