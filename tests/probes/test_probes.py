import gc
import mmap
import os
import sys

import pytest
import torch
from runs import MIB, events
from torch.utils.data import DataLoader

from leakcb import LeakMonitor
from leakcb.model.gauges import HANDLES, HOST, WORKERS
from leakcb.probes import handles, host, limits, malloc
from leakcb.probes.workers import WorkerProbe

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
GIB = 1 << 30


@linux
def test_resident_memory_leaves_out_mapped_files(tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 64 * MIB)
    probe = host.Resident()
    before = probe()
    with open(tmp_path / "data", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        assert sum(mapped[::4096]) == ord("x") * 16384
        kept = mmap.mmap(-1, 48 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        kept[::4096] = b"x" * 12288
        after = probe()
    probe.close()
    assert after[HOST.used] - before[HOST.used] == pytest.approx(48 * MIB, abs=8 * MIB)
    assert after[HOST.mapped_files] - before[HOST.mapped_files] == pytest.approx(64 * MIB, abs=8 * MIB)


@pytest.mark.skipif(not malloc.read_heap(), reason="needs glibc 2.33")
def test_live_heap_falls_when_slack_does_not():
    small = [torch.ones(1024) for _ in range(20_000)]
    before = malloc.read_heap()
    small = small[::50]
    after = malloc.read_heap()
    assert before[HOST.live_heap] - after[HOST.live_heap] > 70 * MIB
    assert after[HOST.slack] - before[HOST.slack] > 50 * MIB


@pytest.mark.skipif(not malloc.read_heap(), reason="needs glibc 2.33")
@pytest.mark.parametrize(("make", "size"), [(float, 32), (lambda number: b"%200d" % number, 240)])
def test_live_heap_has_small_objects_at_their_own_size(make, size):
    kept = [None] * 200_000
    gc.collect()
    before = malloc.read_heap()[HOST.live_heap]
    for number in range(len(kept)):
        kept[number] = make(number)
    assert malloc.read_heap()[HOST.live_heap] - before == pytest.approx(size * len(kept), rel=0.1)


@linux
def test_workers_are_counted_by_private_memory():
    shared = torch.ones(200 * MIB // 4)
    batches, probe = iter(DataLoader(range(100), num_workers=2, multiprocessing_context="fork")), WorkerProbe()
    next(batches)
    probe()
    readings = probe()
    assert 0 < readings[WORKERS.private] < shared.nbytes / 2
    del batches
    assert probe()[WORKERS.private] == 0


def test_open_files_are_counted():
    before = handles.read_handles()[HANDLES.files]
    ends = [end for _ in range(10) for end in os.pipe()]
    assert handles.read_handles()[HANDLES.files] >= before + 15
    for end in ends:
        os.close(end)


def machine(root, cgroup, mount, files):
    texts = {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": mount.format(root / "cg"),
        **{f"cg/{name}": str(text) for name, text in files.items()},
    }
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return limits.host_room(root / "proc")


V1, V2 = "1 0 0:1 / {} rw - cgroup cgroup rw,memory\n", "1 0 0:1 / {} rw - cgroup2 cgroup2 rw\n"


@linux
def test_a_v2_limit_on_an_ancestor_counts_and_reclaimable_caches_do_not(tmp_path):
    files = {
        "job/step/memory.max": "max",
        "job/memory.max": 8 * GIB,
        "job/memory.current": 7 * GIB,
        "job/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}\nslab_reclaimable {GIB}\n",
    }
    assert machine(tmp_path, "0::/job/step\n", V2, files) == (5 * GIB, 8 * GIB)


@linux
def test_a_v1_limit_is_found_when_a_container_hides_its_ancestors(tmp_path):
    files = {
        "memory.limit_in_bytes": 9223372036854771712,
        "memory.usage_in_bytes": GIB,
        "memory.stat": f"hierarchical_memory_limit {4 * GIB}\n",
    }
    assert machine(tmp_path, "4:memory:/docker/abc\n0::/\n", V1.replace(" / ", " /docker/abc "), files) == (
        3 * GIB,
        4 * GIB,
    )


@linux
def test_without_a_cgroup_limit_the_machine_is_the_limit(tmp_path):
    assert machine(tmp_path, "0::/\n", V2, {"cgroup.procs": ""}) == (40 * GIB, 64 * GIB)


class Allocator:
    """Stands in for two 16 GiB devices, of which only the second is in use."""

    def __init__(self, monkeypatch, kind):
        self.allocated, self.reserved, self.stranded = GIB, 2 * GIB, 0
        self.touched, self.emptied, self.current = set(), [], 0
        calls = {
            "is_initialized": lambda: True,
            "device_count": lambda: 2,
            "memory_stats_as_nested_dict": self.stats,
            "mem_get_info": self.info,
            "get_per_process_memory_fraction": lambda index: 1.0,
            "host_memory_stats_as_nested_dict": lambda: {"allocated_bytes": {"current": 64 * MIB}},
            "device": self.select,
            "empty_cache": self.empty_cache,
        }
        for name, call in calls.items():
            monkeypatch.setattr(getattr(torch, kind), name, call, raising=False)

    def stats(self, index):
        sizes = {
            "allocated_bytes": self.allocated,
            "reserved_bytes": self.reserved,
            "inactive_split_bytes": self.stranded,
        }
        stats = {name: {"all": {"current": size * index, "peak": size * index}} for name, size in sizes.items()}
        return {**stats, "num_alloc_retries": 3}

    def info(self, index):
        self.touched.add(index)
        return 16 * GIB - self.reserved, 16 * GIB

    def select(self, index):
        self.current = index
        return torch.no_grad()

    def empty_cache(self):
        self.emptied.append(self.current)
        self.reserved = self.allocated + self.stranded


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_only_the_device_in_use_is_read_and_drawn(kind, monkeypatch, tmp_path):
    allocator = Allocator(monkeypatch, kind)
    with LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(5):
            monitor.step()
    drawn = events(tmp_path)
    last = {tag: drawn.Scalars(tag)[-1].value for tag in drawn.Tags()["scalars"] if kind in tag}
    expected = {"peak": 1024, "allocated": 1024, "reserved": 2048, "limit": 16384, "retries": 3, "growth_per_step": 0}
    assert last == {f"memory/{kind}_1/{what}": value for what, value in expected.items()}
    assert allocator.touched == {1}
    assert kind != "cuda" or drawn.Scalars("memory/host/pinned")[-1].value == 64


def test_a_full_cache_is_no_pressure_but_full_use_is(monkeypatch, tmp_path):
    allocator = Allocator(monkeypatch, "cuda")
    allocator.reserved = 16 * GIB
    with LeakMonitor("empty_cache", log_dir=tmp_path) as monitor:
        for _ in range(5):
            monitor.step()
        assert allocator.emptied == []
        allocator.stranded = 14 * GIB
        for _ in range(5):
            monitor.step()
    assert allocator.emptied == [1]


def test_device_growth_without_a_holder_gets_a_forecast(monkeypatch, tmp_path):
    allocator, fired = Allocator(monkeypatch, "cuda"), []
    with LeakMonitor(log_dir=tmp_path, memory_limit={"cuda": "4GiB"}, on_oom_soon=[fired.append]) as monitor:
        while allocator.allocated < 4 * GIB and not fired:
            allocator.allocated += 128 * MIB
            allocator.reserved = max(allocator.reserved, allocator.allocated)
            monitor.step()
    (finding,) = fired[0].findings
    assert (finding.memory, finding.cause, finding.bytes_per_step) == ("cuda:1", "unknown", 128 * MIB)
    assert finding.steps_to_oom == (4 * GIB - allocator.allocated) // (128 * MIB) >= 10
