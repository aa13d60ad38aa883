"""A run's length is read, and no `__len__` is ever called for it."""

import math
from collections import deque

import lightning
import numpy as np
import pytest
import torch
import tqdm
from accelerate.data_loader import prepare_data_loader
from frameworks import Transformers
from torch.utils import data
from torch.utils.data import DataLoader

from leakcb import LeakMonitor
from leakcb.integrations.lengths import length_of

ROWS = data.TensorDataset(torch.ones(23))


class Rows(data.Dataset):
    def __init__(self):
        self.tensor, self.array, self.files, self.count = torch.ones(23, 2), np.ones((23, 1)), ["a"] * 23, 23

    def __getitem__(self, index):
        return {"labels": index}


def rows_with(length):
    return type("Rows", (Rows,), {"__len__": length})()


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(23))

    def __len__(self):
        return 23


class Unsized(Stream):
    def __len__(self):
        raise NotImplementedError


class Counting(Rows):
    calls = 0

    def __len__(self):
        self.calls += 1
        return self.count


class Buckets(data.Sampler):
    def batches(self):
        return [part.tolist() for part in torch.randperm(20).split(4)]

    def __iter__(self):
        return iter(self.batches())

    def __len__(self):
        return len(self.batches())


class Shuffling(list):
    def __len__(self):
        return len(torch.randperm(list.__len__(self)))


READABLE = {
    "deque": lambda: deque([1, 2]),
    "items": lambda: {1: 2}.items(),
    "tensor": lambda: torch.ones(3),
    "shuffled": lambda: DataLoader(ROWS, 4, shuffle=True),
    "drop_last": lambda: DataLoader(ROWS, 4, drop_last=True),
    "unbatched": lambda: DataLoader(range(23), None),
    "stream": lambda: DataLoader(Stream(), 4),
    "joined": lambda: DataLoader(data.Subset(ROWS, range(9)) + ROWS, 2),
    "distributed": lambda: DataLoader(ROWS, 2, sampler=data.DistributedSampler(ROWS, 2, 0)),
    "iterator": lambda: iter(DataLoader(ROWS, 4)),
    "tqdm": lambda: tqdm.tqdm(DataLoader(ROWS, 4), disable=True),
    "accelerate": lambda: prepare_data_loader(DataLoader(ROWS, 2), num_processes=4, process_index=1),
    "fabric": lambda: lightning.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(ROWS, 4)),
    "size": lambda: DataLoader(rows_with(lambda self: self.tensor.size(0)), 4),
    "windows": lambda: DataLoader(rows_with(lambda self: (self.array.shape[0] - 1) // 3), 4),
    "ceil": lambda: DataLoader(rows_with(lambda self: math.ceil(len(self.files) / 2)), 4),
}


@pytest.mark.parametrize("name", READABLE)
def test_the_usual_lengths_are_read(name):
    iterable = READABLE[name]()
    assert length_of(iterable) == len(iterable)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(range(20), batch_sampler=Buckets()),
        DataLoader(range(20), sampler=Shuffling(range(20))),
        DataLoader(Unsized(), 2),
    ],
    ids=["buckets", "list", "unsized"],
)
def test_watching_changes_no_batch_and_no_random_state(loader, monitor):
    def epoch(batches):
        torch.manual_seed(0)
        return [batch.tolist() for batch in batches], torch.rand(1).item()

    assert epoch(monitor.watch(loader)) == epoch(loader)
    assert length_of(loader) is None


def test_the_steps_left_are_known_without_a_call(tmp_path):
    rows, left = Counting(), []
    for _ in DataLoader(rows, 4):
        pass
    plain, rows.calls = rows.calls, 0
    with LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in monitor.watch(DataLoader(rows, 4), "predict"):
            left.append(monitor._loop.run_length("predict").phase_steps_left)
    assert (rows.calls, left) == (plain, [None, 5, 4, 3, 2, 1])


def test_a_hugging_face_evaluation_is_not_asked_for_its_length_again(tmp_path):
    job, calls, left = Transformers(tmp_path), [], []

    def note():
        if loop := job.watcher._engine.loop:
            left.append(loop.run_length("val").phase_steps_left)

    job.model.at_batch = note
    for _ in range(2):
        job.trainer.evaluate(rows := Counting())
        calls.append(rows.calls)
        job.trainer.remove_callback(type(job.watcher))
    assert calls[0] == calls[1]
    assert left == list(range(22, 0, -1))
