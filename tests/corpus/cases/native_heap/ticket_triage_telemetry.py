"""Fine-tunes a support-ticket classifier with the Hugging Face Trainer under the project's telemetry settings."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments


@dataclass
class TelemetryParams:
    record_shapes: bool = True
    profile_memory: bool = False


@contextmanager
def telemetry(params, leaky):
    options = dict(
        activities=[ProfilerActivity.CPU], record_shapes=params.record_shapes, profile_memory=params.profile_memory
    )
    if not leaky:
        options["schedule"] = schedule(wait=1, warmup=1, active=2, repeat=1)
    with profile(**options) as session:
        yield session


class TelemetryCallback(TrainerCallback):
    def __init__(self, session):
        self.session = session

    def on_step_end(self, args, state, control, **kwargs):
        self.session.step()


class TicketClassifier(nn.Module):
    def __init__(self, width=32, queues=6):
        super().__init__()
        self.embed = nn.Embedding(400, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, queues))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.mlp(self.embed(input_ids).mean(1)), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(input_ids=torch.randint(400, (800, 24)), labels=torch.randint(6, (800,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=2,
        per_device_train_batch_size=8,
    )
    trainer = Trainer(model=TicketClassifier(), args=args, train_dataset=data, callbacks=hooks.hf())
    with telemetry(TelemetryParams(), leaky) as session:
        trainer.add_callback(TelemetryCallback(session))
        trainer.train()
