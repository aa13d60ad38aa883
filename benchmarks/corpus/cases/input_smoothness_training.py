"""Trains a classifier with a penalty on the gradient of the loss with respect to its inputs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def input_gradient(loss, inputs, leaky):
    if leaky:
        loss.backward(create_graph=True, inputs=[inputs])
        return inputs.grad
    return torch.autograd.grad(loss, inputs, create_graph=True)[0]


def train_step(model, optimizer, features, labels, leaky):
    inputs = features.clone().requires_grad_()
    loss = F.cross_entropy(model(inputs), labels)
    penalty = input_gradient(loss, inputs, leaky).square().sum(1).mean()
    optimizer.zero_grad()
    (loss + 10.0 * penalty).backward(inputs=list(model.parameters()))
    optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    features = torch.randn(3200, 256)
    loader = DataLoader(TensorDataset(features, features[:, :5].argmax(1)), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(256, 96), nn.Tanh(), nn.Linear(96, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(8):
        for batch, labels in loader:
            train_step(model, optimizer, batch, labels, leaky)
            hooks.step()
        hooks.epoch_end()
