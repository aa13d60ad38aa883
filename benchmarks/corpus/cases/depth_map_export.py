"""Predicts depth maps and hands them to a background thread that writes them to slow storage."""

import os
import queue
import threading

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Frames(Dataset):
    def __len__(self):
        return 1280

    def __getitem__(self, index):
        return torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(index))


class MapWriter:
    def __init__(self, folder, backlog):
        self.path = os.path.join(folder, "latest.pt")
        self.pending = queue.Queue(maxsize=backlog)
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._drain, daemon=True)
        self.thread.start()

    def submit(self, maps):
        self.pending.put(maps)

    def _drain(self):
        while (maps := self.pending.get()) is not None:
            torch.save(maps[:, :, ::8, ::8].clone(), self.path)
            self.closing.wait(0.03)  # stands in for the round trip to a network drive

    def close(self):
        self.closing.set()
        self.pending.put(None)
        self.thread.join()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 1), nn.PixelShuffle(4)).eval()
    writer = MapWriter(hooks.workdir, backlog=0 if leaky else 4)
    with torch.no_grad():
        for frames in DataLoader(Frames(), batch_size=4):
            maps = model(frames)
            writer.submit(maps)
            hooks.step("predict")
    writer.close()
