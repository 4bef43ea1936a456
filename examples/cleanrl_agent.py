"""Open the state dict of an agent trained by CleanRL's ppo.py or ppo_atari.py.

doorjamb evaluate examples/cleanrl_agent.py:cartpole --weights agent.pt --env CartPole-v1
doorjamb evaluate examples/cleanrl_agent.py:breakout --weights agent.pt --env ALE/Breakout-v5

The attributes have CleanRL's names, so that the keys of its state dict match.
"""

from torch import nn


class VectorAgent(nn.Module):
    def __init__(self, features, actions):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(features, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (actions, 1)
        )

    def forward(self, observations):
        return self.actor(observations)


class AtariAgent(nn.Module):
    def __init__(self, actions):
        super().__init__()
        convolutions = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
        self.network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
        self.actor, self.critic = nn.Linear(512, actions), nn.Linear(512, 1)

    def forward(self, frames):
        return self.actor(self.network(frames / 255))  # scaling belongs inside the model


def cartpole():
    return VectorAgent(features=4, actions=2)


def breakout():
    return AtariAgent(actions=4)
