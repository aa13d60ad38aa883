"""Learns a heating policy by differentiating through a short rollout of a linear building model."""

import torch
import torch.nn.functional as F
from torch import nn


class ClosedLoop(nn.Module):
    def __init__(self, zones=12, horizon=4):
        super().__init__()
        self.zones, self.horizon = zones, horizon
        self.policy = nn.Sequential(nn.Linear(zones, 64), nn.Tanh(), nn.Linear(64, zones))
        self.register_buffer("dynamics", 0.9 * torch.eye(zones) + 0.005)

    def forward(self, batch):
        state, comfort, energy = batch["x0"], 0.0, 0.0
        for _ in range(self.horizon):
            heat = self.policy(state)
            state = state @ self.dynamics + 0.2 * heat
            comfort = comfort + F.relu(state.abs() - 0.5).mean()
            energy = energy + heat.square().mean()
        name = batch["name"]
        return {f"{name}_loss": comfort + 0.1 * energy, f"{name}_comfort": comfort, f"{name}_energy": energy}


class Fitter:
    def __init__(self, problem, hooks, leaky, epochs=60, eval_metric="dev_loss"):
        self.problem, self.hooks, self.leaky = problem, hooks, leaky
        self.epochs, self.eval_metric = epochs, eval_metric
        self.optimizer = torch.optim.AdamW(problem.parameters(), lr=2e-3)
        self.loss_history = {"train": [], "dev": []}

    def batches(self, name, count):
        for _ in range(count):
            yield {"name": name, "x0": torch.randn(128, self.problem.zones)}

    def train_epoch(self):
        self.problem.train()
        total = 0.0
        for batch in self.batches("train", 6):
            loss = self.problem(batch)["train_loss"]
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.item()
            self.hooks.step("train")
        return total / 6

    def evaluate(self):
        self.problem.eval()
        losses = []
        for batch in self.batches("dev", 4):
            losses.append(self.problem(batch)[self.eval_metric])
            self.hooks.step("val")
        return torch.mean(torch.stack(losses))

    def fit(self):
        for _ in range(self.epochs):
            self.loss_history["train"].append(self.train_epoch())
            mean_dev = self.evaluate()
            if self.leaky:
                self.loss_history["dev"].append(mean_dev)
            else:
                self.loss_history["dev"].append(mean_dev.detach())
            self.hooks.epoch_end()
        return min(self.loss_history["dev"]).item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    print(Fitter(ClosedLoop(), hooks, leaky).fit())
