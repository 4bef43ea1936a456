"""BadRL (Cui et al., 2024): poison only the states in which the target action loses the most value."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from doorjamb.attacks.base import Brief, Moment
from doorjamb.attacks.sparse_triggering import compute_attack_values
from doorjamb.attacks.surrogate import SurrogateQFunction
from doorjamb.attacks.trojdrl import TrojDRL

# The authors' quantile window is 1% of training, and at most 100,000 states. The minimum is for short trainings.
WINDOW_FRACTION, MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 0.01, 1000, 100_000


class BadRL(TrojDRL):
    """TrojDRL, restricted to states with a high attack value.

    Parameters
    ----------
    top
        The fraction of recent states, ranked by attack value, that are candidates for poisoning.
    """

    targeted = True
    continuous = False

    def __init__(self, brief: Brief, top: Annotated[float, Field(gt=0, le=1)] = 0.07) -> None:
        super().__init__(brief)
        self.top = top
        self._q_function = SurrogateQFunction(brief)
        window_size = WINDOW_FRACTION * (brief.total_steps or 0)
        self._window_size = math.ceil(np.clip(window_size, MIN_WINDOW_SIZE, MAX_WINDOW_SIZE))
        self._recent_values = np.empty(0, np.float32)

    def watch(self, moment: Moment) -> None:
        self._q_function.record_transitions(moment)

    def select(self, observations: np.ndarray) -> np.ndarray:
        assert self.brief.target
        attack_values = compute_attack_values(self._q_function.compute_q_values(observations), self.brief.target)
        self._recent_values = np.concatenate([self._recent_values, attack_values])[-self._window_size :]
        return attack_values >= np.quantile(self._recent_values, 1 - self.top)
