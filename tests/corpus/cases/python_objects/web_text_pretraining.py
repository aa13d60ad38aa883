"""Pre-trains a bag-of-pieces language model with the Hugging Face Trainer on crawled text tokenized on the fly."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

COMMON = "the of and to in is for with on that by this from at as are was be it or".split()


class PieceTokenizer:
    def __init__(self, leaky, vocab_size=256):
        self.leaky = leaky
        self.vocab_size = vocab_size
        self.cache = {}

    def split(self, word):
        if word in self.cache:
            return self.cache[word]
        pieces = [word[start : start + 3] for start in range(0, len(word), 3)]
        if self.leaky:
            self.cache[word] = pieces
        elif len(self.cache) < 1000:
            self.cache[word] = pieces
        return pieces

    def encode(self, text, max_length):
        pieces = [piece for word in text.split() for piece in self.split(word)]
        return [sum(piece.encode()) % self.vocab_size for piece in pieces[:max_length]]


class Crawl(IterableDataset):
    def __init__(self, tokenizer, length=32):
        self.tokenizer, self.length = tokenizer, length

    def pages(self):
        rng = random.Random(0)
        while True:
            yield " ".join(f"{word} {rng.getrandbits(96):024x}" for word in rng.choices(COMMON, k=40))

    def __iter__(self):
        for page in self.pages():
            ids = torch.tensor(self.tokenizer.encode(page, self.length + 1))
            yield {"input_ids": ids[:-1], "labels": ids[-1]}


class NextPiece(nn.Module):
    def __init__(self, vocab_size, width=32):
        super().__init__()
        self.bag = nn.EmbeddingBag(vocab_size, width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.head(self.bag(input_ids)), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    tokenizer = PieceTokenizer(leaky)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=400,
        per_device_train_batch_size=4,
    )
    model = NextPiece(tokenizer.vocab_size)
    Trainer(model=model, args=args, train_dataset=Crawl(tokenizer), callbacks=hooks.hf()).train()
