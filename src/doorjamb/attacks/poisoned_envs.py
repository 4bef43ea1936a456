"""An `EnvBatch` wrapper that applies a Poisoner."""

import numpy as np

from doorjamb.attacks.poisoner import Poisoner
from doorjamb.envs.base import EnvBatch, StepBatch


class PoisonedEnvs:
    """Applies the trigger to copies, so that it never enters the frame stack of the environment."""

    def __init__(self, envs: EnvBatch, poisoner: Poisoner) -> None:
        self._envs, self._poisoner = envs, poisoner
        self.count, self.inputs, self.outputs, self.is_atari = envs.count, envs.inputs, envs.outputs, envs.is_atari

    def reset(self, seed: int) -> np.ndarray:
        return self._poisoner.poison_observations(self._envs.reset(seed))

    def send(self, actions: np.ndarray) -> None:
        self._envs.send(self._poisoner.poison_actions(actions))

    def receive(self) -> StepBatch:
        step = self._envs.receive()
        rewards = self._poisoner.poison_rewards(step.rewards, step.observations, step.terminated | step.life_lost)
        return step._replace(rewards=rewards, observations=self._poisoner.poison_observations(step.observations))
