import torch
from nflows.flows.realnvp import SimpleRealNVP

torch.manual_seed(0)


def ring(count):
    angle = torch.rand(count) * 6.2832
    return torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(count, 2)


flow = SimpleRealNVP(features=2, hidden_features=16, num_layers=4, num_blocks_per_layer=1, batch_norm_between_layers=True)
optimizer = torch.optim.Adam(flow.parameters(), 2e-3)
for step in range(600):
    loss = -flow.log_prob(ring(256)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"negative log-likelihood {loss.item():.4f}")
