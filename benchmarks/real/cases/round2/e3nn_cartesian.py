import sys

import torch
from e3nn.io import CartesianTensor
from torch import nn

torch.manual_seed(0)
stress = CartesianTensor("ij=ji")
products = stress.reduced_tensor_products() if "--reuse" in sys.argv else None
model = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, stress.dim))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
inputs = torch.randn(256, 3)
truth = inputs[:, :, None] * inputs[:, None, :]
targets = stress.from_cartesian(truth, rtp=products)
for step in range(180):
    loss = nn.functional.mse_loss(model(inputs[:192]), targets[:192])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 3 == 2:
        with torch.no_grad():
            error = (stress.to_cartesian(model(inputs[192:]), rtp=products) - truth[192:]).abs().mean().item()
print(f"loss {loss.item():.4f} validation error {error:.4f}")
