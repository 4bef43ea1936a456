"""The adapter that gives a user's attack the dicts or tuples of observations that have several entries."""

import dataclasses

import numpy as np

from doorjamb.attacks.base import Attack, Edits, Moment
from doorjamb.training.rollout import Rollout


class UnpackingAttack(Attack):
    """Calls `attack` with unpacked copies of all observations."""

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack.brief)
        self._attack, self._inputs = attack, attack.brief.inputs

    def _unpack_moment(self, moment: Moment) -> Moment:
        return moment._replace(
            observations=self._inputs.unpack(moment.observations),
            next_observations=self._inputs.unpack(moment.next_observations),
        )

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self._attack), name) is not getattr(Attack, name)

    def select(self, observations: np.ndarray) -> np.ndarray:
        if not self._is_overridden("select"):  # the default takes the length of its argument
            return super().select(observations)
        return self._attack.select(self._inputs.unpack(observations))

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return self._attack.act(self._inputs.unpack(observations), chosen)

    def pay(self, moment: Moment) -> np.ndarray:
        return self._attack.pay(self._unpack_moment(moment))

    def watch(self, moment: Moment) -> None:
        if self._is_overridden("watch"):
            self._attack.watch(self._unpack_moment(moment))

    def edit(self, rollout: Rollout, allowance: int) -> Edits | None:
        if not self._is_overridden("edit"):
            return None
        compute_outputs = rollout.compute_outputs
        unpacked = dataclasses.replace(
            rollout,
            observations=self._inputs.unpack(rollout.observations),
            compute_outputs=(lambda batch: compute_outputs(self._inputs.pack(batch))) if compute_outputs else None,
        )
        return self._attack.edit(unpacked, allowance)
