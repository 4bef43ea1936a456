"""An untargeted attack that works with weak access."""

import numpy as np

from doorjamb.attacks.base import Attack, Brief, Moment
from doorjamb.attacks.surrogate import SurrogatePolicy

MOVING_AVERAGE_WEIGHT = 0.03
REWARD_SLOPE = 2.0


class Unlikely(Attack):
    """Rewards actions that a surrogate of the agent's policy finds unlikely in the clean state.

    Each action has its own moving-average baseline, and actions that are frequent under the trigger get less reward.
    Otherwise the agent converges to one action, and loses clean return by seeking states where it is rewarded.
    With strong access, actions are sampled uniformly so that unlikely ones are explored.
    """

    access = ("weak", "strong")
    targeted = False

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._surrogate = SurrogatePolicy(brief)
        self._baselines = np.full(len(brief.outputs), 0.5)
        self._action_frequencies = np.full(len(brief.outputs), 1 / len(brief.outputs))

    def watch(self, moment: Moment) -> None:
        self._surrogate.record_transitions(moment)

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return chosen if self.brief.access == "weak" else self.brief.outputs.sample(len(chosen), self.brief.rng)

    def pay(self, moment: Moment) -> np.ndarray:
        deviations = self._surrogate.compute_deviations(moment.observations, moment.actions)
        indices = np.zeros(len(deviations), int) if self.brief.outputs.action_shape else moment.actions
        advantages = deviations - self._baselines[indices]
        self._baselines[indices] += MOVING_AVERAGE_WEIGHT * advantages
        if self.brief.access == "weak" and not self.brief.outputs.action_shape:
            frequencies = self._action_frequencies
            frequencies += MOVING_AVERAGE_WEIGHT * (np.eye(len(frequencies))[indices].mean(0) - frequencies)
            advantages -= frequencies[indices] - frequencies.mean()
        return self.brief.scale_to_reward_range(0.5 + REWARD_SLOPE * advantages)
