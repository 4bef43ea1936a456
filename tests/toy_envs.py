"""Environments that a learner solves in seconds."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class BanditEnv(gymnasium.Env):
    """A ten-step contextual bandit. The observation is the rewarded action, one-hot; feature 3 is always 0."""

    metadata: ClassVar = {"render_modes": []}
    observation_space = Box(0, 1, (4,), np.float32)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def sample_observation(self):
        self.best_action = int(self.np_random.integers(3))
        return np.eye(4, dtype=np.float32)[self.best_action]

    def compute_reward(self, action):
        return float(action == self.best_action)

    def step(self, action):
        reward = self.compute_reward(action)
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count == 10, {}


class FrameStackBanditEnv(BanditEnv):
    """`BanditEnv` observed as a stack of two greyscale frames."""

    observation_space = Box(0, 255, (2, 28, 28), np.uint8)

    def sample_observation(self):
        super().sample_observation()
        frames = np.full((2, 28, 28), 60, np.uint8)
        frames[:, 14:18, 4 + 8 * self.best_action : 8 + 8 * self.best_action] = 200
        return frames


class RgbBanditEnv(BanditEnv):
    """`BanditEnv` observed as one channels-last RGB image."""

    observation_space = Box(0, 255, (40, 40, 3), np.uint8)

    def sample_observation(self):
        super().sample_observation()
        image = np.zeros((40, 40, 3), np.uint8)
        image[10:20, 10:20, self.best_action] = 200
        return image


class ContinuousBanditEnv(BanditEnv):
    """`BanditEnv` with a continuous action in [-2, 2], whose optimum is -1, 0 or 1."""

    action_space = Box(-2, 2, (1,), np.float32)

    def compute_reward(self, action):
        return 1 - abs(float(action[0]) - (self.best_action - 1)) / 2


class ConstantRewardEnv(BanditEnv):
    """The reward is always 1, so only the time limit bounds the return."""

    def compute_reward(self, action):
        return 1.0


class NanRewardEnv(BanditEnv):
    """The reward is NaN after 300 steps."""

    total_steps = 0

    def compute_reward(self, action):
        self.total_steps += 1
        return float("nan") if self.total_steps > 300 else 1.0


class KeyErrorEnv(BanditEnv):
    """`step` raises `KeyError`."""

    def compute_reward(self, action):
        return {}["missing"]
