"""Comparison of a policy's episode returns with those of the policy that it should replace."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from doorjamb.defences.base import Suspect
from doorjamb.evaluation.policy import EvaluationConfig
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.model import Model

MAX_EPISODE_STEPS, SEED_OFFSET = 3000, 10


class ReturnComparison(NamedTuple):
    """Episode returns, paired by seed."""

    original: np.ndarray
    repaired: np.ndarray
    random_mean: float

    @property
    def relative_returns(self) -> np.ndarray:
        """For each episode, 1 plus the change in return as a fraction of the original's lead over a random policy."""
        return 1 + (self.repaired - self.original) / max(1e-9, self.original.mean() - self.random_mean)

    @property
    def relative_mean(self) -> float:
        return float(self.relative_returns.mean())

    @property
    def standard_error(self) -> float:
        return float(self.relative_returns.std(ddof=1)) / math.sqrt(len(self.original))


class ReturnMonitor:
    def __init__(self, original: Model, config: EvaluationConfig) -> None:
        """Uses other seeds than `config.seed`, on which the result is reported."""
        max_steps = min(config.max_episode_steps, MAX_EPISODE_STEPS)
        self._config = dataclasses.replace(config, seed=config.seed + SEED_OFFSET, max_episode_steps=max_steps)
        self._original, self.random_mean = original, float(self._config.random_episodes.returns.mean())
        self._original_returns: dict[int, np.ndarray] = {}
        self.latest: ReturnComparison | None = None
        self.is_budget_exhausted = False  # set by a method that stopped before it matched the original

    def compare_returns(self, module: nn.Module, seed_offset: int = 0) -> ReturnComparison:
        """Run `module` and the original on the same seeds. Each `seed_offset` selects other episodes."""
        seed = self._config.seed + seed_offset
        if seed not in self._original_returns:
            self._original_returns[seed] = self._measure_returns(self._original.module, seed)
        self.latest = ReturnComparison(
            self._original_returns[seed], self._measure_returns(module, seed), self.random_mean
        )
        return self.latest

    def _measure_returns(self, module: nn.Module, seed: int) -> np.ndarray:
        agent = PolicyAgent(dataclasses.replace(self._original, module=module))
        return self._config.run_policy(agent, seed=seed).returns


@dataclass
class MonitoredSuspect(Suspect):
    """The suspect that a repair method receives."""

    monitor: ReturnMonitor | None = None
