"""Character LSTM trained with truncated BPTT: the graph spans 25 chunks, then the state is detached."""

import torch
import torch.nn.functional as F
from torch import nn


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(64, 32), nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 64)

    def forward(self, tokens, state):
        out, state = self.lstm(self.embed(tokens), state)
        return self.head(out), state


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    text = torch.randint(64, (16, 300 * 8 + 1))
    model = CharModel()
    opt = torch.optim.Adam(model.parameters())
    for _ in range(4):
        state, loss = None, 0
        for i in range(300):
            chunk = text[:, i * 8 : i * 8 + 9]
            logits, state = model(chunk[:, :-1], state)
            loss = loss + F.cross_entropy(logits.flatten(0, 1), chunk[:, 1:].flatten())
            if (i + 1) % 25 == 0:
                opt.zero_grad()
                loss.backward()
                opt.step()
                state, loss = tuple(s.detach() for s in state), 0
            hooks.step()
        hooks.epoch_end()
