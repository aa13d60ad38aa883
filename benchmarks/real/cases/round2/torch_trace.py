import sys

import torch
from torch import nn

torch.manual_seed(0)
learner = nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())], nn.Linear(32, 4))
optimizer = torch.optim.Adam(learner.parameters(), 3e-3)
probe = torch.randn(64, 32)

for step in range(200):
    x = torch.randn(64, 32)
    loss = nn.functional.cross_entropy(learner(x), x[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 0 or "--once" not in sys.argv:
        actor = torch.jit.trace(learner, probe, check_trace=False)
    with torch.no_grad():
        accuracy = (actor(probe).argmax(1) == probe[:, :4].argmax(1)).float().mean().item()
print(f"loss {loss.item():.4f} accuracy {accuracy:.4f}")
