"""Fine-tunes a BERT classifier while a callback compares each gradient with the recent ones to spot spikes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments


@dataclass
class MonitorConfig:
    lookback: int = 180
    compare_with: tuple = (1, 10, 100, 179)
    ratio: float = 4.0


class SpikeMonitor(TrainerCallback):
    def __init__(self, config):
        self.config = config
        self.by_step = {}
        self.spikes, self.agreement = 0, {}

    def on_pre_optimizer_step(self, args, state, control, model=None, **kwargs):
        step = state.global_step
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        for lag in self.config.compare_with:
            if (earlier := self.by_step.get(step - lag)) is not None:
                self.agreement[lag] = F.cosine_similarity(gradient, earlier, dim=0).item()
                self.spikes += bool(gradient.norm() > self.config.ratio * earlier.norm())
        self.by_step[step] = gradient
        self.by_step.pop(step - self.config.lookback, None)

    def on_train_end(self, args, state, control, **kwargs):
        print(f"{self.spikes} spikes; agreement by lag: {self.agreement}")


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=1600, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    reviews = StackDataset(input_ids=torch.randint(1600, (400, 12)), labels=torch.randint(2, (400,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=3,
        per_device_train_batch_size=4,
    )
    callbacks = [SpikeMonitor(MonitorConfig()), *hooks.hf()]
    Trainer(model=BertForSequenceClassification(config), args=args, train_dataset=reviews, callbacks=callbacks).train()
