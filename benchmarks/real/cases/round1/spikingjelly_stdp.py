import torch
from spikingjelly.activation_based import functional, layer, learning, neuron
from torch import nn

torch.manual_seed(0)
T = 6
patterns = torch.rand(512, 128) * 0.4


def bounded(weight):
    return weight.clamp(-1.0, 1.0)


def trial(tau):
    net = nn.Sequential(layer.Linear(128, 64, bias=False), neuron.IFNode())
    nn.init.uniform_(net[0].weight, 0.0, 0.05)
    functional.set_step_mode(net, "m")
    learner = learning.STDPLearner("m", net[0], net[1], tau_pre=tau, tau_post=tau, f_pre=bounded, f_post=bounded)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4)
    for batch in patterns.split(64):
        optimizer.zero_grad()
        rate = net(torch.bernoulli(batch.expand(T, -1, -1))).mean().item()
        learner.step(on_grad=True)
        optimizer.step()
        functional.reset_net(net)
        learner.reset()
    return rate


rates = [trial(tau) for tau in torch.linspace(2, 20, 60).tolist()]
print(f"mean firing rate {sum(rates) / len(rates):.5f}")
