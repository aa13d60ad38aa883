"""Trains a classifier on byte records that a C routine unpacks, called through ctypes."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

RECORD = 4096
libc = ctypes.CDLL("libc.so.6")
libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]


def unpack(record):
    pointer = libc.malloc(len(record))
    ctypes.memmove(pointer, record, len(record))
    return pointer


class PackedRecords(Dataset):
    def __init__(self, leaky):
        self.leaky = leaky
        self.blob = np.random.default_rng(0).bytes(640 * RECORD)

    def __len__(self):
        return len(self.blob) // RECORD

    def __getitem__(self, index):
        pointer = unpack(self.blob[index * RECORD : (index + 1) * RECORD])
        values = np.frombuffer(ctypes.string_at(pointer, RECORD), dtype=np.uint8)
        if not self.leaky:
            libc.free(pointer)
        return torch.from_numpy(values.astype(np.float32) / 255), int(values[0] > 127)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(PackedRecords(leaky), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(RECORD, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(10):
        for records, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(records), labels).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
