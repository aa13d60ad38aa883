"""A rescue checkpoint overwrites nothing, and a stop without one says so."""

import fsspec
import lightning
import pytest
import torch
import transformers
from frameworks import Module, Transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from runs import QUIET, record
from torch.utils.data import DataLoader

from leakcb import LeakCallback, LeakError, LeakMonitor
from leakcb.model.folders import RemotePath

pytestmark = pytest.mark.filterwarnings("ignore")
# Every process is over this limit, so the first step is the last.
STOP = {"on_pressure": ["checkpoint", "abort"], "on_oom_soon": [], "memory_limit": "1MiB"}


def stopped(run, *arguments):
    """What the error says of the checkpoint."""
    with pytest.raises(LeakError) as caught:
        run(*arguments)
    return str(caught.value).splitlines()[0].partition("; ")[2]


def fit(fold, folder, tmp_path, *callbacks):
    model = Module()
    model.at_batch, model.weight.data[0] = list, 100 * fold
    callbacks = [ModelCheckpoint(folder, filename=f"fold{fold}"), LeakCallback(STOP, log_dir=tmp_path), *callbacks]
    trainer = lightning.Trainer(logger=False, callbacks=callbacks, **{**QUIET, "enable_checkpointing": True})
    return stopped(trainer.fit, model, DataLoader(range(20))).removeprefix("saved ")


def fold_in(path):
    with fsspec.open(path) as file:
        return round(torch.load(file)["state_dict"]["weight"].item() / 100)


@pytest.mark.parametrize("protocol", ["", "memory:/"])
def test_folds_that_share_a_folder_keep_their_lightning_checkpoints(protocol, tmp_path):
    folder = f"{protocol}{tmp_path}/checkpoints"
    paths = [fit(fold, folder, tmp_path) for fold in range(3)]
    assert paths == [f"{folder}/leakcb-step=1{version}.ckpt" for version in ("", "-v1", "-v2")]
    assert list(map(fold_in, paths)) == [0, 1, 2]
    system, inside = fsspec.core.url_to_fs(folder)
    assert len(system.ls(inside)) == 3


def test_a_job_that_has_chosen_its_name_but_not_yet_written_keeps_it(tmp_path):
    class Meanwhile(lightning.Callback):
        def on_save_checkpoint(self, *_):
            paths.append(fit(1, tmp_path, tmp_path))

    paths = []
    paths.append(fit(2, tmp_path, tmp_path, Meanwhile()))
    assert list(map(fold_in, paths)) == [1, 2]


def test_a_store_that_cannot_be_asked_gets_a_name_of_its_own(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError("no right to list")

    monkeypatch.setattr(RemotePath, "exists", refuse)
    paths = [fit(fold, f"memory:/{tmp_path}", tmp_path) for fold in range(2)]
    assert list(map(fold_in, paths)) == [0, 1]


def test_folds_that_share_a_folder_keep_their_hugging_face_checkpoints(tmp_path):
    paths = []
    for fold in range(3):
        job = Transformers(tmp_path, STOP)
        job.model.weight.data[0] = 100 * fold
        paths.append(stopped(job.train, 1, list).removeprefix("saved "))
        assert "_get_output_dir" not in vars(job.trainer)
    assert paths == [str(tmp_path / home / "checkpoint-1") for home in ("", "_leakcb-v1", "_leakcb-v2")]
    assert not list(tmp_path.rglob(".*"))
    for fold, path in enumerate(paths):
        job = Transformers(tmp_path / "resumed")
        job.model.at_batch = list
        job.trainer.args.num_train_epochs = 1
        job.trainer.train(resume_from_checkpoint=path)
        assert round(job.model.weight.item() / 100) == fold


def test_a_rescue_checkpoint_rotates_no_other_away(tmp_path):
    (earlier := tmp_path / "checkpoint-50").mkdir()
    job = Transformers(tmp_path, STOP)
    job.trainer.args.save_total_limit = 1
    assert stopped(job.train, 1, list) == f"saved {tmp_path / 'checkpoint-1'}"
    assert earlier.exists()

    later = Transformers(tmp_path)
    later.trainer.args.set_save("epoch", total_limit=1)
    later.train(1, list)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def plain(folder, policy, checkpoint):
    with LeakMonitor(policy, log_dir=folder, checkpoint=checkpoint) as monitor:
        for _ in range(20):
            monitor.step()


def vetoed(folder):
    class Veto(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = False

    job = Transformers(folder, STOP)
    job.trainer.add_callback(Veto())
    job.train(1, list)


UNSAVED = {
    "LeakMonitor(checkpoint=...)": lambda folder: plain(folder, STOP, None),
    "does not ask for": lambda folder: plain(folder, {**STOP, "on_pressure": ["abort"]}, list),
    "ZeroDivisionError": lambda folder: plain(folder, STOP, lambda: 1 / 0),
    "not training": lambda folder: Transformers(folder, STOP).evaluate(20, list),
    "called the save off": vetoed,
}


@pytest.mark.parametrize(
    "reason",
    [pytest.param(each, marks=[pytest.mark.contained_failure] * ("Error" in each)) for each in UNSAVED],
)
def test_a_stop_with_nothing_saved_says_so_everywhere(reason, tmp_path, caplog):
    said = stopped(UNSAVED[reason], tmp_path)
    assert reason in said and said.endswith("so no checkpoint was saved")
    assert caplog.messages.count(f"leakcb: {said}") == 1
    results = {entry["result"] for entry in record(tmp_path, "action") if entry["action"] in ("checkpoint", "abort")}
    assert results == {said}
