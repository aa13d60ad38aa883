"""leakcb's allocation history runs only while growth on a device is unexplained, and leaves the user's alone."""

import ctypes

import pytest
import torch
from device import MIB, block, history_is_on
from results import assert_silent

from leakcb import LeakMonitor


def lose(mib):
    """Device memory that no Python object holds, as when an extension forgets to free it."""
    torch.cuda.caching_allocator_alloc(mib * MIB)


def start_users_history():
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")


def allocations_in_history():
    return sum(entry["action"] == "alloc" for entry in torch.cuda.memory._snapshot()["device_traces"][0])


def test_it_does_not_start_for_growth_on_the_host():
    warm, steps_on = [], 0
    with LeakMonitor("snapshot") as monitor:
        for step in monitor.watch(range(1500)):
            if step < 60:
                warm.append(ctypes.create_string_buffer(200_000))
            block(4)
            steps_on += history_is_on()
    assert steps_on == 0


def test_it_does_not_start_in_a_calm_run():
    steps_on = 0
    with LeakMonitor("snapshot") as monitor:
        for _ in monitor.watch(range(1500)):
            block(4)
            steps_on += history_is_on()
    assert steps_on == 0
    assert_silent()


def test_it_names_the_line_of_growth_without_a_holder_and_is_not_itself_reported():
    with LeakMonitor() as monitor:
        for _ in range(10):
            for _ in monitor.watch(range(60)):
                [block(1) for _ in range(50)]
                lose(2)
    (finding,) = monitor.findings
    assert (finding.memory, finding.cause) == ("cuda:0", "unknown")
    assert "caching_allocator_alloc" in finding.location.source
    assert finding.bytes_per_step == pytest.approx(2 * MIB, rel=0.1)
    assert not history_is_on()


@pytest.mark.parametrize("policy", ["warn", "snapshot"])
def test_it_stops_once_the_holder_is_known(policy):
    kept = []
    with LeakMonitor(policy) as monitor:
        for _ in range(10):
            for _ in monitor.watch(range(60)):
                kept.append(block(2))
        assert [finding.status for finding in monitor.findings] == ["leak"]
        assert not history_is_on()


def test_it_stops_once_the_growth_does():
    with LeakMonitor("snapshot") as monitor:
        for step in monitor.watch(range(3000)):
            block(4)
            if step < 100:
                lose(2)
        assert not history_is_on()


@pytest.mark.parametrize("start", [0, 250], ids=["before_the_growth", "during_the_growth"])
def test_the_users_history_is_neither_cleared_nor_stopped(start):
    with LeakMonitor("snapshot") as monitor:
        for step in range(300):
            if step == start:
                start_users_history()
            lose(2)
            monitor.step()
    assert monitor.findings
    assert history_is_on()
    assert allocations_in_history() >= 300 - start


def test_a_history_that_the_user_starts_after_the_hosts_warm_up_survives():
    warm = []
    with LeakMonitor("snapshot") as monitor:
        for step in monitor.watch(range(1500)):
            if step < 60:
                warm.append(ctypes.create_string_buffer(200_000))
            if step == 1400:
                start_users_history()
            block(4)
    assert allocations_in_history() >= 100
