"""Fine-tunes a classifier and ends on the average of its most recent weights."""

from dataclasses import dataclass

import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments


@dataclass
class AveragingConfig:
    every: int = 6
    span_steps: int = 240

    @property
    def count(self):
        return self.span_steps // self.every


def snapshot(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


class LatestAverage(TrainerCallback):
    def __init__(self, config):
        self.config, self.checkpoints = config, []

    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step % self.config.every == 0:
            self.checkpoints = [*self.checkpoints, snapshot(model)][-self.config.count :]

    def on_train_end(self, args, state, control, model=None, **kwargs):
        total = len(self.checkpoints)
        model.load_state_dict({name: sum(c[name] for c in self.checkpoints) / total for name in self.checkpoints[0]})


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=3000,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
    )
    data = StackDataset(input_ids=torch.randint(3000, (360, 12)), labels=torch.randint(2, (360,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=4,
        per_device_train_batch_size=4,
    )
    callbacks = [LatestAverage(AveragingConfig()), *hooks.hf()]
    Trainer(model=BertForSequenceClassification(config), args=args, train_dataset=data, callbacks=callbacks).train()
