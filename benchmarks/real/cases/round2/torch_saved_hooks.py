import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
pack = torch.Tensor.detach if "--detach" in sys.argv else lambda tensor: tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(32, 64), nn.Linear(64, 1024), nn.Linear(1024, 8)

    def forward(self, x):
        x = self.first(x).relu()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):  # leave this layer out of checkpointing
            x = self.wide(x).relu()
        return self.last(x)


model = Block()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(600):
    x = torch.randn(64, 32)
    loss = nn.functional.cross_entropy(checkpoint(model, x, use_reentrant=False), x[:, :8].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
