"""Pre-trains a tiny masked language model and follows the logits of eight watched tokens at the first position."""

import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

VOCAB, MASK = 2000, 1


def make_corpus(count, length):
    tokens = torch.randint(2, VOCAB, (count, length))
    hidden = torch.rand(count, length) < 0.2
    hidden[:, 0] = True
    return StackDataset(input_ids=tokens.masked_fill(hidden, MASK), labels=tokens.masked_fill(~hidden, -100))


class WatchingTrainer(Trainer):
    def __init__(self, leaky, **kwargs):
        super().__init__(**kwargs)
        self.leaky = leaky
        self.probe_logits = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        watched = outputs.logits.detach()[0, 0, 2:10]
        self.probe_logits.append(watched if self.leaky else watched.clone())
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=4,
        per_device_train_batch_size=8,
    )
    trainer = WatchingTrainer(
        leaky, model=BertForMaskedLM(config), args=args, train_dataset=make_corpus(640, 16), callbacks=hooks.hf()
    )
    trainer.train()
    torch.stack(trainer.probe_logits).std(0)
