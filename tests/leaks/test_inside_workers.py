"""A DataLoader worker that grows is inspected from inside, and its batches stay as they were."""

import json
import sys

import pytest
from runs import MIB, script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")]

LIBRARY = """
import ctypes
import numpy as np

_GRIDS = {}
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def warp():
    _GRIDS[len(_GRIDS)] = np.ones(16384)

def decode():
    ctypes.memset(ctypes.c_void_p(libc.malloc(131072)), 1, 131072)
"""
JOB = """
import collections, dataclasses, json, random, sys
sys.path.append("site-packages")
import numpy as np, psutil, torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
import leakcb, some_augmentations
from leakcb.support import clock

class Jitter:
    def __init__(self):
        self.history = {history}

    def __call__(self, index):
        {transform}
        return torch.rand(2) + random.random() + np.random.rand()

class Samples(Dataset):
    def __init__(self):
        self.transform = Jitter()
        self.index = {index}

    def __len__(self):
        return 120

    def __getitem__(self, index):
        return self.transform(index), "leakcb.engine.in_worker" in sys.modules

batches = []

def collate(rows):
    {collate}
    return default_collate(rows)

def run(watch):
    torch.manual_seed(0)
    options = {{"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork", **{options}}}
    loader = DataLoader(Samples(), shuffle=True, collate_fn=collate, **options)
    seen = [(x.tolist(), bool(asked)) for _ in range(5) for x, asked in watch(loader)]
    workers = loader._iterator._workers if loader._iterator else []
    private = [psutil.Process(each.pid).memory_full_info().uss for each in workers]
    del loader
    return [x for x, _ in seen], any(asked for _, asked in seen), private, [each.exitcode for each in workers]

if __name__ == "__main__":
    sys.modules.pop("leakcb.engine.in_worker", None)
    clock.default = clock.SimulatedClock
    with leakcb.LeakMonitor(log_dir="logs", ignore={ignore}) as monitor:
        values, was_asked, private, codes = run(monitor.watch)
    findings = [dataclasses.asdict(each) for each in monitor.findings]
    is_same = {compares} and values == run(iter)[0]
    print(json.dumps(dict(findings=findings, was_asked=was_asked, private=private, codes=codes, is_same=is_same)))
"""
KEEPS = "self.history.append(np.ones(16384))"
PARTS = {
    "history": "[]",
    "transform": "pass",
    "collate": "pass",
    "index": "None",
    "options": {},
    "compares": False,
    "ignore": [],
}


@pytest.fixture
def job(tmp_path):
    def run(**parts):
        (tmp_path / "site-packages").mkdir()
        (tmp_path / "site-packages" / "some_augmentations.py").write_text(LIBRARY)
        return json.loads(script(JOB.format(**PARTS | parts), tmp_path).splitlines()[-1])

    return run


def the_leak(result):
    (finding,) = result["findings"]
    assert (finding["status"], finding["cause"], finding["memory"]) == ("leak", "worker_growth", "workers"), finding
    return finding


def test_a_transform_is_named_and_the_batches_and_the_shutdown_are_the_same(job):
    result = job(transform=KEEPS, compares=True)
    finding = the_leak(result)
    assert finding["holder"] == "dataset.transform.history[*]" and finding["location"]["source"] == KEEPS
    assert finding["bytes_per_step"] == pytest.approx(MIB / 8, rel=0.2) and "history.clear()" in finding["fix"]
    assert result["is_same"] and result["codes"] == [0, 0]


def test_its_repair_is_a_bound_and_no_finding(job):
    assert job(transform=KEEPS, history="collections.deque(maxlen=200)")["findings"] == []


def test_ignore_may_name_the_data_set_by_its_class(job):
    result = job(transform=KEEPS, ignore=["Samples.transform"])
    assert result["was_asked"] and result["findings"] == []


def test_a_healthy_worker_is_not_asked(job):
    result = job()
    assert not result["was_asked"] and result["findings"] == []


def test_a_global_of_the_collate_function_in_workers_that_last_one_pass(job):
    finding = the_leak(job(collate="batches.append(np.ones(65536))", options={"persistent_workers": False}))
    assert finding["holder"] == "batches[*]"


def test_a_spawned_worker(job):
    finding = the_leak(job(transform=KEEPS, options={"multiprocessing_context": "spawn", "num_workers": 1}))
    assert finding["holder"] == "dataset.transform.history[*]"


@pytest.mark.parametrize(("call", "holder"), [("warp", "some_augmentations._GRIDS[*]"), ("decode", None)])
def test_a_librarys_global_and_its_native_memory(job, call, holder):
    finding = the_leak(job(transform=f"some_augmentations.{call}()"))
    assert finding["holder"] == holder and finding["location"]["file"].endswith("some_augmentations.py")
    assert finding["location"]["caller"]["source"] == f"some_augmentations.{call}()"


def test_looking_does_not_copy_a_large_data_set(job):
    result = job(transform=KEEPS, index="{str(each): f'{each:0200}' for each in range(400_000)}")
    assert "history" in the_leak(result)["holder"]
    assert max(result["private"]) - min(result["private"]) < 40 * MIB  # The data set takes 130 MiB.


def test_a_loader_with_a_short_timeout_is_left_alone(job):
    result = job(transform="self.history.append(np.ones(32768))", options={"timeout": 29})
    (finding,) = result["findings"]
    assert not result["was_asked"] and finding["status"] == "growing" and "timeout=0" in finding["fix"]
