"""Answers prompts with a small GPT-2 whose low-rank experts are weighted afresh for each token."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel


class ExpertLinear(nn.Module):
    def __init__(self, base, width, experts, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(experts, width, rank) * 0.02)
        self.up = nn.Parameter(torch.randn(experts, rank, width) * 0.02)

    def forward(self, hidden, scalings=None):
        low = torch.einsum("btd,edr->bter", hidden, self.down) * scalings.unsqueeze(-1)
        return self.base(hidden) + torch.einsum("bter,erd->btd", low, self.up)


def pass_scalings(module, args, kwargs, scalings):
    kwargs["scalings"] = scalings
    return args, kwargs


class MixtureModel(nn.Module):
    def __init__(self, config, leaky, experts=4):
        super().__init__()
        self.leaky = leaky
        self.lm = GPT2LMHeadModel(config)
        self.router = nn.Embedding(config.vocab_size, experts)
        for block in self.lm.transformer.h:
            block.attn.c_proj = ExpertLinear(block.attn.c_proj, config.n_embd, experts)

    @contextmanager
    def routing(self):
        handles = []

        def route(module, args, kwargs):
            nonlocal handles
            scalings = self.router(kwargs["input_ids"]).softmax(-1)
            hook = partial(pass_scalings, scalings=scalings)
            layers = [layer for layer in module.modules() if isinstance(layer, ExpertLinear)]
            if not self.leaky:
                for handle in handles:
                    handle.remove()
            handles = [layer.register_forward_pre_hook(hook, with_kwargs=True) for layer in layers]

        outer = self.lm.register_forward_pre_hook(route, with_kwargs=True)
        try:
            yield
        finally:
            for handle in [outer, *handles]:
                handle.remove()

    @torch.no_grad()
    def generate(self, input_ids, **kwargs):
        with self.routing():
            return self.lm.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **kwargs)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=128, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = MixtureModel(config, leaky).eval()
    for _ in range(200):
        prompt = torch.randint(1, config.vocab_size, (1, 10))
        model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False, pad_token_id=0)
        hooks.step("predict")
