import gc
import sys

import snntorch as snn
import torch
from snntorch import surrogate
from torch import nn

torch.manual_seed(0)
rates = torch.rand(2048, 100)
labels = rates[:, :5].argmax(1)


class Net(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.hidden = nn.Linear(100, 512)
        self.lif = snn.Leaky(beta=beta, spike_grad=surrogate.fast_sigmoid())
        self.readout = nn.Linear(512, 5)

    def forward(self, x):
        membrane = self.lif.init_leaky()
        current, count = self.hidden(x), 0
        for _ in range(6):
            spikes, membrane = self.lif(current, membrane)
            count = count + spikes
        return self.readout(count / 6)


def trial(beta):
    net = Net(beta)
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(16):
        rows = torch.randint(len(rates), (64,))
        loss = nn.functional.cross_entropy(net(rates[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (net(rates[:128]).argmax(1) == labels[:128]).float().mean().item()


scores = {}
for beta in torch.linspace(0.3, 0.99, 40).tolist():
    scores[beta] = trial(beta)
    if "--forget" in sys.argv:
        snn.SpikingNeuron.init()
        gc.collect()
best = max(scores, key=scores.get)
print(f"best beta {best:.3f} accuracy {scores[best]:.4f} mean {sum(scores.values()) / len(scores):.4f}")
