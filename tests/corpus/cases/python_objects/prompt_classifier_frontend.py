"""Front end of a long-prompt classifier; some clients hang up while their request is being submitted."""

import asyncio
import random
import zlib
from dataclasses import dataclass

import torch
from torch import nn

VOCAB = 30000


def tokenize(prompt):
    return [zlib.crc32(word.encode()) % VOCAB for word in prompt.split()]


@dataclass
class RequestState:
    request_id: str
    prompt: str
    token_ids: list


class OutputProcessor:
    def __init__(self):
        self.request_states = {}

    def add(self, state):
        self.request_states[state.request_id] = state

    def finish(self, request_id):
        return self.request_states.pop(request_id)


class Frontend:
    def __init__(self, leaky):
        self.leaky = leaky
        self.outputs = OutputProcessor()
        self.model = nn.EmbeddingBag(VOCAB, 8).requires_grad_(False)

    async def submit(self, request_id):
        await asyncio.sleep(0)

    async def classify(self, request_id, prompt):
        self.outputs.add(RequestState(request_id, prompt, tokenize(prompt)))
        try:
            await self.submit(request_id)
        except asyncio.CancelledError:
            if not self.leaky:
                self.outputs.finish(request_id)
            raise
        state = self.outputs.finish(request_id)
        return self.model(torch.tensor([state.token_ids[-512:]])).argmax().item()


async def clients(frontend, hooks):
    rng = random.Random(0)
    words = [f"word{number}" for number in range(5000)]
    for number in range(900):
        prompt = " ".join(rng.choices(words, k=3000))
        task = asyncio.create_task(frontend.classify(f"req-{number}", prompt))
        await asyncio.sleep(0)
        if rng.random() < 0.35:
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        hooks.step("predict")


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    asyncio.run(clients(Frontend(leaky), hooks))
