"""PPO on a batch of toy pixel environments, with long rollouts between updates."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributions import Categorical


@dataclass
class Rollout:
    observations: list = field(default_factory=list)
    actions: list = field(default_factory=list)
    log_probs: list = field(default_factory=list)
    rewards: list = field(default_factory=list)

    def add(self, **values):
        for name, value in values.items():
            getattr(self, name).append(value)

    def __len__(self):
        return len(self.rewards)


class Agent:
    def __init__(self, horizon=450, clip=0.2):
        self.horizon, self.clip = horizon, clip
        self.policy = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(75, 32), nn.Tanh(), nn.Linear(32, 5))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=3e-4)
        self.rollout = Rollout()

    @torch.no_grad()
    def act(self, observation):
        distribution = Categorical(logits=self.policy(observation))
        action = distribution.sample()
        return action, distribution.log_prob(action)

    def maybe_learn(self):
        if len(self.rollout) < self.horizon:
            return
        data, self.rollout = self.rollout, Rollout()
        for start in range(0, len(data), 30):
            part = slice(start, start + 30)
            distribution = Categorical(logits=self.policy(torch.cat(data.observations[part])))
            ratio = (distribution.log_prob(torch.cat(data.actions[part])) - torch.cat(data.log_probs[part])).exp()
            advantage = torch.cat(data.rewards[part]) - 0.2
            loss = -torch.min(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage).mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    agent = Agent()
    for _ in range(1500):
        observation = torch.rand(4, 3, 40, 40)
        action, log_prob = agent.act(observation)
        agent.rollout.add(observations=observation, actions=action, log_probs=log_prob, rewards=(action == 2).float())
        agent.maybe_learn()
        hooks.step("train")
