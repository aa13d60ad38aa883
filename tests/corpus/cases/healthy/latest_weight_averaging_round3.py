"""Trains a small language model with the Trainer and ends on the average of its latest snapshots."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments


class LatestAveraging(TrainerCallback):
    def __init__(self, every=15, **options):
        self.every = every
        self.options = {"last_k": 10, **options}
        self.snapshots = []

    @staticmethod
    def capture(model):
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}

    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step % self.every == 0:
            self.snapshots.append(self.capture(model))
            self.snapshots = self.snapshots[-self.options["last_k"] :]

    def on_train_end(self, args, state, control, model=None, **kwargs):
        count = len(self.snapshots)
        model.load_state_dict({name: sum(s[name] for s in self.snapshots) / count for name in self.snapshots[0]})


class NextWord(nn.Module):
    def __init__(self, vocab=2600, width=64):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.head = nn.Linear(width, vocab)

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.head(self.embed(input_ids).mean(1).tanh()), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(input_ids=torch.randint(2600, (640, 6)), labels=torch.randint(2600, (640,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=3,
        per_device_train_batch_size=4,
    )
    callbacks = [LatestAveraging(last_k=20), *hooks.hf()]
    Trainer(model=NextWord(), args=args, train_dataset=data, callbacks=callbacks).train()
