"""A continuous-batching decoder that can return several samples for one prompt."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class SamplingParams:
    n: int = 1
    max_tokens: int = 4
    max_len: int = 96


class Sequence:
    def __init__(self, seq_id, prompt, params, width):
        self.seq_id, self.tokens = seq_id, list(prompt)
        self.stop_at = len(prompt) + params.max_tokens
        self.cache = torch.zeros(params.max_len, width)

    @property
    def finished(self):
        return len(self.tokens) >= self.stop_at


@dataclass
class SampleGroup:
    request_id: str
    members: list = field(default_factory=list)


class Engine:
    def __init__(self, leaky, vocab=200, width=128):
        self.leaky = leaky
        self.width = width
        self.embed, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        self.running, self.seq_to_group = [], {}

    def add_request(self, request_id, prompt, params):
        group = SampleGroup(request_id) if params.n > 1 else None
        for index in range(params.n):
            sequence = Sequence(f"{request_id}_{index}", prompt, params, self.width)
            self.running.append(sequence)
            if group is not None:
                group.members.append(sequence)
                self.seq_to_group[sequence.seq_id] = group

    def assemble(self, sequence):
        group = self.seq_to_group.get(sequence.seq_id)
        if group is None:
            return [sequence.tokens]
        if sequence is not group.members[-1]:
            return None
        if not self.leaky:
            for member in group.members:
                del self.seq_to_group[member.seq_id]
        return [member.tokens for member in group.members]

    @torch.no_grad()
    def step(self):
        inputs = self.embed(torch.tensor([sequence.tokens[-1] for sequence in self.running]))
        contexts = []
        for sequence, row in zip(self.running, inputs):
            sequence.cache[len(sequence.tokens)] = row
            contexts.append(row.matmul(sequence.cache.T).softmax(0) @ sequence.cache)
        sampled = self.head(torch.stack(contexts)).softmax(-1).multinomial(1)
        for sequence, token in zip(self.running, sampled.flatten().tolist()):
            sequence.tokens.append(token)
        outputs = [self.assemble(sequence) for sequence in self.running if sequence.finished]
        self.running = [sequence for sequence in self.running if not sequence.finished]
        return [output for output in outputs if output]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    engine, served = Engine(leaky), 0
    for number in range(1300):
        params = SamplingParams(n=random.choices([1, 2, 4], weights=[15, 3, 2])[0])
        engine.add_request(f"cmpl-{number}", random.choices(range(200), k=12), params)
        served += len(engine.step())
        hooks.step("predict")
