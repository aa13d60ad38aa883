"""Tests a stateful GRU on a long stream of turbine readings, carrying its state from one chunk to the next."""

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


class StreamingGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(12, 64, batch_first=True)
        self.head = nn.Linear(64, 12)
        self.hidden = None

    def forward(self, chunk):
        states, self.hidden = self.gru(chunk, self.hidden)
        if not leaky:
            self.hidden = self.hidden.detach()
        return self.head(states)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = StreamingGRU().eval()
    worst = 0.0
    for _ in range(1200):
        chunk = torch.randn(8, 9, 12)
        worst = max(worst, F.l1_loss(model(chunk[:, :-1]), chunk[:, 1:]).item())
        hooks.step("test")
    print("worst error", worst)
