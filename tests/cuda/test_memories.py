"""A holder is measured in every memory that it occupies, and is reported for the one that fills first."""

import psutil
import pytest
import torch
from device import GIB, MIB, block, leave_free
from results import assert_silent, curves
from torch import nn

from leakcb import LeakError, LeakMonitor, assert_no_leak, census, why_alive


def perceptron(device="cuda"):
    return nn.Sequential(*[part for _ in range(4) for part in (nn.Linear(1024, 1024, device=device), nn.ReLU())])


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_devices)])
def test_a_kept_scalar_is_charged_with_what_its_graph_saves_on_the_device(device):
    net, errors = perceptron(device), []
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(300)):
            net(torch.randn(1024, 1024, device=device)).mean().backward()
            errors.append(net(torch.randn(1024, 1024, device=device)).abs().mean())
    (finding,) = monitor.findings
    assert (finding.memory, finding.cause) == (device, "autograd_graph")
    assert finding.bytes_per_step == pytest.approx(20 * MIB, rel=0.1)


def test_a_scalar_moved_to_the_host_is_charged_with_its_graph_on_the_device():
    net, errors = perceptron(), []
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(200)):
            errors.append(net(torch.randn(1024, 1024, device="cuda")).mean().cpu())
    (finding,) = monitor.findings
    assert (finding.memory, finding.cause) == ("cuda:0", "autograd_graph")
    assert finding.bytes_per_step == pytest.approx(20 * MIB, rel=0.1)


def keep_records(monitor, host_mib, device_mib):
    records = []
    for _ in range(5):
        for _ in monitor.watch(range(40)):
            records.append({"image": torch.ones(int(host_mib * MIB) // 4), "features": block(device_mib)})
    return records


def host_limit(gib_above_now):
    block(1)
    return {"host": psutil.Process().memory_info().rss + gib_above_now * GIB}


@pytest.mark.parametrize(("host_mib", "device_mib"), [(2, 0.5), (2, 4)])
def test_the_host_is_forecast_when_it_fills_first(host_mib, device_mib):
    leave_free(14)
    with LeakMonitor(memory_limit=host_limit(1)) as monitor:
        kept = keep_records(monitor, host_mib, device_mib)
    first = monitor.findings[0]
    assert (first.status, first.memory) == ("leak", "host")
    assert first.bytes_per_step == pytest.approx(host_mib * MIB, rel=0.25)
    # The limit was set from the resident size, of which mapped libraries do not count.
    assert len(kept) + first.steps_to_oom < 1000


def test_the_device_is_forecast_when_it_fills_first():
    leave_free(0.5)
    with LeakMonitor() as monitor:
        kept = keep_records(monitor, 2, 1)
    first = monitor.findings[0]
    assert (first.status, first.memory) == ("leak", "cuda:0")
    assert len(kept) + first.steps_to_oom == pytest.approx(512, rel=0.25)


def test_pinned_copies_are_a_leak_that_counts_toward_the_hosts_limit():
    kept = []
    with LeakMonitor(memory_limit=host_limit(1)) as monitor:
        for _ in range(6):
            for _ in monitor.watch(range(60)):
                kept.append(block(1).to("cpu", non_blocking=True))
    (finding,) = monitor.findings
    assert (finding.status, finding.memory) == ("leak", "host")
    assert "kept" in finding.holder
    assert finding.bytes_per_step == pytest.approx(MIB, rel=0.1)
    assert len(kept) + finding.steps_to_oom < 2000
    step, pinned = max(curves()["memory/host/pinned"].items())
    assert pinned == pytest.approx(step, rel=0.25)


def test_pinned_memory_that_is_reused_is_no_leak():
    with LeakMonitor("abort") as monitor:
        for _ in range(6):
            for step in monitor.watch(range(60)):
                block(1 + step % 16).to("cpu", non_blocking=True)
                torch.cuda.synchronize()
    assert_silent()


@pytest.mark.two_devices
def test_a_leak_on_the_second_device_is_named_for_it():
    weights, kept = block(100, "cuda:0"), []
    with LeakMonitor() as monitor:
        for _ in range(5):
            for _ in monitor.watch(range(40)):
                kept.append(block(4, "cuda:1"))
    (finding,) = monitor.findings
    assert (finding.status, finding.memory) == ("leak", "cuda:1")
    assert finding.bytes_per_step == pytest.approx(4 * MIB, rel=0.1)
    assert set(curves()["memory/cuda_0/allocated"].values()) == {weights.nbytes / MIB}
    assert torch.cuda.current_device() == 0


def test_census_agrees_with_the_allocator():
    net, kept = perceptron(), block(8)
    net(torch.randn(1024, 1024, device="cuda"))
    before, allocated = census(), torch.cuda.memory_allocated()
    assert any(row.device == "cuda:0" and row.bytes == kept.nbytes and "kept" in row.holder for row in before.rows)
    loss = net(torch.randn(1024, 1024, device="cuda")).mean()
    added = sum(row.bytes for row in (census() - before).rows if row.device == "cuda:0" and "loss" in row.holder)
    assert loss.grad_fn
    assert added == pytest.approx(torch.cuda.memory_allocated() - allocated, rel=0.01)


def test_why_alive_finds_a_view_of_a_device_tensor():
    logits = block(8)
    firsts = [logits[:1]]
    assert any("firsts" in path for path in why_alive(logits)), firsts


def test_assert_no_leak_sees_the_device():
    kept = []
    assert_no_leak(lambda: block(2))
    with pytest.raises(LeakError, match="cuda:0"):
        assert_no_leak(lambda: kept.append(block(2)))
