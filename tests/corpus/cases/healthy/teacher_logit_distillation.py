"""Distils a masked language model, asking the teacher about each example only once."""

import torch
import torch.nn.functional as F
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


def tiny_bert(width):
    return BertForMaskedLM(
        BertConfig(
            vocab_size=800,
            hidden_size=width,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=64,
        )
    )


class Teacher:
    def __init__(self, model):
        self.model, self.answers = model.eval(), {}

    @torch.no_grad()
    def __call__(self, ids, tokens):
        missing = [row for row, key in enumerate(ids) if key not in self.answers]
        if missing:
            logits = self.model(input_ids=tokens[missing]).logits
            self.answers.update((ids[row], value.clone()) for row, value in zip(missing, logits))
        return torch.stack([self.answers[key] for key in ids])


class DistillationTrainer(Trainer):
    def __init__(self, teacher, temperature=2.0, **kwargs):
        super().__init__(**kwargs)
        self.teacher, self.temperature = teacher, temperature

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = self.teacher(inputs["example_id"].tolist(), inputs["input_ids"]) / self.temperature
        outputs = model(input_ids=inputs["input_ids"])
        predicted = (outputs.logits / self.temperature).log_softmax(-1)
        loss = F.kl_div(predicted, targets.softmax(-1), reduction="batchmean")
        return (loss, outputs) if return_outputs else loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(example_id=torch.arange(560), input_ids=torch.randint(800, (560, 16)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        remove_unused_columns=False,
    )
    teacher = Teacher(tiny_bert(48))
    DistillationTrainer(teacher, model=tiny_bert(16), args=args, train_dataset=data, callbacks=hooks.hf()).train()
