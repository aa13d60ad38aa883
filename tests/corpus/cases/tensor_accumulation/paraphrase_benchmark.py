"""Scores a distilled sentence-pair classifier on a paraphrase benchmark."""

import torch
from torch.utils.data import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class QuestionPairs(Dataset):
    def __init__(self, count, length=48):
        self.count, self.length = count, length

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return {"input_ids": torch.randint(300, (self.length,), generator=generator), "labels": index % 2}


def student_config():
    return BertConfig(
        vocab_size=300,
        hidden_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        output_hidden_states=True,
    )


def compute_metrics(result):
    logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    guesses = logits.argmax(-1)
    hits = (guesses & result.label_ids).sum()
    return {
        "accuracy": float((guesses == result.label_ids).mean()),
        "f1": float(2 * hits / (guesses.sum() + result.label_ids.sum())),
    }


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = BertForSequenceClassification(student_config())
    args = TrainingArguments(
        per_device_eval_batch_size=4,
        eval_accumulation_steps=1,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(model, args, compute_metrics=compute_metrics, callbacks=hooks.hf())
    ignored = None if leaky else ["hidden_states"]
    print(trainer.evaluate(QuestionPairs(880), ignore_keys=ignored))
