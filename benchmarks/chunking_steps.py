"""What a training loop pays for calling `chunked_backward` at each step, beside the hand-written loop.

    python benchmarks/chunking_steps.py [--steps 400]

The two take turns in one thread. Times are CPU time, added up over all steps, the checked ones included.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn

from leakcb import chunked_backward

CHUNKS = 4


def classifier(rows):
    """An MLP, with a tenth of the labels ignored."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    x, y = torch.randn(rows, 64), torch.randint(10, (rows,)).masked_fill(torch.rand(rows) < 0.1, -100)

    def by_hand():
        count = (y != -100).sum()
        for features, labels in zip(x.chunk(CHUNKS), y.chunk(CHUNKS), strict=True):
            (F.cross_entropy(model(features), labels, reduction="sum") / count).backward()

    return by_hand, lambda: chunked_backward(lambda x, y: F.cross_entropy(model(x), y), x, y, chunk_size=rows // CHUNKS)


def language_model(width):
    """A GPT-2 of two layers, on 16 padded sequences of 32 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=width, n_head=2, vocab_size=500, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config), torch.randint(500, (16, 32))
    labels = tokens.masked_fill(torch.arange(32) >= torch.randint(4, 32, (16, 1)), -100)

    def by_hand():
        count = (labels[:, 1:] != -100).sum()
        for ids, targets in zip(tokens.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True):
            model(ids, labels=targets, num_items_in_batch=count).loss.backward()

    return by_hand, lambda: chunked_backward(
        lambda ids, targets: model(ids, labels=targets).loss, tokens, labels, chunk_size=16 // CHUNKS
    )


JOBS = {
    "MLP, 256 rows": lambda: classifier(256),
    "MLP, 1,024 rows": lambda: classifier(1024),
    "MLP, 4,096 rows": lambda: classifier(4096),
    "GPT-2, width 64": lambda: language_model(64),
    "GPT-2, width 256": lambda: language_model(256),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{'job':20}{'loop, ms a step':>18}{'added, ms':>12}{'ratio':>8}")
    for name, make in JOBS.items():
        ways, seconds = make(), [0.0, 0.0]
        ways[0]()  # pages in the kernels' code
        for _ in range(steps):
            for index, way in enumerate(ways):
                started = time.thread_time()
                way()
                seconds[index] += time.thread_time() - started
        loop, helper = (each * 1000 / steps for each in seconds)
        print(f"{name:20}{loop:18.1f}{helper - loop:12.2f}{helper / loop:8.2f}", flush=True)


if __name__ == "__main__":
    main()
