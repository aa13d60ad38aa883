import csv
import gc
import importlib
import sys

import hydra
import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from runs import QUIET, block, events, record
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from leakcb import LeakCallback, LeakError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _no_earlier_garbage():
    gc.collect()


def loader(batches=20):
    return DataLoader(torch.randn(batches, 4, 8), batch_size=None)


class Steps:
    def __init__(self):
        super().__init__()
        self.net, self.outputs = nn.Linear(8, 1), []

    def training_step(self, batch):
        self.outputs.append(block())
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        return self.net(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Leaky(Steps, lightning.LightningModule):
    pass


class Repaired(Leaky):
    def on_train_epoch_end(self):
        self.outputs.clear()


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_one_callback_serves_every_stage(namespace, tmp_path):
    pl = importlib.import_module(namespace)
    model, callback = type("Model", (Steps, pl.LightningModule), {})(), LeakCallback()
    trainer = pl.Trainer(max_epochs=6, callbacks=callback, default_root_dir=tmp_path, **QUIET)
    trainer.fit(model, loader(), loader(3))
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(model, loader())
    (finding,) = callback.findings
    assert (finding.status, finding.holder, finding.finishes_first) == ("leak", "model.outputs[*]", True)
    assert finding.location.source == "self.outputs.append(block())"
    assert finding.bytes_per_step == pytest.approx(65536, rel=0.1)
    assert [entry["name"] for entry in record(tmp_path, "stage")] == ["fit", "validate", "test", "predict"]
    assert (tmp_path / "lightning_logs/version_0/rank0").is_dir()


def test_a_list_that_the_module_clears_after_the_callbacks_is_no_finding(tmp_path):
    callback = LeakCallback("abort")
    lightning.Trainer(max_epochs=8, callbacks=[callback], logger=False, default_root_dir=tmp_path, **QUIET).fit(
        Repaired(), loader(60), loader(3)
    )
    assert callback.findings == []
    assert events(tmp_path / "leakcb_logs").Scalars("memory/host/used")[-1].step == 480


def test_curves_share_the_users_axis_under_accumulation(tmp_path):
    options = {"max_epochs": 2, "accumulate_grad_batches": 4, "log_every_n_steps": 1, "default_root_dir": tmp_path}
    lightning.Trainer(callbacks=[LeakCallback()], **options, **QUIET).fit(Repaired(), loader(40), loader(3))
    own = EventAccumulator(str(tmp_path / "lightning_logs/version_0")).Reload().Scalars("loss")
    steps = [point.step for point in events(tmp_path).Scalars("memory/host/used")]
    assert (steps[0], steps[-1]) == (own[0].step, own[-1].step + 1)


def test_a_step_is_one_of_the_axis_in_every_figure_under_accumulation(tmp_path, caplog):
    callback = LeakCallback(log_dir=tmp_path)
    trainer = lightning.Trainer(max_epochs=6, accumulate_grad_batches=4, callbacks=[callback], logger=False, **QUIET)
    trainer.fit(Leaky(), loader(30))
    (finding,) = callback.findings
    # An epoch's 30 batches make 8 steps.
    assert finding.bytes_per_step == pytest.approx(65536 * 30 / 8, rel=0.03)
    assert f"in {trainer.global_step} steps" in caplog.text


def test_several_optimizers_make_one_step(tmp_path):
    class TwoOptimizers(Repaired):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.net(batch).mean())
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=0.01) for parameter in self.parameters()]

    trainer = lightning.Trainer(max_epochs=1, callbacks=[LeakCallback()], default_root_dir=tmp_path, **QUIET)
    trainer.fit(TwoOptimizers(), loader())
    assert (trainer.global_step, record(tmp_path, "end")[0]["step"]) == (40, 20)


def test_other_loggers_get_the_curves(tmp_path):
    trainer = lightning.Trainer(max_epochs=1, callbacks=[LeakCallback()], logger=CSVLogger(tmp_path), **QUIET)
    trainer.fit(Repaired(), loader())
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        assert float(next(csv.DictReader(file))["memory/host/used"]) > 50


def test_abort_overrules_min_epochs_and_leaves_a_checkpoint(tmp_path):
    trainer = lightning.Trainer(
        min_epochs=50, max_epochs=50, callbacks=[LeakCallback("abort")], default_root_dir=tmp_path, **QUIET
    )
    with pytest.raises(LeakError):
        trainer.fit(Leaky(), loader())
    (file,) = tmp_path.rglob("*.ckpt")
    assert torch.load(file, weights_only=True)["global_step"] == trainer.global_step < 200


def test_hydra_instantiates_it_in_a_callbacks_list():
    node = {"_target_": "leakcb.LeakCallback", "policy": {"on_leak": ["warn", "abort"]}, "ignore": ["replay"]}
    (callback,) = hydra.utils.instantiate(OmegaConf.create([node]))
    assert [action.name for action in callback.monitor._engine.policy.actions["leak"]] == ["warn", "abort"]
    assert callback.monitor._engine.policy.ignore == ("replay",)


def test_lightning_cli_builds_it_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "config.yaml").write_text(
        "trainer:\n  callbacks:\n  - class_path: leakcb.LeakCallback\n    init_args: {policy: {pressure_at: 50%}}\n"
    )
    cli = LightningCLI(Leaky, run=False, args=["--config", str(tmp_path / "config.yaml")])
    (callback,) = [each for each in cli.trainer.callbacks if isinstance(each, LeakCallback)]
    assert callback.monitor._engine.policy.pressure_at == 0.5


class Regressor(nn.Module):
    def __init__(self, leaks):
        super().__init__()
        self.net, self.leaks, self.seen = nn.Linear(8, 1), leaks, []

    def forward(self, x, labels):
        if self.leaks and self.training:
            self.seen.append(block())
        return {"loss": (self.net(x) - labels).square().mean(), "logits": torch.ones(len(x), 4096)}


def hugging_face(folder, callbacks, *, leaks, **options):
    rows = [{"x": row, "labels": row[:1]} for row in torch.randn(160, 8)]
    options = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, **options}
    args = transformers.TrainingArguments(str(folder), num_train_epochs=6, **options)
    return transformers.Trainer(Regressor(leaks), args, train_dataset=rows, eval_dataset=rows * 4, callbacks=callbacks)


@pytest.mark.parametrize("leaks", [True, False])
def test_the_hugging_face_trainer(leaks, tmp_path):
    callback = LeakCallback()
    trainer = hugging_face(tmp_path, [callback], leaks=leaks, eval_strategy="epoch", gradient_accumulation_steps=2)
    trainer.train()
    trainer.evaluate()
    trainer.predict(trainer.eval_dataset)
    assert [(each.status, each.holder) for each in callback.findings] == [("leak", "model.seen[*]")] * leaks
    assert [entry["name"] for entry in record(tmp_path / "runs", "stage")] == ["fit", "evaluate", "evaluate"]
    assert record(tmp_path, "end")[0]["step"] == trainer.state.global_step == 60


def test_hugging_face_integrations_get_the_curves(tmp_path):
    class MLflowCallback(transformers.TrainerCallback):
        logged = ()

        def on_log(self, args, state, control, logs, model=None, **kwargs):
            self.logged += tuple(logs)

    tracker = MLflowCallback()
    trainer = hugging_face(tmp_path, [LeakCallback(), tracker], leaks=False)
    trainer.train()
    assert "memory/host/used" in tracker.logged
    assert not any("memory/host/used" in entry for entry in trainer.state.log_history)


@pytest.mark.parametrize("library", ["fabric", "accelerate"])
def test_fabric_and_accelerate_loops(library, monitor):
    model, kept = nn.Linear(8, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if library == "fabric":
        engine = lightning.Fabric(accelerator="cpu", devices=1)
        (model, optimizer), batches = engine.setup(model, optimizer), engine.setup_dataloaders(loader())
    else:
        engine = Accelerator(cpu=True)
        model, optimizer, batches = engine.prepare(model, optimizer, loader())
    for _ in range(6):
        for batch in monitor.watch(batches):
            engine.backward(model(batch).mean())
            optimizer.step()
            kept.append(block())
    assert [(each.status, each.location.source) for each in monitor.findings] == [("leak", "kept.append(block())")]
