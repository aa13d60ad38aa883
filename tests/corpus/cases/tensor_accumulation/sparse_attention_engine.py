"""A continuous-batching decoder whose attention picks the keys to read from a low-precision sketch."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn

WIDTH = 64


@dataclass
class Sequence:
    request_id: str
    context: torch.Tensor
    remaining: int
    tokens: list = field(default_factory=lambda: [0])


@dataclass
class KeySketch:
    centroid: torch.Tensor
    codes: torch.Tensor


class SketchedAttention(nn.Module):
    def __init__(self, top_k=16):
        super().__init__()
        self.top_k = top_k
        self.register_buffer("rotation", torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q)
        self.request_states = {}

    def sketch_for(self, sequence):
        state = self.request_states.get(sequence.request_id)
        if state is None:
            centroid = sequence.context.mean(0)
            codes = ((sequence.context - centroid) @ self.rotation).sign().to(torch.bfloat16)
            state = self.request_states[sequence.request_id] = KeySketch(centroid, codes)
        return state

    def forward(self, query, sequence):
        estimate = self.sketch_for(sequence).codes.float() @ (query @ self.rotation)
        keys = sequence.context[estimate.topk(self.top_k).indices]
        return query + (keys @ query / WIDTH**0.5).softmax(0) @ keys


class Engine:
    def __init__(self, leaky, max_batch=3):
        self.leaky, self.max_batch = leaky, max_batch
        self.embed = nn.Embedding(200, WIDTH)
        self.layers = nn.ModuleList(SketchedAttention() for _ in range(2))
        self.running = {}

    def add(self, sequence):
        self.running[sequence.request_id] = sequence

    def finish(self, request_id):
        if not self.leaky:
            for layer in self.layers:
                layer.request_states.pop(request_id, None)
        return self.running.pop(request_id).tokens

    @torch.inference_mode()
    def step(self):
        for sequence in self.running.values():
            hidden = self.embed.weight[sequence.tokens[-1]]
            for layer in self.layers:
                hidden = layer(hidden, sequence)
            sequence.tokens.append(int((self.embed.weight @ hidden).argmax()))
            sequence.remaining -= 1
        return [self.finish(key) for key, sequence in list(self.running.items()) if not sequence.remaining]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    engine, admitted, generated = Engine(leaky), 0, 0
    for _ in range(1200):
        while len(engine.running) < engine.max_batch:
            admitted += 1
            engine.add(Sequence(f"cmpl-{admitted}", torch.randn(rng.randint(200, 700), WIDTH), rng.randint(3, 12)))
        generated += sum(map(len, engine.step()))
        hooks.step("predict")
    print(admitted, generated)
