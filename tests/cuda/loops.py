"""The same training job under each way in. `extra(model, batch, output)` is called between forward and backward."""

from dataclasses import dataclass, field
from typing import Any

import lightning
import torch
import transformers
from device import Meter
from lightning.pytorch.plugins.environments import LightningEnvironment
from models import to_device
from torch.utils.data import DataLoader

# Each of these takes seconds to import, which is done once here and not in every test's process.
from transformers import GPT2LMHeadModel, Trainer, TrainingArguments  # noqa: F401

from leakcb import LeakCallback, LeakMonitor


def nothing(model, batch, output):
    pass


@dataclass
class Job:
    model: torch.nn.Module
    make_batch: Any
    extra: Any = nothing
    policy: Any = "warn"
    epochs: int = 4
    batches: int = 12
    accumulate: int = 1
    precision: str | None = None
    """`bf16` or `fp16` for mixed precision."""
    meter: Meter = field(default_factory=Meter)

    def forward(self, model, batch):
        self.meter.step()
        output = model(**batch)
        self.extra(model, batch, output)
        return output["loss"]

    def loader(self):
        return DataLoader(range(self.batches), collate_fn=lambda _: self.make_batch())

    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)


def plain(job):
    model, optimizer = job.model, job.optimizer()
    dtype = torch.float16 if job.precision == "fp16" else torch.bfloat16
    scaler = torch.amp.GradScaler(enabled=job.precision == "fp16")

    def save():
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")

    with LeakMonitor(job.policy, checkpoint=save) as monitor:
        for _ in range(job.epochs):
            for index, batch in enumerate(monitor.watch(job.loader()), 1):
                with torch.autocast("cuda", dtype, enabled=bool(job.precision)):
                    loss = job.forward(model, to_device(batch))
                scaler.scale(loss).backward()
                if index % job.accumulate == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
    return monitor.findings


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.network = job, job.model

    def training_step(self, batch):
        return self.job.forward(self.network, batch)

    def configure_optimizers(self):
        return self.job.optimizer()


def under_lightning(job):
    callback = LeakCallback(job.policy)
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        # Lightning would otherwise look for a cluster, and start MPI where that is installed.
        plugins=[LightningEnvironment()],
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        precision={None: "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[job.precision],
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(job), job.loader())
    return callback.findings


class JobTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        return self.job.forward(model, inputs)


def under_hugging_face(job):
    callback = LeakCallback(job.policy)
    arguments = TrainingArguments(
        "trained",
        num_train_epochs=job.epochs,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=job.accumulate,
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
        learning_rate=1e-5,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    # The Trainer would otherwise spread the model over every GPU of the machine.
    arguments._n_gpu = 1
    trainer = JobTrainer(
        job.model,
        arguments,
        train_dataset=range(job.batches),
        data_collator=lambda _: job.make_batch(),
        callbacks=[callback],
    )
    trainer.job = job
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return callback.findings


LOOPS = {"plain": plain, "lightning": under_lightning, "hugging_face": under_hugging_face}
