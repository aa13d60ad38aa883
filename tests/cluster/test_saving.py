"""Checkpoints that fail on some ranks, or that some ranks know nothing of."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from cluster.loops import STOP, Net, connect, sgd, train_step
from cluster.trainers import Module, lightning, loader, pl
from torch.nn.parallel import DistributedDataParallel

from leakcb import LeakCallback, LeakError, LeakMonitor
from leakcb.cluster import channel as distributed

pytestmark = pytest.mark.slow

SAVE = {"memory_limit": "1MiB", **STOP, "on_pressure": ["checkpoint"]}


class Gathering(Module):
    """Gathers its state from all ranks as it saves, as a sharded model does."""

    def __init__(self, failing, when):
        super().__init__()
        self.failing, self.when = failing, when

    def on_save_checkpoint(self, checkpoint):
        for moment in ("before", "after"):
            if moment == self.when and self.global_rank in self.failing:
                raise OSError("no room for the state")
            if moment == "before":
                dist.all_gather([torch.ones(99), torch.ones(99)], torch.ones(99))


def fail_to_gather(failing, when):
    distributed.TIMEOUT_SECONDS = distributed.BRIEF_SECONDS = 2.0
    trainer = lightning(LeakCallback(**SAVE), strategy="ddp", devices=2)
    trainer.fit(Gathering(failing, when), loader(20))
    return trainer.global_step, "barrier" in vars(trainer.strategy)


@pytest.mark.parametrize(("failing", "when"), [([0, 1], "before"), ([1], "after")])
@pytest.mark.contained_failure
def test_training_goes_on_when_every_rank_comes_out_of_a_failed_save(launch, failing, when):
    assert [outcome.value for outcome in launch.ranks(2, fail_to_gather, failing, when)] == [[20, False]] * 2


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.contained_failure
def test_a_save_that_strands_a_rank_in_a_collective_ends_the_job(launch, failing):
    outcomes = launch.ranks(2, fail_to_gather, [failing], "before")
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert "no room for the state" in outcomes[failing].output
    assert "failed on this rank, and others are still waiting in it" in outcomes[failing].output


class Sharded(Module):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fail_to_write_shards(sharded):
    distributed.TIMEOUT_SECONDS = distributed.BRIEF_SECONDS = 2.0
    if os.environ["RANK"] == "0":
        os.fsync = torch.save = None
    strategy = pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded)
    trainer = lightning(LeakCallback(**SAVE), strategy=strategy, devices=2)
    trainer.fit(Sharded(), loader(20))
    return trainer.global_step


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs a GPU in older releases")
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.contained_failure
def test_fsdp2_goes_on_after_one_rank_fails_to_write(launch, sharded):
    outcomes = launch.ranks(2, fail_to_write_shards, sharded)
    assert [outcome.value for outcome in outcomes] == [20, 20]
    assert "the action checkpoint failed" in outcomes[0].warnings[0]


def save_without(absent, how, abort):
    rank = connect()
    os.environ["LEAKCB_DISABLE"] = str(int(rank == absent))
    model = DistributedDataParallel(Net())
    optimizer = sgd(model)
    save = {
        "barrier": dist.barrier,
        "sharded": lambda: torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id="sharded"),
        "alone": lambda: torch.save(model.state_dict(), "state.pt"),
    }[how]
    with LeakMonitor(checkpoint=save, **{**SAVE, **(STOP if abort else {})}) as monitor:
        for step in monitor.watch(range(50)):
            train_step(model, optimizer, step)
    return Path("state.pt").exists()


@pytest.mark.parametrize(("absent", "how"), [(0, "barrier"), (1, "sharded"), (1, "alone")])
def test_a_rank_that_is_not_watching_is_never_waited_for(launch, absent, how):
    outcomes = launch.ranks(2, save_without, absent, how, False)
    assert [outcome.value for outcome in outcomes] == [how == "alone"] * 2
    assert ("some are not watching" in outcomes[1 - absent].output) == (how != "alone")


def test_abort_still_aborts_when_a_rank_is_not_watching(launch):
    _, watching = launch.ranks(2, save_without, 0, "barrier", True)
    assert f"{LeakError.__name__}: the policy stopped the run" in watching.output
    assert "; saving needs every rank and some are not watching, so no checkpoint was saved" in watching.output


def save_sharded(sharded):
    strategy = pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded)
    trainer = lightning(LeakCallback(log_dir="logs", **SAVE), strategy=strategy, devices=2)
    trainer.fit(Sharded(), loader(20))


@pytest.mark.parametrize("sharded", [True, False])
def test_ranks_agree_on_a_name_that_is_free(launch, tmp_path, sharded):
    folder = tmp_path / "logs/checkpoints"
    earlier = [folder / f"leakcb-step={step}.ckpt" for step in range(21)]
    for each in earlier:
        each.mkdir(parents=True)
    assert [outcome.value for outcome in launch.ranks(2, save_sharded, sharded)] == [None, None]
    (new,) = set(folder.iterdir()) - set(earlier)
    assert new.name.endswith("-v1.ckpt") and not any(list(each.iterdir()) for each in earlier)
    assert len(list(new.glob("*.distcp"))) == 2 if sharded else "state_dict" in torch.load(new)


def fail_on_the_rank_that_writes():
    rank = connect()
    model = DistributedDataParallel(Net())
    optimizer = sgd(model)

    def save():
        if rank == 0:
            torch.save(model.state_dict(), "missing/state.pt")

    with pytest.raises(LeakError) as caught, LeakMonitor(checkpoint=save, **{**SAVE, **STOP}) as monitor:
        for step in monitor.watch(range(5000)):
            train_step(model, optimizer, step)
    return str(caught.value).splitlines()[0].partition("; ")[2]


@pytest.mark.contained_failure
def test_every_rank_says_that_nothing_was_saved(launch):
    assert [outcome.value for outcome in launch.ranks(2, fail_on_the_rank_that_writes)] == [
        "saving failed with RuntimeError, so no checkpoint was saved",
        "saving failed or did not end on another rank, so no checkpoint was saved",
    ]
