"""Lightning's Trainer and Hugging Face's."""

import pytest
from launcher.support import entries, leaks, records, run, write

pytestmark = pytest.mark.slow

LIGHTNING = """
    import sys, torch, {package} as pl
    from torch.utils.data import DataLoader

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.kept = torch.nn.Linear(64, 512), []

        def training_step(self, x, _):
            hidden = self.layer(x)
            self.kept.append(hidden)
            return hidden.mean()

        def validation_step(self, x, _):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def fit(**options):
        loader = DataLoader(torch.randn(40 * 256, 64), batch_size=256)
        quiet = dict(enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
        trainer = pl.Trainer(max_epochs=4, accelerator="cpu", **quiet, **options)
        trainer.fit(Model(), loader, loader)
        return trainer
"""
LEAK = [("model.kept[*]", "self.kept.append(hidden)")]


def test_lightning_subprocess_ranks_are_watched(tmp_path):
    write(tmp_path, LIGHTNING.format(package="lightning.pytorch") + "    fit(devices=2, strategy='ddp')")
    result = run(tmp_path, "train.py")
    assert result.returncode == 0
    folder = tmp_path / "lightning_logs/version_0"
    assert records(tmp_path) == [folder / "rank0/record.jsonl", folder / "rank1/record.jsonl"]
    for record in records(tmp_path):
        assert [entry["name"] for entry in entries(record, "stage")] == ["fit"]
        assert leaks(record) == LEAK


def test_a_callback_that_is_there_is_not_doubled(tmp_path):
    source = """
    fit()
    from leakcb import LeakCallback
    own = LeakCallback(log_dir="own")
    print([each is own for each in fit(callbacks=[own]).callbacks if isinstance(each, LeakCallback)])
    """
    write(tmp_path, LIGHTNING.format(package="pytorch_lightning") + source)
    result = run(tmp_path, "--log-dir", "added", "train.py")
    assert result.stdout == "[True]\n"
    assert records(tmp_path) == [tmp_path / "added/rank0/record.jsonl", tmp_path / "own/rank0/record.jsonl"]
    assert [leaks(record) for record in records(tmp_path)] == [LEAK, LEAK]


def test_a_hugging_face_trainer_is_checkpointed_and_aborted(tmp_path):
    pytest.importorskip("accelerate")
    source = """
    import sys, torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.kept = torch.nn.Linear(64, 16384), []

        def forward(self, x, labels):
            hidden = self.layer(x)
            if self.training:
                self.kept.append(hidden)
            return {"loss": hidden.mean()}

    data = [{"x": torch.randn(64), "labels": 0} for _ in range(320)]
    arguments = TrainingArguments("out", num_train_epochs=9, report_to=[], use_cpu=True, disable_tqdm=True)
    trainer = Trainer(Model(), arguments, train_dataset=data)
    trainer.evaluate(data)
    assert "lightning" not in sys.modules
    trainer.train()
    """
    write(tmp_path, source)
    result = run(tmp_path, "--policy", "abort", "train.py")
    assert result.returncode == 1
    assert "LeakError" in result.stderr
    stages = [entry["name"] for record in records(tmp_path) for entry in entries(record, "stage")]
    assert sorted(stages) == ["evaluate", "fit"]
    assert [leak for record in records(tmp_path / "out/runs") for leak in leaks(record)] == LEAK
    assert len(list(tmp_path.glob("out/checkpoint-*/trainer_state.json"))) == 1
