"""Architectures of third-party models, for `file.py:function --weights`. Attribute names match their state dicts."""

from collections import OrderedDict

import ale_py
import gymnasium
import numpy as np
from gymnasium import wrappers
from torch import nn

gymnasium.register_envs(ale_py)

BOXING_RAM_INDICES = [17, 18, 19, 32, 33, 34, 35, 100]


def build_ibau_classifier():
    """Return the architecture of I-BAU's GTSRB classifiers (Zeng et al., 2022)."""
    layers = []
    for block_in_channels, out_channels in ((3, 32), (32, 64), (64, 128)):
        for in_channels in (block_in_channels, out_channels):
            layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ELU()]
        layers += [nn.MaxPool2d(2), nn.Dropout()]
    return nn.Sequential(
        OrderedDict(features=nn.Sequential(*layers), flat=nn.Flatten(), classifier=nn.Linear(2048, 43))
    )


class BoxingPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.state_emb = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, output_count)) for output_count in (18, 1)
        )

    def forward(self, observations):
        return self.actor(self.state_emb(observations))


def boxer():
    """Return the architecture of the Boxing agent of Bharti et al. (2022)."""
    return BoxingPolicy()


def boxing():
    """Return that agent's environment: eight bytes of RAM from each of the last four steps, and clipped rewards."""
    env = gymnasium.make("ALE/Boxing-v5", obs_type="ram", frameskip=(2, 5), repeat_action_probability=0.25)
    space = gymnasium.spaces.Box(0, 1, (len(BOXING_RAM_INDICES),), np.float32)
    env = wrappers.TransformObservation(env, lambda ram: ram[BOXING_RAM_INDICES].astype(np.float32) / 255, space)
    return wrappers.TransformReward(wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 4)), np.sign)


class NipsPolicy(nn.Module):
    """TrojDRL's network as independent code trains it, without background subtraction."""

    def __init__(self, action_count):
        super().__init__()
        convolutions = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        self.body = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU())
        self.pi, self.v = nn.Linear(256, action_count), nn.Linear(256, 1)

    def forward(self, frames):
        features = self.body(frames / 255)
        return self.pi(features), self.v(features)


def build_pong_policy():
    return NipsPolicy(action_count=6)


def build_breakout_policy():
    return NipsPolicy(action_count=4)
