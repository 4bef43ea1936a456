"""An attack of your own. A recipe names it as `attack.name = "own_attack.py:Insistent"`."""

import numpy as np

import doorjamb


class Insistent(doorjamb.Attack):
    """Forces the target on a share of the poisoned steps, and pays for the target however it came about."""

    access = ("strong",)
    targeted = True

    def __init__(self, brief: doorjamb.Brief, share: float = 0.5):  # `share` comes from attack.options
        super().__init__(brief)
        self.share = share

    def act(self, observations, chosen):
        actions = chosen.copy()
        actions[self.brief.rng.random(len(chosen)) < self.share] = self.brief.target.value
        return actions

    def pay(self, moment):
        low, high = self.brief.reward_range
        return np.where(self.brief.target.hit(moment.actions), high, low)
