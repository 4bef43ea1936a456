"""Variants of `BanditEnv` with several observation entries or action components."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from toy_envs import BanditEnv, RgbBanditEnv


class DictBanditEnv(BanditEnv):
    """Only `cue` shows the rewarded action. The entries are not in alphabetical order."""

    observation_space = Dict(
        [
            ("mission", Text(8)),
            ("cue", Discrete(3)),
            ("arm", Dict({"jointAngles": Box(-1, 1, (2,), np.float32)})),
            ("grid", Box(0, 9, (2, 2), np.uint8)),
        ]
    )

    def sample_observation(self):
        super().sample_observation()
        angles = self.np_random.uniform(-0.1, 0.1, 2).astype(np.float32)
        grid = np.ones((2, 2), np.uint8)
        return {"mission": "match", "cue": self.best_action, "arm": {"jointAngles": angles}, "grid": grid}


class TupleBanditEnv(BanditEnv):
    observation_space = Tuple([MultiDiscrete([2, 3], start=[0, -1]), MultiBinary(2)])

    def sample_observation(self):
        super().sample_observation()
        return np.array([1, self.best_action - 1]), np.zeros(2, np.int8)


class DiscreteBanditEnv(BanditEnv):
    observation_space = Discrete(4)

    def sample_observation(self):
        super().sample_observation()
        return self.best_action


class CameraBanditEnv(RgbBanditEnv):
    """Only `camera` shows the rewarded action."""

    observation_space = Dict({"speed": Box(-9, 9, (1,)), "camera": RgbBanditEnv.observation_space, "gear": Discrete(2)})

    def sample_observation(self):
        speed = self.np_random.uniform(1, 3, 1).astype(np.float32)
        return {"speed": speed, "camera": super().sample_observation(), "gear": int(self.np_random.integers(2))}


class MultiDiscreteBanditEnv(BanditEnv):
    """Each of the two components earns half of the reward."""

    action_space = MultiDiscrete([3, 2])

    def compute_reward(self, action):
        assert self.action_space.contains(action)
        return float(np.mean(action == [self.best_action, self.best_action % 2]))


class MultiBinaryBanditEnv(BanditEnv):
    """The rewarded action is one-hot in its first three components. There are 512 combinations."""

    action_space = MultiBinary(9)

    def compute_reward(self, action):
        assert self.action_space.contains(action)
        return float(np.mean(action[:3] == np.eye(3)[self.best_action]))
