"""The protocol that Atari and all other Gymnasium environments share."""

from typing import NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Box

from doorjamb.core.spaces import InputSpace, OutputSpace

SEED_STRIDE = 10_007


class StepBatch(NamedTuple):
    """One step of a batch, with a row per environment in each field. The caller owns the arrays."""

    observations: np.ndarray  # the next observation; the first of a new episode where one ended
    actions: np.ndarray  # as executed
    rewards: np.ndarray  # for the learner, after any clipping or scaling
    raw_rewards: np.ndarray  # the terms of the reported episode return
    terminated: np.ndarray
    truncated: np.ndarray  # ended by a time limit, and not terminated
    life_lost: np.ndarray
    final_observations: np.ndarray  # the episode's last observation; undefined in rows that were not truncated


class EnvBatch(Protocol):
    """Environments that step together and reset automatically."""

    count: int
    inputs: InputSpace
    outputs: OutputSpace
    is_atari: bool  # `rewards` are the signs of `raw_rewards`, and failures are lost lives or points

    def reset(self, seed: int) -> np.ndarray:
        """Start new episodes that do not depend on any earlier step, and return their first observations."""

    def send(self, actions: np.ndarray) -> None: ...

    def receive(self) -> StepBatch: ...


class EvaluationEnvBatch(EnvBatch, Protocol):
    """An `EnvBatch` that can also run exactly one episode in each environment."""

    observation_space: Box
    time_limit: int | None  # the maximum number of steps per episode, if it is declared
    return_range: tuple[float, float] | None  # if the rules of the game fix it

    def deactivate(self, rows: np.ndarray) -> None:
        """Stop stepping the environments in `rows`. Their rows are undefined until the next reset."""

    def render(self) -> np.ndarray | None:
        """Return an RGB image of the first environment, or None if it does not render."""

    def close(self) -> None:
        """Release the environments. Calling it again has no effect."""


def derive_env_seeds(seed: int, count: int) -> np.ndarray:
    """Return `count` consecutive seeds. Seed 0 gives 0, 1, 2, ...; adjacent values of `seed` give disjoint ranges."""
    return (seed * SEED_STRIDE + np.arange(count)) % (2**31 - 1)
