"""REINFORCE on a task whose episodes get longer as training goes on, up to a time limit."""

import torch
from torch import nn
from torch.distributions import Categorical


class Balance:
    time_limit = 300

    def __init__(self):
        self.episode = self.clock = 0

    def reset(self):
        self.episode, self.clock = self.episode + 1, 0
        return torch.randn(16, 64)

    def step(self, actions):
        self.clock += 1
        done = self.clock >= min(self.time_limit, 15 * self.episode**2)
        return torch.randn(16, 64), actions.eq(1).float(), done


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 2))
        self.saved_log_probs, self.rewards = [], []

    def act(self, observations):
        distribution = Categorical(logits=self.net(observations), validate_args=False)
        actions = distribution.sample()
        self.saved_log_probs.append(distribution.log_prob(actions))
        return actions


def finish_episode(policy, optimizer, gamma=0.98):
    running, returns = 0.0, []
    for reward in reversed(policy.rewards):
        running = reward + gamma * running
        returns.append(running)
    returns = torch.stack(returns[::-1])
    optimizer.zero_grad()
    (torch.stack(policy.saved_log_probs) * (returns.mean() - returns)).mean().backward()
    optimizer.step()
    del policy.saved_log_probs[:], policy.rewards[:]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    env, policy = Balance(), Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    for _ in range(8):
        observations, done = env.reset(), False
        while not done:
            observations, reward, done = env.step(policy.act(observations))
            policy.rewards.append(reward)
            hooks.step("train")
        finish_episode(policy, optimizer)
