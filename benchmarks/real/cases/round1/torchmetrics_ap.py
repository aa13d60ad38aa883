import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AveragePrecision

torch.manual_seed(0)
x = torch.randn(5120, 32)
tags = (x @ torch.randn(32, 64) > 2).long()
loader = DataLoader(TensorDataset(x, tags), batch_size=256, shuffle=True)
model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
precision = AveragePrecision(task="multilabel", num_labels=64, average="micro")
for epoch in range(24):
    total = 0.0
    for features, wanted in loader:
        logits = model(features)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, wanted.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += precision(logits.detach().sigmoid(), wanted).item()
    if "--reset" in sys.argv:
        precision.reset()
print(f"loss {loss.item():.5f} average precision {total / len(loader):.5f}")
