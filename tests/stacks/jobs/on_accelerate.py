import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(64, 512)
loader = torch.utils.data.DataLoader(torch.randn(64 * 40, 64), batch_size=64)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
kept = []
for _ in range(8):
    for batch in loader:
        with accelerator.accumulate(model):
            output = model(batch)
            accelerator.backward(output.square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if "leak" in sys.argv:
            kept.append(output.detach())
