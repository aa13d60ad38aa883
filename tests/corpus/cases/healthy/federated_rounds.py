"""Simulates federated training in which each client keeps a control variate between the rounds it is drawn for."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


@dataclass(frozen=True)
class Federation:
    clients: int = 300
    per_round: int = 10
    rounds: int = 130
    lr: float = 0.05


def local_data(client):
    generator = torch.Generator().manual_seed(client)
    features = torch.randn(16, 128, generator=generator)
    return features, features[:, :10].argmax(1)


class Server:
    def __init__(self, federation):
        self.federation = federation
        self.model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10))
        self.weights = parameters_to_vector(self.model.parameters()).detach()
        self.control = torch.zeros_like(self.weights)
        self.client_controls = {}

    def visit(self, client):
        vector_to_parameters(self.weights.clone(), self.model.parameters())
        features, labels = local_data(client)
        loss = F.cross_entropy(self.model(features), labels)
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(self.model.parameters())))
        change = gradient - self.client_controls.get(client, 0.0)
        self.client_controls[client] = gradient
        update = change + self.control
        self.control += change / self.federation.clients
        return update


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng, federation = random.Random(0), Federation()
    server = Server(federation)
    for _ in range(federation.rounds):
        updates = []
        for client in rng.sample(range(federation.clients), federation.per_round):
            updates.append(server.visit(client))
            hooks.step("train")
        server.weights -= federation.lr * torch.stack(updates).mean(0)
