"""The front end of an image service: jobs go to an executor, and clients collect the result or hang up first."""

import random
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class GenerationOutput:
    request_id: str
    image: torch.Tensor


class Executor:
    def __init__(self):
        self.decoder = nn.Sequential(nn.Conv2d(4, 192, 3, padding=1), nn.PixelShuffle(8), nn.Tanh()).eval()
        self.waiting = deque()
        self._deliveries: dict[str, Future] = {}

    def submit(self, request_id, seed):
        self._deliveries[request_id] = Future()
        self.waiting.append((request_id, seed))

    @torch.inference_mode()
    def pump(self):
        request_id, seed = self.waiting.popleft()
        latent = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(seed))
        output = GenerationOutput(request_id, self.decoder(latent))
        if delivery := self._deliveries.get(request_id):
            delivery.set_result(output)

    def claim(self, request_id):
        return self._deliveries.pop(request_id).result()

    def forget(self, request_id):
        self._deliveries.pop(request_id, None)


class Frontend:
    def __init__(self, executor, leaky):
        self.executor, self.leaky = executor, leaky
        self.active = set()

    def abort(self, request_id):
        self.active.discard(request_id)
        if not self.leaky:
            self.executor.forget(request_id)

    def generate(self, request_id, seed, connected):
        self.active.add(request_id)
        self.executor.submit(request_id, seed)
        self.executor.pump()
        if not connected():
            self.abort(request_id)
            return b""
        image = self.executor.claim(request_id).image
        self.active.discard(request_id)
        return ((image + 1) * 127.5).byte().numpy().tobytes()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    network = random.Random(0)
    frontend = Frontend(Executor(), leaky)
    sent = 0
    for number in range(1600):
        sent += len(frontend.generate(f"img-{number}", number, connected=lambda: network.random() > 0.15))
        hooks.step("predict")
    print(f"sent {sent} bytes")
