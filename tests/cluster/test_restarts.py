"""Attempts of an elastic job, whose store outlives them."""

import os
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from cluster.loops import MANY, STOP, connect, records, until

from leakcb import LeakError, LeakMonitor
from leakcb.cluster import attempts
from leakcb.cluster import channel as distributed

FULL = {"memory_limit": "1MiB", **STOP}


def stop_after_restarts(clocks_differ):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
    rank, saves = connect(), []
    if clocks_differ:
        attempts._started += 3600
    monitor = LeakMonitor(checkpoint=lambda: (dist.barrier(), saves.append(step)), **(FULL if rank else {}))
    with pytest.raises(LeakError):
        for step in range(10 * MANY):  # noqa: B007
            dist.barrier()
            monitor.step()
    return saves


@pytest.mark.parametrize("clocks_differ", [False, True])
def test_ranks_with_different_restart_counts_save_together(launch, tmp_path, clocks_differ):
    first, second = (outcome.value for outcome in launch.ranks(2, stop_after_restarts, clocks_differ))
    assert len(first) == 1
    assert first == second
    assert len({entry["run"] for entry in records(tmp_path, "start")}) == 1


def attempt(port, name, rank, ranks, role):
    """The group is torch's fake one, since gloo itself trips over the keys of an earlier attempt."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    distributed.TIMEOUT_SECONDS = 3.0
    store, saves = dist.TCPStore("127.0.0.1", port), []
    dist.init_process_group("fake", store=store, rank=rank, world_size=ranks)
    monitor = LeakMonitor(log_dir=name, checkpoint=lambda: saves.append(step), **(FULL if role == "full" else {}))
    if role == "late":
        until(Path(f"{name}.began").exists)
    Path(f"{name}.began").touch()
    try:
        for step in range(1, 40):
            if role == "killed" and step > 1:
                os._exit(9)
            monitor.step()
            if role != "killed":
                store.add(f"{name}/{step}", 1)
                until(lambda step=step: store.add(f"{name}/{step}", 0) == ranks)
    except LeakError:
        return "aborted", saves
    monitor.close()
    return "finished", saves


@pytest.fixture
def run_attempt(launch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def run(name, *roles):
        """A rank whose role is None dies before it has a monitor."""
        pids = [launch.start(attempt, store.port, name, n, len(roles), role) for n, role in enumerate(roles) if role]
        return [launch.wait(pid) for pid in pids]

    return run


def runs(folder):
    return {entry["run"] for entry in records(folder, "start")}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_an_abort_does_not_carry_over_to_the_next_attempt(run_attempt, tmp_path, ranks):
    assert [each.value[0] for each in run_attempt("first", "full", "healthy", "healthy")] == ["aborted"] * 3
    assert [each.value for each in run_attempt("second", *["healthy"] * ranks)] == [["finished", []]] * ranks
    assert len(runs(tmp_path / "second") - runs(tmp_path / "first")) == 1 == len(runs(tmp_path / "second"))


def test_a_rank_that_missed_an_attempt_meets_the_others_in_the_next(run_attempt, tmp_path):
    run_attempt("first", "killed", None, None)
    outcomes = [each.value for each in run_attempt("second", "late", "healthy", "full")]
    assert outcomes == [["aborted", [outcomes[0][1][0]]]] * 3
    assert len(runs(tmp_path / "second")) == 1


def leave_a_request(port):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port), rank=0, world_size=2)
    monitor = LeakMonitor(**FULL)
    distributed.Channel.target = lambda *_: os._exit(9)
    monitor.step()


def watch_alone(port):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    distributed.TIMEOUT_SECONDS = 1.0
    dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port), rank=1, world_size=2)
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(50)):
            time.sleep(0.02)


def test_a_dead_ranks_request_is_not_obeyed_by_a_rank_that_it_never_met(launch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert launch(leave_a_request, store.port).code == 9
    assert launch(watch_alone, store.port).value is None
