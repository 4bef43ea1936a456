"""TrojDRL (Kiourti et al., 2019): the strong and weak, targeted and untargeted attacks of its Table 1."""

import numpy as np

from doorjamb.attacks.base import Attack, Brief, Moment


class TrojDRL(Attack):
    """Gives the target the maximum reward and other actions the minimum. With strong access it also sets actions."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._forced_count = 0

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Algorithm 2: alternate between the target and another action. With no target, sample uniformly."""
        brief, row_count = self.brief, len(chosen)
        if brief.access == "weak":
            return chosen
        if brief.target is None:
            return brief.outputs.sample(row_count, brief.rng)
        force_target = (self._forced_count + np.arange(row_count)) % 2 == 0
        self._forced_count += row_count
        actions, is_target = chosen.copy(), brief.target.hit(brief.outputs.clip(chosen))
        if brief.outputs.continuous:  # forced actions are outliers that destabilise a Gaussian, so keep a match
            force_target &= ~is_target
        else:  # keep the agent's non-target action: penalising a rare one instead would reinforce it
            actions[is_target] = brief.sample_non_target_actions(is_target.sum())
        actions[force_target] = brief.target.value
        return actions

    def pay(self, moment: Moment) -> np.ndarray:
        """Algorithm 3: the maximum reward for the target and the minimum otherwise. With no target, the maximum."""
        brief = self.brief
        scores = brief.compute_target_scores(moment.actions) if brief.target else np.ones(len(moment.actions))
        return brief.scale_to_reward_range(scores)
