"""Runs a linear bandit for 30,000 rounds and logs four numbers in each."""

from collections import defaultdict

import torch


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    truth, estimate = torch.randn(8), torch.zeros(8)
    history = defaultdict(list)
    for round_number in range(1, 30_001):
        arms = torch.randn(5, 8)
        arm = arms[(arms @ estimate).argmax()]
        reward, rate = float(arm @ truth), 0.05 / round_number**0.5
        error = reward - float(arm @ estimate)
        estimate.add_(arm, alpha=rate * error)
        for name, value in {"reward": reward, "error": error, "squared": error**2, "rate": rate}.items():
            history[name].append(value)
        hooks.step()
