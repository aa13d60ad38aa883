"""MPS, against a stand-in for its three counters."""

import pytest
import torch
from runs import MIB, events, record

from leakcb import LeakMonitor

GIB = 1 << 30


class Metal:
    def __init__(self, monkeypatch):
        self.tensors, self.other = GIB, 0
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: self.tensors)
        monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: self.tensors + self.other)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GIB, raising=False)
        monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)

    def compile_a_graph(self, size):
        self.other += size
        if self.tensors + self.other > 17 * GIB:
            raise RuntimeError(
                f"MPS backend out of memory (MPS allocated: 1.00 GiB, other allocations: {self.other / GIB:.2f} GiB, "
                "max allowed: 17.00 GiB). Tried to allocate 256 bytes on private pool."
            )


@pytest.fixture
def metal(monkeypatch):
    return Metal(monkeypatch)


def test_a_graph_cache_that_is_fed_new_shapes_is_named_forecast_and_blamed_for_the_error(metal, tmp_path):
    told, steps = [], 0
    monitor = LeakMonitor(log_dir=tmp_path, on_growing=[told.append], on_oom_soon=[told.append])
    with pytest.raises(RuntimeError, match="MPS backend"), monitor, torch.no_grad():
        while steps := steps + 1:
            metal.compile_a_graph(44 * MIB)
            monitor.step("predict")
    assert [event.trigger for event in told] == ["growing", "oom_soon"]
    (finding,) = told[0].findings
    assert (finding.memory, finding.cause) == ("mps", "compile_cache")
    assert "x[mask]" in finding.explanation and "torch.where" in finding.fix
    assert told[0].step < steps / 4
    assert told[0].step + finding.steps_to_oom == pytest.approx(steps, rel=0.05)
    (oom,) = record(tmp_path, "oom")
    assert oom["verdict"] == "leak" and "graph cache" in oom["message"] and "smaller batch" not in oom["message"]


def test_a_graph_cache_that_has_met_every_shape_is_no_leak(metal, tmp_path):
    with LeakMonitor(log_dir=tmp_path, on_leak=["abort"]) as monitor:
        for epoch in range(6):
            for step in monitor.watch(range(50)):
                metal.compile_a_graph(4 * MIB if epoch == 0 and step < 12 else 0)
    assert monitor.findings == []


@pytest.mark.parametrize(("ratio", "limit"), [(None, 17), ("1.0", 10)])
def test_the_limit_is_where_the_allocator_fails(metal, monkeypatch, tmp_path, ratio, limit):
    if ratio:
        monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    with LeakMonitor(log_dir=tmp_path) as monitor:
        monitor.step()
    assert events(tmp_path).Scalars("memory/mps/limit")[-1].value == limit * 1024


def test_mps_is_not_read_until_it_is_in_use(metal, tmp_path):
    metal.tensors = 0
    with LeakMonitor(log_dir=tmp_path) as monitor:
        monitor.step()
    assert not [tag for tag in events(tmp_path).Tags()["scalars"] if "mps" in tag]
