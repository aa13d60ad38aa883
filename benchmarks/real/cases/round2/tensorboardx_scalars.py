import sys
import tempfile

import torch
from tensorboardX import SummaryWriter
from torch import nn

torch.manual_seed(0)
x = torch.randn(768, 64)
y = x[:, :4].argmax(1)

with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
    scores = []
    for trial, decay in enumerate(torch.logspace(-5, -1, 40).tolist()):
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=decay)
        for step in range(20):
            loss = nn.functional.cross_entropy(model(x[:512]), y[:512])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                losses = {"train": loss.item(), "valid": nn.functional.cross_entropy(model(x[512:]), y[512:]).item()}
            if "--one-file" in sys.argv:
                for name, value in losses.items():
                    writer.add_scalar(f"trial{trial}/{name}", value, step)
            else:
                writer.add_scalars(f"trial{trial}", losses, step)
        scores.append(losses["valid"])
print(f"best validation loss {min(scores):.4f}")
