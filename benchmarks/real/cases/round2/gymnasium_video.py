import tempfile

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import RecordVideo
from torch import nn


class Corridor(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.moves = self.np_random.uniform(-0.5, 0.5), 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.moves = float(np.clip(self.place + 0.1 * action - 0.05, -1, 1)), self.moves + 1
        return np.float32([self.place]), -abs(self.place), False, self.moves == 10, {}

    def render(self):
        frame = np.full((480, 640, 3), 255, np.uint8)
        left = int((self.place + 1) * 300)
        frame[110:130, left : left + 20] = 0
        return frame


torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
with tempfile.TemporaryDirectory() as folder:
    env = RecordVideo(Corridor(), f"{folder}/videos", episode_trigger=lambda episode: episode % 6 == 0)
    for episode in range(200):
        state, _ = env.reset(seed=episode)
        chosen, rewards, over = [], [], False
        while not over:
            choice = torch.distributions.Categorical(logits=policy(torch.from_numpy(state)))
            action = choice.sample()
            state, reward, _, over, _ = env.step(action.item())
            chosen.append(choice.log_prob(action))
            rewards.append(reward)
        returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
        optimizer.zero_grad()
        (-torch.stack(chosen) * (returns - returns.mean())).sum().backward()
        optimizer.step()
    env.close()
print(f"last return {sum(rewards):.4f}")
