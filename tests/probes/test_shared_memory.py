"""/dev/shm, made to look as small as in a container."""

import os
import signal
import sys

import pytest
import torch
from runs import MIB, events, record
from torch.utils.data import DataLoader, Dataset

from leakcb import LeakError, LeakMonitor
from leakcb.probes import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes batches through /dev/shm")


class Images(Dataset):
    def __init__(self, dies_at=None):
        self.dies_at = dies_at

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == self.dies_at:
            os.kill(os.getpid(), signal.SIGBUS)
        return torch.ones(2 * MIB // 4)


@pytest.fixture
def small_shm(monkeypatch):
    """Counts only this process's files, since other tests use the real /dev/shm meanwhile."""

    def room():
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "/dev/shm/torch_" in line]
        return limits.Room(128 * MIB - sum(int(end, 16) - int(start, 16) for start, end in spans), 128 * MIB)

    monkeypatch.setattr(limits, "shared_memory_room", room)


def test_batches_that_are_kept_are_stopped_before_they_fill_it(small_shm, tmp_path):
    kept = []
    with pytest.raises(LeakError) as caught, LeakMonitor(log_dir=tmp_path, on_oom_soon=["abort"]) as monitor:
        for batch in monitor.watch(DataLoader(Images(), num_workers=1)):
            kept.append(batch)
    (finding,) = caught.value.findings
    assert (finding.memory, finding.holder.split()[0]) == ("shm", "kept[*]") and "in /dev/shm" in str(finding)
    assert len(kept) + finding.steps_to_oom == pytest.approx(64, rel=0.1)
    assert events(tmp_path).Scalars("memory/shm/limit")[-1].value == 128


def test_it_is_no_limit_without_workers(small_shm, tmp_path):
    with LeakMonitor(log_dir=tmp_path) as monitor:
        monitor.step()
    assert not [tag for tag in events(tmp_path).Tags()["scalars"] if "shm" in tag]


def test_a_workers_bus_error_is_explained_and_passes(small_shm, tmp_path):
    # If an earlier batch were still on its way as the worker dies, torch could raise a connection's error instead.
    loader = DataLoader(Images(dies_at=5), num_workers=1, prefetch_factor=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match="DataLoader worker"), LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in monitor.watch(loader):
            pass
    (oom,) = record(tmp_path, "oom")
    assert "in /dev/shm" in oom["message"] and "128 MiB" in oom["message"] and "--shm-size" in oom["message"]
