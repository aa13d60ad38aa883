import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(512, 256)
labels = features[:, :4].argmax(1)
accelerator = Accelerator(cpu=True)


def fit(rate):
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    loader = DataLoader(TensorDataset(features[:384], labels[:384]), batch_size=32, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return (model(features[384:]).argmax(1) == labels[384:]).float().mean().item()


scores = []
for rate in torch.logspace(-4, -2, 30).tolist():
    scores.append(fit(rate))
    if "--free" in sys.argv:
        accelerator.free_memory()
print(f"best accuracy {max(scores):.4f} mean {sum(scores) / len(scores):.4f}")
