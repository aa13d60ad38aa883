"""Watching waits for no device, starts none, resets no peak and changes no result."""

import pytest
import torch
from device import MIB, block, waits
from models import images, resnet, to_device
from results import assert_silent, curves

from leakcb import LeakMonitor, census, why_alive


def test_watching_and_diagnosing_never_wait_for_the_device():
    model, batch, losses = resnet(), to_device(images(1)), []
    torch.cuda.set_sync_debug_mode("error")
    before = waits()
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(60)):
            losses.append(model(**batch)["loss"])
        census()
        why_alive(losses[0])
    assert [finding.status for finding in monitor.findings] == ["leak"]
    assert waits() == before


def test_watching_leaves_the_peak_and_takes_no_device_memory():
    block(3000)
    kept = []
    with LeakMonitor("snapshot") as monitor:
        for _ in range(5):
            for _ in monitor.watch(range(40)):
                kept.append(block(2))
    assert monitor.findings
    assert torch.cuda.max_memory_allocated() == 3000 * MIB
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 1 + len(kept)


def test_watching_a_job_on_the_host_starts_no_context():
    kept = []
    with LeakMonitor("snapshot", pressure_at="1%") as monitor:
        for _ in range(5):
            for _ in monitor.watch(range(40)):
                kept.append(torch.ones(MIB // 4))
        census()
    assert [finding.memory for finding in monitor.findings] == ["host"]
    assert not torch.cuda.is_initialized()
    assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.two_devices
def test_watching_the_second_device_starts_no_context_on_the_first():
    torch.cuda.set_device(1)
    kept = []
    with LeakMonitor("snapshot", pressure_at="1%") as monitor:
        for _ in range(5):
            for _ in monitor.watch(range(40)):
                kept.append(block(10))
    assert [finding.memory for finding in monitor.findings] == ["cuda:1"]
    assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]


def test_a_device_that_comes_into_use_later_is_watched():
    kept = []
    with LeakMonitor() as monitor:
        for epoch in range(8):
            for _ in monitor.watch(range(40)):
                if epoch >= 2:
                    kept.append(block(2))
    assert [(finding.status, finding.memory) for finding in monitor.findings] == [("leak", "cuda:0")]


def test_steps_inside_a_cuda_graphs_capture_do_not_break_it():
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with LeakMonitor() as monitor:
        with torch.cuda.graph(graph):
            for _ in range(20):
                counter += 1
                monitor.step()
        for _ in monitor.watch(range(20)):
            graph.replay()
    assert_silent()
    assert curves()["memory/cuda_0/allocated"]


@pytest.mark.real_gpu
def test_weights_and_random_state_are_as_without_leakcb():
    def train(step):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.Linear(512, 1)).cuda()
        optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.01), []
        for _ in range(200):
            model(torch.randn(512, 512, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            kept.append(model(torch.randn(512, 512, device="cuda")).mean())
            step()
        return model.state_dict(), torch.cuda.get_rng_state()

    alone = train(lambda: None)
    with LeakMonitor("snapshot") as monitor:
        watched = train(monitor.step)
    assert monitor.findings
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)


def test_marking_graphs_waits_for_nothing_and_names_a_ring_on_the_device():
    gate = torch.ones(1024, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    before, marked = waits(), []
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(100)):
            (gate * 2).sum().backward()
            state = torch.zeros(2, 1024, 1024, device="cuda")
            state[0] = state[0] * gate
            marked.append(torch._C.is_anomaly_enabled())
    (finding,) = monitor.findings
    assert (finding.status, finding.memory, finding.cause) == ("leak", "cuda:0", "autograd_graph")
    assert "state[0] = " in finding.location.source and any(marked) and not marked[-1]
    assert waits() == before
