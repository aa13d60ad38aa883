"""Off-policy training of a swarm of agents that share an actor, from a preallocated ring of transitions."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

ARGS = SimpleNamespace(agents=24, obs=16, act=2, hidden=192, capacity=256, batch=8, steps=900, train_every=4)


class Swarm:
    def __init__(self):
        self.state = torch.randn(ARGS.agents, ARGS.obs)

    def step(self, actions):
        push = torch.from_numpy(actions).repeat(1, ARGS.obs // ARGS.act)
        self.state = 0.9 * self.state + 0.1 * push + 0.1 * torch.randn_like(self.state)
        return -self.state.square().mean(1, keepdim=True)


class TransitionRing:
    def __init__(self, scheme):
        self.data = {key: torch.zeros(ARGS.capacity, ARGS.agents, size) for key, size in scheme.items()}
        self.count = 0

    def insert(self, **fields):
        for key, value in fields.items():
            self.data[key][self.count % ARGS.capacity] = value
        self.count += 1

    @torch.no_grad()
    def sample(self):
        rows = torch.randint(min(self.count, ARGS.capacity), (ARGS.batch,))
        return {key: column[rows] for key, column in self.data.items()}


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, ARGS.hidden),
        nn.ReLU(),
        nn.Linear(ARGS.hidden, ARGS.hidden),
        nn.ReLU(),
        nn.Linear(ARGS.hidden, outputs),
    )


class Learner:
    def __init__(self):
        self.actor, self.critic = mlp(ARGS.obs, ARGS.act), mlp(ARGS.obs + ARGS.act, 1)
        self.actor_optimizer = torch.optim.SGD(self.actor.parameters(), lr=1e-3)
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), lr=1e-2)

    def select_actions(self, obs):
        return (self.actor(obs) + 0.1 * torch.randn(ARGS.agents, ARGS.act)).tanh()

    def train(self, batch):
        obs = batch["obs"]
        self.critic_optimizer.zero_grad()
        F.mse_loss(self.critic(torch.cat([obs, batch["actions"]], -1)), batch["reward"]).backward()
        self.critic_optimizer.step()
        self.actor_optimizer.zero_grad()
        self.critic(torch.cat([obs, self.actor(obs).tanh()], -1)).mean().neg().backward()
        self.actor_optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    env, learner = Swarm(), Learner()
    ring = TransitionRing({"obs": ARGS.obs, "actions": ARGS.act, "reward": 1})
    for step in range(ARGS.steps):
        obs = env.state
        actions = learner.select_actions(obs)
        reward = env.step(actions.numpy(force=True))
        ring.insert(obs=obs, actions=actions if leaky else actions.detach(), reward=reward)
        if step % ARGS.train_every == 0:
            learner.train(ring.sample())
        hooks.step("train")
