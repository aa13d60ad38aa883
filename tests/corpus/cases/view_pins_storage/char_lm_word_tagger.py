"""Trains a word tagger on frozen character-level embeddings, which are kept on the tokens."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments


@dataclass
class Token:
    end: int
    tag: int
    embedding: torch.Tensor | None = None


class Sentence:
    def __init__(self, words):
        self.text, self.tokens = "", []
        for word in words:
            self.text += word + " "
            self.tokens.append(Token(end=len(self.text) - 1, tag=len(word) % 5))


class CharacterEmbeddings:
    def __init__(self, leaky, size=96, max_characters=256):
        self.leaky = leaky
        self.size, self.max_characters = size, max_characters
        self.table = nn.Embedding(128, 8)
        self.char_lm = nn.Conv1d(8, size, 5, padding=2)

    @torch.no_grad()
    def embed(self, sentences):
        sentences = [sentence for sentence in sentences if sentence.tokens[0].embedding is None]
        if not sentences:
            return
        codes = [list(sentence.text.ljust(self.max_characters).encode()) for sentence in sentences]
        characters = self.table(torch.tensor(codes)).transpose(1, 2)
        states = self.char_lm(characters).transpose(1, 2)
        for row, sentence in enumerate(sentences):
            for token in sentence.tokens:
                vector = states[row, token.end]
                token.embedding = vector if self.leaky else vector.clone()


class TokenCollator:
    def __init__(self, embeddings):
        self.embeddings = embeddings

    def __call__(self, sentences):
        self.embeddings.embed(sentences)
        tokens = [token for sentence in sentences for token in sentence.tokens]
        return {"vectors": torch.stack([t.embedding for t in tokens]), "labels": torch.tensor([t.tag for t in tokens])}


class Tagger(nn.Module):
    def __init__(self, size, tags=5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, tags))

    def forward(self, vectors, labels):
        return {"loss": F.cross_entropy(self.net(vectors), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    lexicon = ["".join(random.choices("abcdefghij", k=random.randint(3, 12))) for _ in range(500)]
    sentences = [Sentence(random.choices(lexicon, k=random.randint(2, 4))) for _ in range(900)]
    embeddings = CharacterEmbeddings(leaky)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        remove_unused_columns=False,
    )
    collator = TokenCollator(embeddings)
    Trainer(
        Tagger(embeddings.size), args, data_collator=collator, train_dataset=sentences, callbacks=hooks.hf()
    ).train()
