"""Trains under the Trainer that the argument names, with W&B offline and MLflow on a local store.

It makes one run in each tracker for each case, and prints as JSON what it then reads from their files.
"""

import contextlib
import gc
import json
import os
import struct
import sys
from pathlib import Path

os.environ.update(MLFLOW_TRACKING_URI=Path("mlruns").absolute().as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off", WANDB_SILENT="true")
os.environ.update({f"WANDB_{name}DIR": os.getcwd() for name in ("", "CACHE_", "CONFIG_", "DATA_")})

import mlflow
import torch
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import leakcb
from leakcb.support import clock

clock.default = clock.SimulatedClock
ROWS = [{"labels": torch.ones(4)}] * 20


class Net(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.layer, self.outputs, self.calls = case, torch.nn.Linear(4, 4), [], 0

    def forward(self, labels):
        self.calls += 1
        if self.case == "leak" and self.training:
            self.outputs.append(torch.ones(16384))
        if self.case == "oom" and self.calls == 3:
            torch.empty(1 << 50)
        return {"loss": self.layer(labels).square().mean()}


def with_lightning(case):
    import lightning
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    class Module(Net, lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def trainer():
        options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [leakcb.LeakCallback()]
        return lightning.Trainer(max_epochs=6, logger=loggers, callbacks=callbacks, accelerator="cpu", **options)

    loggers = [MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()), WandbLogger()]
    model, loader = Module(case), torch.utils.data.DataLoader(ROWS)
    with contextlib.suppress(RuntimeError) if case == "oom" else contextlib.nullcontext():
        trainer().fit(model, loader)
        trainer().test(model, loader)


def with_transformers(case):
    import transformers

    options = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments("out", num_train_epochs=6, report_to=["mlflow", "wandb"], **options)
    trainer = transformers.Trainer(Net(case), arguments, train_dataset=ROWS, callbacks=[leakcb.LeakCallback()])
    try:
        trainer.train()
    except RuntimeError:
        # This Trainer has no event for an error, so leakcb hears of one as the interpreter reports it.
        sys.excepthook(*sys.exc_info())
        mlflow.end_run("FAILED")


def wandb_records(path):
    """The file has a header of 7 bytes, and then fragments in blocks of 32 KiB, as LevelDB's log has."""
    data, offset, record = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if -offset % 32768 < 7:
            offset += -offset % 32768
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        record += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def read_wandb(run_id):
    (path,) = Path("wandb").glob(f"offline-run-*-{run_id}/*.wandb")
    found = {"points": 0}
    for record in wandb_records(path):
        found |= {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.summary.update}
        found["points"] += any(
            "memory/host/used" in item.key + "".join(item.nested_key) for item in record.history.item
        )
    return found


def read_mlflow():
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list", order_by=["start_time DESC"])
    points = mlflow.MlflowClient().get_metric_history(runs[0].info.run_id, "memory/host/used")
    return {**runs[0].data.tags, "points": len(points), "status": runs[0].info.status, "runs": len(runs)}


wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
results = {}
for case in ("clean", "leak", "oom"):
    globals()[f"with_{sys.argv[1]}"](case)
    run_id = wandb.run.id
    wandb.finish()
    gc.collect()
    assert mlflow.active_run() is None
    results[case] = {"mlflow": read_mlflow(), "wandb": run_id}
wandb.teardown()
for each in results.values():
    each["wandb"] = read_wandb(each["wandb"])
assert len(list(Path("wandb").glob("offline-run-*"))) == len(results)
Path("results.json").write_text(json.dumps(results))
