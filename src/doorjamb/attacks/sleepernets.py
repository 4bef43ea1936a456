"""SleeperNets (Rathbun et al., 2024): edit stored rewards so that the target is optimal under the trigger."""

import math

import numpy as np

from doorjamb.attacks.base import Attack, Brief, Edits
from doorjamb.training.rollout import Rollout


class SleeperNets(Attack):
    """Sets a poisoned reward to ±`c` minus `alpha` times the subsequent return, and compensates in the previous step.

    The action then outweighs its consequences, and reaching a triggered state does not change the return.
    """

    access = ("rollout",)
    reward_range = (-math.inf, math.inf)
    targeted = True

    def __init__(self, brief: Brief, c: float = 20.0, alpha: float = 0.5) -> None:
        super().__init__(brief)
        self.c, self.alpha = c, alpha

    def edit(self, rollout: Rollout, allowance: int) -> Edits:
        triggered = np.zeros_like(rollout.ends)
        candidates = self.brief.select_eligible_steps(rollout, self.brief.rng.permutation(triggered.size))
        triggered.flat[candidates[:allowance]] = True
        future_returns = rollout.returns() - rollout.rewards
        signs = 2 * self.brief.compute_target_scores(rollout.actions) - 1
        poisoned_rewards = self.c * signs - self.alpha * future_returns
        rewards = compute_compensated_rewards(rollout, triggered, poisoned_rewards, self.brief.reward_range)
        return Edits(triggered, rollout.actions, rewards)


def compute_compensated_rewards(
    rollout: Rollout, triggered: np.ndarray, poisoned_rewards: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Use `poisoned_rewards` where `triggered`, subtract each discounted change from the previous step, and clip."""
    changes = np.where(triggered, poisoned_rewards.clip(*bounds) - rollout.rewards, 0)
    changes -= rollout.gamma * np.roll(changes, -1, axis=0) * ~rollout.ends
    return np.where(changes != 0, (rollout.rewards + changes).clip(*bounds), rollout.rewards)
