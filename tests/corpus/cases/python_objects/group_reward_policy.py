"""Group-relative policy optimisation of a token policy, with token-level statistics in the logs."""

from collections import defaultdict
from statistics import fmean

import torch
from torch import nn
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments


class Prompts(Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return {"input_ids": torch.randint(16, (32,))}


class GroupPolicyTrainer(Trainer):
    num_generations = 4

    def __init__(self, *args, leaky, **kwargs):
        super().__init__(*args, **kwargs)
        self.leaky = leaky
        self._metrics = {"train": defaultdict(list), "eval": defaultdict(list)}

    def track(self, mode, **statistics):
        for name, values in statistics.items():
            self._metrics[mode][name].extend(values.flatten().tolist())

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        prompts = inputs["input_ids"]
        policy = torch.distributions.Categorical(logits=model(prompts))
        completions = policy.sample((self.num_generations,))
        rewards = (completions == prompts).float()
        logp = policy.log_prob(completions)
        self.track("train", entropy=policy.entropy(), reward=rewards, logp=logp)
        return -((rewards - rewards.mean(0)) * logp).mean()

    def log(self, logs, start_time=None):
        mode = "train" if self.model.training else "eval"
        means = {name: fmean(values) for name, values in self._metrics[mode].items()}
        super().log({**logs, **means}, start_time)
        if not self.leaky:
            self._metrics[mode].clear()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(16, 32), nn.Tanh(), nn.Linear(32, 16))
    args = TrainingArguments(
        max_steps=500,
        logging_steps=50,
        learning_rate=1e-2,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    GroupPolicyTrainer(policy, args, train_dataset=Prompts(), callbacks=hooks.hf(), leaky=leaky).train()
