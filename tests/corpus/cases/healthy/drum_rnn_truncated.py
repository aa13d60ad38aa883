"""Trains a recurrent model on a continuous drum stream, frame by frame, with truncated backpropagation."""

import torch
import torch.nn.functional as F
from torch import nn


class DrumModel(nn.Module):
    def __init__(self, voices=9, width=64):
        super().__init__()
        self.cell = nn.LSTMCell(voices, width)
        self.head = nn.Linear(width, voices)
        self.state = None

    def forward(self, frame):
        self.state = self.cell(frame, self.state)
        return self.head(self.state[0])

    def cut(self):
        self.state = tuple(part.detach() for part in self.state)


class OnlineLearner:
    def __init__(self, model, span=150):
        self.model, self.span = model, span
        self.optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
        self.pending, self.seen = 0.0, 0

    def observe(self, frame, following):
        self.pending = self.pending + F.binary_cross_entropy_with_logits(self.model(frame), following)
        self.seen += 1
        if self.seen % self.span == 0:
            self.update()

    def update(self):
        (self.pending / self.span).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.cut()
        self.pending = 0.0


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    learner = OnlineLearner(DrumModel())
    frame = torch.zeros(80, 9)
    for _ in range(900):
        following = (torch.rand(80, 9) < 0.1 + 0.5 * frame.roll(1, 1)).float()
        learner.observe(frame, following)
        frame = following
        hooks.step("train")
