"""Trackers get the curves up to the last step, and leakcb begins or reopens no run of theirs."""

import threading

import lightning
import pytest
import transformers
from frameworks import EPOCH_STEPS, Module, Transformers
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from runs import QUIET, script
from torch.utils.data import DataLoader

from leakcb import LeakCallback

pytestmark = pytest.mark.filterwarnings("ignore")
MLFLOW = """
import os
os.environ.update(MLFLOW_TRACKING_URI=f"file://{os.getcwd()}/mlruns", MLFLOW_ALLOW_FILE_STORE="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
import mlflow, torch, transformers, leakcb

class Net(torch.nn.Linear):
    def forward(self, x):
        if self.fails and trainer.state.global_step == 150:
            raise KeyError
        return {"loss": super().forward(x).square().mean()}

def make(fails):
    model, rows = Net(4, 4), [{"x": torch.ones(4)}] * 80
    model.fails = fails
    options = dict(max_steps=200, report_to="mlflow", save_strategy="no", use_cpu=True, disable_tqdm=True)
    arguments = transformers.TrainingArguments("out", **options)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback])

callback = leakcb.LeakCallback()
trainer = make(fails=False)
trainer.train()
(run,) = mlflow.search_runs(output_format="list")
assert mlflow.active_run() is None
mlflow.flush_async_logging()
points = mlflow.MlflowClient().get_metric_history(run.info.run_id, "memory/host/used")
assert max(point.step for point in points) == 200

trainer = make(fails=True)
try:
    with mlflow.start_run():
        trainer.train()
except KeyError:
    callback.monitor.close()
assert mlflow.active_run() is None and len(mlflow.search_runs(output_format="list")) == 2
print("all hold")
"""


@pytest.mark.slow
def test_mlflow_has_one_run_for_a_training_that_finishes_and_one_for_a_training_that_fails(tmp_path):
    assert "all hold" in script(MLFLOW, tmp_path)


def test_a_tracker_that_has_ended_its_run_is_not_set_up_again(tmp_path):
    class TrackioCallback(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self._initialized = True

        def on_log(self, args, state, control, logs, **_):
            if "memory/host/used" in logs:
                points.append((state.global_step, self._initialized))

        def on_step_end(self, args, state, control, **_):
            self._initialized &= state.global_step < 10

    points, job = [], Transformers(tmp_path)
    job.trainer.callback_handler.callbacks.insert(0, TrackioCallback())
    job.train(1, list)
    assert points and all(is_open for _, is_open in points)


class Tracker(Logger):
    """As most trackers' loggers, it would begin a run for a point that comes after the end."""

    name, version = "tracker", 0

    def __init__(self):
        self.points, self.is_open = [], True

    @property
    def log_dir(self):
        raise AssertionError("the Trainer does not ask for this")

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.points.append((step, self.is_open))


def lightning_job(tmp_path, logger, *callbacks):
    model = Module()
    model.at_batch = list
    callbacks = [*callbacks, LeakCallback(log_dir=tmp_path / "own" if type(logger) is TensorBoardLogger else None)]
    trainer = lightning.Trainer(max_epochs=20, logger=logger, callbacks=callbacks, default_root_dir=tmp_path, **QUIET)
    trainer.fit(model, DataLoader(range(EPOCH_STEPS)))
    return trainer, model


def test_a_lightning_logger_has_its_last_point_before_a_callback_ends_its_run(tmp_path):
    class Finish(lightning.Callback):
        def on_train_end(self, trainer, _):
            trainer.logger.is_open = False

    trainer, _ = lightning_job(tmp_path, Tracker(), Finish())
    assert trainer.logger.points[-1] == (20 * EPOCH_STEPS, True)


def test_a_closed_tensorboard_writer_gets_no_new_file_or_thread(tmp_path):
    trainer, model = lightning_job(tmp_path, TensorBoardLogger(tmp_path))
    before, seen = set(threading.enumerate()), set()
    files = list(tmp_path.glob("lightning_logs/version_0/events*"))
    model.at_batch = lambda: seen.update(threading.enumerate())
    trainer.predict(model, DataLoader(range(EPOCH_STEPS)))
    assert seen <= before
    assert list(tmp_path.glob("lightning_logs/version_0/events*")) == files
