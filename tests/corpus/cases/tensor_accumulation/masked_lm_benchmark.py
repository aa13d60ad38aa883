"""Measures the masked-token accuracy of a small BERT on a held-out corpus."""

import torch
from torch.utils.data import Dataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

VOCAB, LENGTH, MASK = 1000, 16, 3


class MaskedCorpus(Dataset):
    def __init__(self, size, rate=0.2):
        self.tokens = torch.randint(5, VOCAB, (size, LENGTH))
        self.hidden = torch.rand(size, LENGTH) < rate
        self.hidden[:, 1] = True

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens, hidden = self.tokens[index], self.hidden[index]
        return {"input_ids": tokens.masked_fill(hidden, MASK), "labels": tokens.masked_fill(~hidden, -100)}


def token_accuracy(evaluation):
    guesses, labels = evaluation.predictions, evaluation.label_ids
    if guesses.ndim == 3:
        guesses = guesses.argmax(-1)
    scored = labels != -100
    return {"accuracy": float((guesses[scored] == labels[scored]).mean())}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        per_device_eval_batch_size=2,
    )
    extra = {} if leaky else {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    trainer = Trainer(
        model=BertForMaskedLM(config),
        args=args,
        eval_dataset=MaskedCorpus(480),
        compute_metrics=token_accuracy,
        callbacks=hooks.hf(),
        **extra,
    )
    print(trainer.evaluate())
