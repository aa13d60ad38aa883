"""Trackers get the curves, the findings and the verdict, and leakcb begins or reopens no run of theirs."""

import json
import re
import shutil
import threading
import time
from pathlib import Path

import forks
import lightning
import pytest
import transformers
from frameworks import EPOCH_STEPS, Module, Transformers
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from runs import QUIET, block, forked, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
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


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_the_real_trackers_have_the_verdict_and_its_text(trainer, tmp_path):
    shutil.copy(Path(__file__).with_name("tracked_job.py"), tmp_path)
    code, output = forked(getattr(forks, trainer.upper()), "tracked_job.py", trainer, cwd=tmp_path)
    assert code == 0, output
    results = json.loads((tmp_path / "results.json").read_text())
    texts = {
        "clean": ["leakcb: no leak in"],
        "leak": ["1 leak (model.outputs[*]) in 120 steps", "self.outputs.append(", "Fix "],
        "oom": ["out of memory on the host", "torch.empty(1 << 50)"],
    }
    for case, trackers in results.items():
        for told in trackers.values():
            assert told["leakcb_verdict"] == case
            assert all(text in told["leakcb_report"] for text in texts[case]), told["leakcb_report"]
            assert told["points"] >= (1 if case == "oom" else 8)
    ends = [(each["mlflow"]["runs"], each["mlflow"]["status"]) for each in results.values()]
    assert ends == [(1, "FINISHED"), (2, "FINISHED"), (3, "FAILED")]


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


@pytest.mark.real_clock
def test_curves_keep_coming_after_a_slow_first_call_and_a_hiccup(tmp_path):
    class Slow(Tracker):
        def log_metrics(self, metrics, step):
            super().log_metrics(metrics, step)
            if len(self.points) <= 2:
                time.sleep(0.3)

    trainer, _ = lightning_job(tmp_path, Slow())
    assert len(trainer.logger.points) >= 5


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_tensorboard_has_one_run_with_the_holders_curve_and_no_empty_chart(framework, tmp_path):
    callback, kept = LeakCallback(), []
    if framework == "lightning":
        model = Module()
        model.at_batch = lambda: (kept.append(block()), model.log("train/loss", 1.0))
        trainer = lightning.Trainer(max_epochs=6, callbacks=[callback], default_root_dir=tmp_path, **QUIET)
        trainer.fit(model, DataLoader(range(EPOCH_STEPS)))
    else:
        job = Transformers(tmp_path)
        job.trainer.remove_callback(LeakCallback)
        job.trainer.add_callback(transformers.integrations.TensorBoardCallback())
        job.trainer.add_callback(callback)
        job.trainer.args.logging_steps = 10
        job.train(6, lambda: kept.append(block()))
    (folder,) = {path.parent for path in tmp_path.rglob("events.out.tfevents.*")}
    assert ".leakcb." not in max(path.name for path in folder.glob("events*"))
    run = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    tags = run.Tags()["scalars"]
    assert {"train/loss", "memory/host/used"} <= set(tags)
    (finding,) = callback.findings
    points = run.Scalars(f"memory/holders/{finding.holder}")
    assert len(points) >= 4 and points == sorted(points, key=lambda point: point.step)
    assert [point.value for point in points] == pytest.approx([point.step / 16 for point in points], abs=0.3)
    layout = Layout.FromString(run.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    charts = {chart.title: chart.multiline.tag[0] for chart in layout.category[0].chart}
    assert "Holders (MiB)" in charts
    assert all(any(re.match(pattern, tag) for tag in tags) for pattern in charts.values())
