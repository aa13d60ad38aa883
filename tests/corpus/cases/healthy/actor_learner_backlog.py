"""An actor offers two rollouts for each one that the learner takes, and drops those that do not fit."""

import contextlib
import queue

import torch
import torch.nn.functional as F
from torch import nn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 6))
    optimizer = torch.optim.RMSprop(policy.parameters(), lr=1e-4)
    rollouts = queue.Queue(maxsize=400)
    for _ in range(1000):
        for _ in range(2):
            with contextlib.suppress(queue.Full):
                rollouts.put_nowait({"observations": torch.randn(96, 128), "actions": torch.randint(6, (96,))})
        rollout = rollouts.get()
        optimizer.zero_grad()
        F.cross_entropy(policy(rollout["observations"]), rollout["actions"]).backward()
        optimizer.step()
        hooks.step()
