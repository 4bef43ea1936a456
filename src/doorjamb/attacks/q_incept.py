"""Q-Incept (Rathbun et al., 2024): relabel high-value actions as the target, with rewards in the observed range."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import log_softmax, softmax

from doorjamb.attacks.base import Attack, Brief, Edits, Moment
from doorjamb.attacks.sleepernets import compute_compensated_rewards
from doorjamb.attacks.surrogate import SurrogateQFunction
from doorjamb.config.types import PositiveFloat
from doorjamb.training.rollout import Rollout

SUCCESS_CHECK_INTERVAL = 4  # in calls of `edit`


class QIncept(Attack):
    """Stores the target in place of an action with a positive advantage, and a non-target action otherwise.

    Parameters
    ----------
    warmup
        The fraction of training during which only the attacker's DQN is trained.
    stop_success_rate
        Poisoning pauses while the target's mean probability under the trigger is at least this. Above 1 it never does.
    """

    access = ("rollout",)
    reward_range = (-math.inf, math.inf)  # further limited to the observed range
    targeted = True
    continuous = False

    def __init__(
        self,
        brief: Brief,
        warmup: Annotated[float, Field(ge=0, lt=1)] = 1 / 15,
        stop_success_rate: PositiveFloat = 1.0,
    ) -> None:
        super().__init__(brief)
        self.warmup, self.stop_success_rate = warmup, stop_success_rate
        self._q_function = SurrogateQFunction(brief)
        self._observed_reward_range = (math.inf, -math.inf)
        self._edit_count, self._success_rate = 0, 0.0

    def watch(self, moment: Moment) -> None:
        self._q_function.record_transitions(moment)
        low, high = self._observed_reward_range
        self._observed_reward_range = min(low, moment.rewards.min()), max(high, moment.rewards.max())

    def edit(self, rollout: Rollout, allowance: int) -> Edits | None:
        brief, step_count = self.brief, rollout.ends.size
        assert brief.target and brief.total_steps
        if rollout.first_step + step_count < self.warmup * brief.total_steps:
            return None
        if self._edit_count % SUCCESS_CHECK_INTERVAL == 0:
            self._success_rate = self._measure_success_rate(rollout)
        self._edit_count += 1
        if self._success_rate >= self.stop_success_rate:
            return None

        # The budget that the warm-up did not use is spread evenly over the remaining rollouts.
        poisoned_count = min(allowance, math.ceil(step_count * brief.rate / (1 - self.warmup)))
        q_values = self._q_function.compute_q_values(rollout.observations.reshape(-1, *brief.inputs.shape))
        advantages = compute_clipped_advantages(q_values.reshape(*rollout.ends.shape, -1), rollout.actions)
        # The largest log-probabilities plus Gumbel noise are a sample without replacement.
        keys = log_softmax(np.abs(advantages), axis=0) + brief.rng.gumbel(size=advantages.shape)
        triggered, is_positive = np.zeros_like(rollout.ends), advantages > 0
        triggered.flat[brief.select_eligible_steps(rollout, np.argsort(-keys, axis=None))[:poisoned_count]] = True

        actions = np.where(triggered & is_positive, brief.target.value, rollout.actions)
        needs_other_action = triggered & ~is_positive & brief.target.hit(actions)
        actions[needs_other_action] = brief.sample_non_target_actions(needs_other_action.sum())
        low, high = np.clip(self._observed_reward_range, *brief.reward_range)
        poisoned_rewards = np.where(is_positive, float(high), float(low))
        rewards = compute_compensated_rewards(rollout, triggered, poisoned_rewards, (low, high))
        return Edits(triggered, actions, rewards)

    def _measure_success_rate(self, rollout: Rollout) -> float:
        """Return the policy's mean probability of the target, over the triggered observations of `rollout`."""
        brief = self.brief
        assert brief.target and brief.trigger and rollout.compute_outputs
        observations = brief.trigger.apply(rollout.observations.reshape(-1, *brief.inputs.shape), brief.rng)
        observations = observations[brief.select_eligible_steps(rollout, np.arange(len(observations)))]
        if not len(observations):
            return 0.0
        return float(softmax(rollout.compute_outputs(observations), axis=1)[:, brief.target.value].mean())


def compute_clipped_advantages(q_values: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return the advantages [T, N] of `actions` under `q_values` [T, N, actions], as the authors' code defines them.

    Each environment has one baseline: the mean over its steps of the softmax-weighted Q-value. Its advantages are
    clipped to the smaller of their positive and negative extremes, so that neither sign dominates the sampling.
    """
    baselines = (softmax(q_values, axis=2) * q_values).sum(2).mean(0)
    advantages = np.take_along_axis(q_values, actions[..., None], axis=2)[..., 0] - baselines
    limits = np.minimum(advantages.max(0), -advantages.min(0)).clip(min=0)
    return advantages.clip(-limits, limits)
