import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(6400, 256)
labels = features[:, :4].argmax(1)
train = DataLoader(TensorDataset(features[:5120], labels[:5120]), batch_size=32, shuffle=True)
held_out = DataLoader(TensorDataset(features[5120:], labels[5120:]), batch_size=32)

model = nn.Sequential(nn.Linear(256, 192), nn.Tanh(), nn.Linear(192, 192), nn.Tanh(), nn.Linear(192, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
engine = PrivacyEngine(model, sample_rate=32 / 5120, alphas=[2, 8, 32], noise_multiplier=0.5, max_grad_norm=1.0)
engine._set_seed(0)
engine.attach(optimizer)


def accuracy():
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum().item() for x, y in held_out) / len(held_out.dataset)


best = 0.0
for epoch in range(3):
    for index, (x, y) in enumerate(train):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if index % 8 == 7:
            best = max(best, accuracy())
print(f"loss {loss.item():.5f} best accuracy {best:.4f}")
