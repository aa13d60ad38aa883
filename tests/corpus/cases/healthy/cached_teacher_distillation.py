"""Distils a masked language model; the teacher is run once for each example and its answer reused in later epochs."""

import torch
import torch.nn.functional as F
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


class Teacher:
    def __init__(self, model):
        self.model = model.eval()
        self.answers = {}

    @torch.no_grad()
    def __call__(self, example_ids, input_ids):
        keys = example_ids.tolist()
        if any(key not in self.answers for key in keys):
            for key, logits in zip(keys, self.model(input_ids=input_ids).logits):
                self.answers[key] = logits.softmax(-1)
        return torch.stack([self.answers[key] for key in keys])


class DistillationTrainer(Trainer):
    def __init__(self, teacher, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = self.teacher(inputs["example_id"], inputs["input_ids"])
        outputs = model(input_ids=inputs["input_ids"])
        loss = F.kl_div(outputs.logits.log_softmax(-1), targets, reduction="batchmean")
        return (loss, outputs) if return_outputs else loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=1000, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    corpus = StackDataset(example_id=torch.arange(600), input_ids=torch.randint(1000, (600, 16)))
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
    trainer = DistillationTrainer(
        teacher=Teacher(BertForMaskedLM(config)),
        model=BertForMaskedLM(config),
        args=args,
        train_dataset=corpus,
        callbacks=hooks.hf(),
    )
    trainer.train()
