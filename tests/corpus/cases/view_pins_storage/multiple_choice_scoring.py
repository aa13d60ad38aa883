"""Scores a small causal language model on a multiple-choice benchmark from its next-token logits."""

from typing import NamedTuple

import torch
from transformers import GPT2Config, GPT2LMHeadModel

FIRST_LETTER, CHOICES = 65, 4


class Answer(NamedTuple):
    subject: int
    gold: int
    letter_logits: torch.Tensor | list


class Benchmark:
    def __init__(self, questions, vocab_size):
        self.questions, self.vocab_size = questions, vocab_size

    def __iter__(self):
        for index in range(self.questions):
            length = int(torch.randint(20, 44, ()))
            yield index % 7, torch.randint(self.vocab_size, (1, length)), int(torch.randint(CHOICES, ()))


class Harness:
    def __init__(self, model, leaky):
        self.model, self.leaky = model.eval(), leaky
        self.answers = []

    @torch.no_grad()
    def next_token_logits(self, prompt, start, stop):
        outputs = self.model(input_ids=prompt, use_cache=False)
        if self.leaky:
            return outputs.logits.clone()[0, -1, start:stop].float()
        else:
            return outputs.logits[0, -1, start:stop].tolist()

    def ask(self, subject, prompt, gold):
        letters = self.next_token_logits(prompt, FIRST_LETTER, FIRST_LETTER + CHOICES)
        self.answers.append(Answer(subject, gold, letters))

    def summary(self):
        logits = torch.stack([torch.as_tensor(answer.letter_logits) for answer in self.answers])
        gold = torch.tensor([answer.gold for answer in self.answers])
        debiased = logits - logits.mean(0)
        return {"accuracy": (debiased.argmax(1) == gold).float().mean().item()}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=800, n_positions=48, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    harness = Harness(GPT2LMHeadModel(config), leaky)
    for subject, prompt, gold in Benchmark(700, config.vocab_size):
        harness.ask(subject, prompt, gold)
        hooks.step("test")
    print(harness.summary())
