"""The experience that a learner stores between updates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from doorjamb.training.returns import compute_discounted_sums


@dataclass
class Rollout:
    """The experience of one update. Arrays have shape [time, environments, ...].

    Attributes
    ----------
    first_step : int
        The number of environment steps before this rollout.
    gamma : float
        The learner's discount factor.
    observations : numpy.ndarray
        The observations on which the agent acted.
    actions : numpy.ndarray
        The actions that the learner trains on.
    rewards : numpy.ndarray
        The rewards that the learner trains on, in the environment's units.
    ends : numpy.ndarray
        True where a return ends: at the end of an episode, at a lost life, and in the last row.
    bootstrap_values : numpy.ndarray
        Where `ends` is true, the critic's estimate for the next state; 0 after termination and everywhere else.
    outputs : numpy.ndarray
        The policy's logits or action means.
    values : numpy.ndarray
        The critic's estimates, in the environment's units.
    compute_outputs : callable or None
        Maps a batch of observations to the current policy's logits or action means.
    """

    first_step: int
    gamma: float
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    bootstrap_values: np.ndarray
    outputs: np.ndarray
    values: np.ndarray
    compute_outputs: Callable[[np.ndarray], np.ndarray] | None = None

    def returns(self) -> np.ndarray:
        """Compute the discounted return from each step, bootstrapped by the critic where it is truncated.

        Returns
        -------
        numpy.ndarray
            The returns, with shape [time, environments].
        """
        return compute_discounted_sums(self.rewards + self.gamma * self.bootstrap_values, self.gamma * ~self.ends)


RolloutTransform = Callable[[Rollout], np.ndarray]
"""Edits a rollout in place, and returns a [time, environments] mask of the observations that it changed."""
