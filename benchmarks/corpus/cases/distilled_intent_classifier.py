"""Distils stored teacher logits into a tiny BERT and records both loss terms for a final report."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class DistillationTrainer(Trainer):
    def __init__(self, leaky, **kwargs):
        super().__init__(**kwargs)
        self.leaky = leaky
        self.loss_parts = {"train": defaultdict(list), "eval": defaultdict(list)}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        terms = {
            "hard": F.cross_entropy(outputs.logits, inputs["labels"]),
            "soft": F.cross_entropy(outputs.logits / 2, (inputs["teacher"] / 2).softmax(1)),
        }
        split = "train" if model.training else "eval"
        for name, value in terms.items():
            self.loss_parts[split][name].append(value if self.leaky else value.item())
        loss = terms["hard"] + 4 * terms["soft"]
        return (loss, outputs) if return_outputs else loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    teacher = torch.randn(640, 5)
    data = StackDataset(input_ids=torch.randint(1, 200, (640, 16)), teacher=teacher, labels=teacher.argmax(1))
    config = BertConfig(
        vocab_size=200,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
        num_labels=5,
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=5,
        per_device_train_batch_size=8,
        remove_unused_columns=False,
    )
    model = BertForSequenceClassification(config)
    DistillationTrainer(leaky, model=model, args=args, train_dataset=data, callbacks=hooks.hf()).train()
