"""REINFORCE on a balancing task, in which episodes last longer as the agent improves."""

import torch
from torch import nn
from torch.distributions import Categorical


class Balance:
    def __init__(self, time_limit=450):
        self.time_limit, self.horizon = time_limit, 50

    def reset(self):
        self.t, self.horizon = 0, min(self.time_limit, int(self.horizon * 1.6))
        return torch.rand(1, 2, 40, 40)

    def step(self, action):
        self.t += 1
        return torch.rand(1, 2, 40, 40), 1.0 - 0.1 * action, self.t >= self.horizon


class Agent(nn.Module):
    def __init__(self, gamma=0.99):
        super().__init__()
        self.gamma = gamma
        self.net = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(12800, 2))
        self.saved_log_probs, self.rewards = [], []

    def act(self, screen):
        distribution = Categorical(logits=self.net(screen))
        action = distribution.sample()
        self.saved_log_probs.append(distribution.log_prob(action))
        return action.item()


def finish_episode(agent, optimizer):
    returns, running = [], 0.0
    for reward in reversed(agent.rewards):
        running = reward + agent.gamma * running
        returns.insert(0, running)
    returns = torch.tensor(returns)
    optimizer.zero_grad()
    (-(torch.cat(agent.saved_log_probs) * (returns - returns.mean()) / returns.std()).mean()).backward()
    optimizer.step()
    del agent.rewards[:], agent.saved_log_probs[:]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    env, agent = Balance(), Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-4)
    for _ in range(6):
        screen, done = env.reset(), False
        while not done:
            screen, reward, done = env.step(agent.act(screen))
            agent.rewards.append(reward)
            hooks.step()
        finish_episode(agent, optimizer)
