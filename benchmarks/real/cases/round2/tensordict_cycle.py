import torch
from tensordict import TensorDict
from torch import nn

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 1024), nn.ReLU())
        self.head = nn.Linear(1024, 4)

    def forward(self, batch):
        batch["hidden"] = self.encoder(batch["observation"])
        batch["logits"] = self.head(batch["hidden"])
        return batch


policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
for step in range(600):
    batch = policy(TensorDict({"observation": torch.randn(256, 32)}, [256]).to("cpu"))
    loss = nn.functional.cross_entropy(batch["logits"], batch["observation"][:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
