"""Trains one small part-of-speech tagger for each treebank, each with its own output folder and log."""

import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

log = logging.getLogger("taggers")
log.setLevel(logging.INFO)
log.propagate = False


def add_file_handler(logger, path):
    handler = logging.FileHandler(path, mode="w", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    return handler


class Tagger(nn.Module):
    def __init__(self, words=200, tags=12):
        super().__init__()
        self.embed = nn.Embedding(words, 24)
        self.context = nn.Conv1d(24, tags, 3, padding=1)

    def forward(self, sentence):
        return self.context(self.embed(sentence).transpose(1, 2))


class TaggerTrainer:
    def __init__(self, model, corpus, hooks, leaky):
        self.model, self.corpus = model, corpus
        self.hooks, self.leaky = hooks, leaky

    def train(self, base_path, learning_rate=0.1):
        base_path.mkdir(parents=True, exist_ok=True)
        handler = add_file_handler(log, base_path / "training.log")
        log.info("training in %s, level %s", base_path, handler.level)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=learning_rate)
        for words, tags in self.corpus:
            loss = F.cross_entropy(self.model(words), tags)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            self.hooks.step("train")
        log.info("final loss %.4f", loss.item())
        if not self.leaky:
            log.removeHandler(handler)
            handler.close()
        return loss.item()


def load_treebank(batches=6):
    words = torch.randint(200, (batches, 8, 20))
    return list(zip(words, words % 12))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    scores = {}
    for name in (f"treebank_{number:03d}" for number in range(180)):
        trainer = TaggerTrainer(Tagger(), load_treebank(), hooks, leaky)
        scores[name] = trainer.train(Path(hooks.workdir, "taggers", name))
    print("best:", min(scores, key=scores.get))
