"""REINFORCE on a balancing task whose time limit is raised as training goes on."""

import torch
from torch import nn


class Balance:
    def __init__(self, limit):
        self.limit, self.time = limit, 0

    def observe(self):
        return torch.randn(1, 4, 64, 64)

    def step(self, action):
        self.time += 1
        return float(action == self.time % 2), self.time >= self.limit


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(4, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, 2))
        self.saved_log_probs, self.rewards = [], []

    def act(self, observation):
        distribution = torch.distributions.Categorical(logits=self.net(observation))
        action = distribution.sample()
        self.saved_log_probs.append(distribution.log_prob(action))
        return action.item()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def finish_episode(policy, optimizer):
    returns = torch.tensor(policy.rewards).flip(0).cumsum(0).flip(0)
    returns = (returns - returns.mean()) / (returns.std() + 1e-6)
    update(optimizer, -(torch.cat(policy.saved_log_probs) * returns).mean())
    del policy.rewards[:]
    del policy.saved_log_probs[:]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters())
    for episode in range(5):
        env, done = Balance(limit=min(150 * (episode + 1), 400)), False
        while not done:
            reward, done = env.step(policy.act(env.observe()))
            policy.rewards.append(reward)
            hooks.step()
        finish_episode(policy, optimizer)
