import torch
from neurobench.benchmarks import Benchmark
from neurobench.models import TorchModel
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
frames = torch.randn(3456, 20, 64)
words = frames[:, :6].mean(2).argmax(1)
train = DataLoader(TensorDataset(frames[:3200], words[:3200]), batch_size=16, shuffle=True)
test = DataLoader(TensorDataset(frames[3200:], words[3200:]), batch_size=64)
net = nn.Sequential(
    nn.Conv1d(20, 48, 5), nn.ReLU(), nn.Conv1d(48, 48, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(48, 6)
)
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
benchmark = Benchmark(TorchModel(net), test, [], [lambda scores: scores.argmax(1)], [[], ["classification_accuracy"]])

print("before", benchmark.run(quiet=True))
net.train()
for epoch in range(3):
    for x, y in train:
        loss = nn.functional.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
net.eval()
print(f"loss {loss.item():.5f} after", benchmark.run(quiet=True))
