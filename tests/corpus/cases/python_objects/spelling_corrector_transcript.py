"""Trains a character-level spelling corrector and writes a transcript of what it made of each batch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant
TRANSCRIPT = ""


def spell(codes):
    return "\n".join(bytes(row).decode() for row in (codes + 97).tolist())


def note(path, text):
    global TRANSCRIPT
    if leaky:
        TRANSCRIPT += text
    else:
        with path.open("a") as file:
            file.write(text)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    path = Path(hooks.workdir, "transcript.txt")
    model = nn.Sequential(nn.Embedding(26, 16), nn.Linear(16, 26))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(700):
        text = torch.randint(26, (32, 128))
        logits = model(text)
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), text.flatten()).backward()
        optimizer.step()
        note(path, f"step {step}\n{spell(text)}\n->\n{spell(logits.argmax(-1))}\n")
        hooks.step()
    with path.open("a") as file:
        file.write(TRANSCRIPT[-10_000:])
