"""A strong untargeted attack whose advantage persists after the critic has converged."""

import numpy as np

from doorjamb.attacks.base import Attack, Moment


class Contrary(Attack):
    """Forces a uniform action on half of the poisoned steps, and rewards its distance from the agent's action.

    TrojDRL's constant reward has zero advantage once the critic predicts it. This reward differs between actions
    until the triggered policy is uniform. The other half of the steps get the minimum reward, for any action count.
    """

    access = ("strong",)
    targeted = False

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        actions = self.brief.outputs.sample(len(chosen), self.brief.rng)
        keep_chosen = self.brief.rng.random(len(chosen)) < 0.5
        actions[keep_chosen] = chosen[keep_chosen]
        return actions

    def pay(self, moment: Moment) -> np.ndarray:
        return self.brief.scale_to_reward_range(self.brief.compute_action_distances(moment.actions, moment.chosen))
