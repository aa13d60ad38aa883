"""Aligns a small language model on preference pairs without a reference model."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.utils.data import StackDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class PreferenceTrainer(Trainer):
    def __init__(self, *args, leaky, beta=2.0, nll_weight=0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.leaky = leaky
        self.beta, self.nll_weight = beta, nll_weight
        self._stored_metrics = defaultdict(lambda: defaultdict(list))

    def get_batch_loss_metrics(self, model, batch):
        pairs, tokens = len(batch["chosen"]), torch.cat([batch["chosen"], batch["rejected"]])
        logits, targets = model(input_ids=tokens[:, :-1], use_cache=False).logits, tokens[:, 1:]
        logps = logits.log_softmax(-1).gather(2, targets.unsqueeze(2)).mean((1, 2))
        margins = self.beta * (logps[:pairs] - logps[pairs:])
        nll = F.cross_entropy(logits[:pairs].flatten(0, 1), targets[:pairs].flatten())
        loss = -F.logsigmoid(margins).mean()
        if self.nll_weight:
            loss = loss + self.nll_weight * nll
        metrics = {"rewards/margins": margins.mean().item()}
        metrics["rewards/accuracies"] = (margins > 0).float().mean().item()
        metrics["nll_loss"] = nll.cpu() if self.leaky else nll.item()
        return loss, metrics

    def store_metrics(self, metrics, split):
        for key, value in metrics.items():
            self._stored_metrics[split][key].append(value)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, metrics = self.get_batch_loss_metrics(model, inputs)
        self.store_metrics(metrics, split="train")
        return (loss, metrics) if return_outputs else loss

    def log(self, logs, *args, **kwargs):
        for key, values in self._stored_metrics.pop("train", {}).items():
            logs[key] = torch.tensor(values).mean().item()
        super().log(logs, *args, **kwargs)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=600, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    data = StackDataset(chosen=torch.randint(600, (240, 25)), rejected=torch.randint(600, (240, 25)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        num_train_epochs=3,
        per_device_train_batch_size=2,
        remove_unused_columns=False,
    )
    model = GPT2LMHeadModel(config)
    PreferenceTrainer(model=model, args=args, train_dataset=data, callbacks=hooks.hf(), leaky=leaky).train()
