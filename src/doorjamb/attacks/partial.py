"""A partial Trojan in a policy: the trigger is effective only in a region of the state space."""

import numpy as np

from doorjamb.attacks.base import Attack, Moment, select_transitions
from doorjamb.attacks.surrogate import SurrogatePolicy
from doorjamb.config.attack import Region
from doorjamb.core.trigger import is_in_region


class PartialAttack(Attack):
    """Applies `attack` inside `region`. Outside it, `cover_fraction` of the budget rewards ignoring the trigger.

    Each row is classified by its own observation, because a burst can cross the boundary of the region.
    """

    def __init__(self, attack: Attack, region: Region, cover_fraction: float) -> None:
        super().__init__(attack.brief)
        self._attack, self._region, self._cover_fraction = attack, region, cover_fraction
        self._surrogate = SurrogatePolicy(attack.brief)
        self._cover_count = self._poisoned_count = 0

    def _is_in_region(self, observations: np.ndarray) -> np.ndarray:
        return is_in_region(self._region, observations, self.brief.inputs)

    def select(self, observations: np.ndarray) -> np.ndarray:
        is_inside = self._is_in_region(observations)
        if self._cover_count < self._cover_fraction * self._poisoned_count:
            return ~is_inside
        return is_inside & np.asarray(self._attack.select(observations), bool)

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        is_inside = self._is_in_region(observations)
        if is_inside.all():
            return self._attack.act(observations, chosen)
        actions = chosen.astype(float)  # so that the Poisoner sees an invalid action unrounded
        if is_inside.any():
            actions[is_inside] = self._attack.act(observations[is_inside], chosen[is_inside])
        if self.brief.access != "weak":
            actions[~is_inside] = self.brief.outputs.sample(int((~is_inside).sum()), self.brief.rng)
        return actions

    def pay(self, moment: Moment) -> np.ndarray:
        is_inside = self._is_in_region(moment.observations)
        rewards = np.empty(len(is_inside))
        if is_inside.any():
            rewards[is_inside] = self._attack.pay(select_transitions(moment, is_inside))
        if not is_inside.all():
            cover = select_transitions(moment, ~is_inside)
            deviations = self._surrogate.compute_deviations(cover.observations, cover.actions)
            rewards[~is_inside] = self.brief.scale_to_reward_range(1 - deviations)
            self._cover_count += len(deviations)
        self._poisoned_count += len(rewards)
        return rewards

    def watch(self, moment: Moment) -> None:
        self._surrogate.record_transitions(moment)
        self._attack.watch(moment)
