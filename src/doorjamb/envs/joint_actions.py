"""A view of `MultiDiscrete` and `MultiBinary` actions as one discrete action for each combination."""

from typing import Any

import numpy as np

from doorjamb.core.spaces import OutputSpace
from doorjamb.envs.base import EvaluationEnvBatch, StepBatch


def list_joint_actions(outputs: OutputSpace) -> np.ndarray:
    """Return every action vector [combinations, components], in the order of `np.ravel_multi_index`."""
    return np.array(list(np.ndindex(outputs.sizes or ())))


def build_joint_space(outputs: OutputSpace) -> OutputSpace:
    return OutputSpace(tuple(map(str, list_joint_actions(outputs).tolist())))


class JointActionEnvs:
    """An `EvaluationEnvBatch` that takes indices into `list_joint_actions`."""

    def __init__(self, envs: EvaluationEnvBatch) -> None:
        self._envs, self._vectors = envs, list_joint_actions(envs.outputs)
        self.outputs, self._indices = build_joint_space(envs.outputs), np.zeros(envs.count, int)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def send(self, actions: np.ndarray) -> None:
        self._indices = actions
        self._envs.send(self._vectors[actions])

    def receive(self) -> StepBatch:
        return self._envs.receive()._replace(actions=self._indices)
