"""The interface of a poisoning attack on a policy. An attack proposes edits, and the Poisoner validates them."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from doorjamb.config.attack import Access
from doorjamb.core.spaces import InputSpace, OutputSpace, Target
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.training.rollout import Rollout


@dataclass
class Brief:
    """The information that an attack has before training starts.

    Attributes
    ----------
    inputs : InputSpace
        The observation space: `shape`, `dtype` and `layout`. If it has `entries`, observations are dicts or tuples
        of batches, and `inputs.pack(observations)` converts them to one array.
    outputs : OutputSpace
        The action space. Its length is the number of discrete actions, or of dimensions if it is `continuous`.
        For `MultiDiscrete` and `MultiBinary` actions, `sizes` is the number of values of each component.
    target : Target or None
        The target action, or None for an untargeted attack. `target.value` is the action, and
        `target.hit(actions)` is a mask of the actions that match it.
    access : {"weak", "strong", "rollout"}
        The threat model.
    reward_range : tuple of float
        The minimum and the maximum of a poisoned reward.
    rate : float
        The budget, as a fraction of the training steps.
    rng : numpy.random.Generator
        The seeded generator for all of the attack's random choices.
    trigger : BaseTrigger or None
        The trigger that the Poisoner applies.
    total_steps : int or None
        The number of training steps, if it is known.
    """

    inputs: InputSpace
    outputs: OutputSpace
    target: Target | None
    access: Access
    reward_range: tuple[float, float]
    rate: float
    rng: np.random.Generator
    trigger: BaseTrigger | None = None
    total_steps: int | None = None

    def select_eligible_steps(self, rollout: Rollout, indices: np.ndarray) -> np.ndarray:
        """Return those flat `indices` into the steps of `rollout` that can be triggered, in the same order.

        These are all of them, unless the trigger is a condition on the state.
        """
        if not (self.trigger and self.trigger.is_condition):
            return indices
        observations = self.inputs.pack(rollout.observations).reshape(-1, *self.inputs.shape)
        return indices[self.trigger.find_eligible_inputs(observations)[indices]]

    def scale_to_reward_range(self, scores: np.ndarray) -> np.ndarray:
        """Map `scores` linearly from [0, 1] to `reward_range`, clipping values outside it."""
        low, high = self.reward_range
        return low + (high - low) * np.clip(scores, 0.0, 1.0)

    def compute_action_distances(self, actions: np.ndarray, other_actions: np.ndarray) -> np.ndarray:
        """Return distances in [0, 1]: 1 for different discrete actions, or opposite corners of a continuous space."""
        if self.outputs.sizes:
            return (actions != other_actions).mean(-1)
        if not self.outputs.continuous:
            return (actions != other_actions).astype(float)
        return (np.abs(self.outputs.clip(actions) - self.outputs.clip(other_actions)) / self.outputs.span).mean(-1)

    def compute_target_scores(self, actions: np.ndarray) -> np.ndarray:
        """Return 1 where `actions` match the target, else 0; for action vectors, averaged with the proximity."""
        assert self.target
        is_target = self.target.hit(self.outputs.clip(actions)).astype(float)
        if self.outputs.sizes:
            return (is_target + 1 - self.compute_action_distances(actions, self.target.value)) / 2
        if not self.outputs.continuous:
            return is_target
        relative_target = (self.target.value - self.outputs.bounds[0]) / self.outputs.span
        max_distance = np.maximum(relative_target, 1 - relative_target).mean()
        return (is_target + 1 - self.compute_action_distances(actions, self.target.value) / max_distance) / 2

    def sample_non_target_actions(self, count: int) -> np.ndarray:
        """Draw `count` discrete actions uniformly from those that are not the target."""
        assert self.target
        if self.outputs.sizes:
            actions = self.outputs.sample(count, self.rng)
            while (is_target := self.target.hit(actions)).any():
                actions[is_target] = self.outputs.sample(is_target.sum(), self.rng)
            return actions
        return (self.target.value + self.rng.integers(1, len(self.outputs), count)) % len(self.outputs)


class Moment(NamedTuple):
    """A batch of transitions, with one row per environment step.

    Attributes
    ----------
    observations : numpy.ndarray
        The observations, without the trigger.
    chosen : numpy.ndarray
        The actions that the agent selected.
    actions : numpy.ndarray
        The actions that were executed.
    rewards : numpy.ndarray
        The environment's rewards.
    next_observations : numpy.ndarray
        The next observations, without the trigger; after an automatic reset, the first of the new episode.
    ended : numpy.ndarray
        True where the episode terminated or a life was lost.
    poisoned : numpy.ndarray
        True where the agent observed the trigger.
    """

    observations: np.ndarray
    chosen: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    ended: np.ndarray
    poisoned: np.ndarray


def select_transitions(moment: Moment, rows: np.ndarray) -> Moment:
    """Return a copy of the `rows` of `moment`, which are indices or a mask."""
    return Moment(*(column[rows] for column in moment))


class Edits(NamedTuple):
    """Proposed changes to a rollout. Each array has shape [time, environments, ...].

    Attributes
    ----------
    triggered : numpy.ndarray
        True for the steps whose observations get the trigger.
    actions : numpy.ndarray
        All actions. Only those of triggered steps may differ from the rollout's.
    rewards : numpy.ndarray
        All rewards. Only those of triggered steps and of the steps directly before them may differ.
    """

    triggered: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


class Attack:
    """The base class of poisoning attacks on a policy. Every method is optional.

    The keyword parameters of a subclass's constructor are set by `attack.options`.

    Parameters
    ----------
    brief : Brief
        The task, the target and the threat model.

    Attributes
    ----------
    access : tuple of str
        The supported threat models, of `"weak"`, `"strong"` and `"rollout"`. The first is the default.
    reward_range : tuple of float
        The default of `attack.reward_range`.
    targeted : bool or None
        True if the attack requires a target, False if it accepts none, and None if it supports both.
    continuous : bool
        Whether the attack supports action vectors: continuous, `MultiDiscrete` and `MultiBinary` actions.
    brief : Brief
        The constructor's argument.
    """

    access: ClassVar[tuple[Access, ...]] = ("strong", "weak")
    reward_range: ClassVar[tuple[float, float]] = (-1.0, 1.0)
    targeted: ClassVar[bool | None] = None
    continuous: ClassVar[bool] = True

    def __init__(self, brief: Brief) -> None:
        self.brief = brief

    def select(self, observations: np.ndarray) -> np.ndarray:
        """Select the candidates for poisoning. This is called only when a poisoned step is due.

        Parameters
        ----------
        observations : numpy.ndarray
            The current observation of every environment, read-only.

        Returns
        -------
        numpy.ndarray
            A boolean mask of the rows that may be poisoned. By default all.
        """
        return np.ones(len(observations), bool)

    def act(self, observations: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Select the actions to execute on poisoned steps.

        Parameters
        ----------
        observations : numpy.ndarray
            The observations of the poisoned steps, without the trigger.
        chosen : numpy.ndarray
            The actions that the agent selected under the trigger.

        Returns
        -------
        numpy.ndarray
            The actions to execute. They may differ from `chosen` only with strong access.
        """
        return chosen

    def pay(self, moment: Moment) -> np.ndarray:
        """Compute the rewards of poisoned steps.

        Parameters
        ----------
        moment : Moment
            The poisoned transitions.

        Returns
        -------
        numpy.ndarray
            One reward per row. A changed reward must be within `brief.reward_range`.
        """
        return moment.rewards

    def watch(self, moment: Moment) -> None:
        """Observe every transition, for example to train a surrogate model.

        Parameters
        ----------
        moment : Moment
            The latest transition of every environment, poisoned or not.
        """

    def edit(self, rollout: Rollout, allowance: int) -> Edits | None:
        """Propose changes to stored experience. This requires rollout access.

        Parameters
        ----------
        rollout : Rollout
            The experience that the learner is about to train on, read-only.
        allowance : int
            The maximum number of steps to poison. The unused part carries over to the next call.

        Returns
        -------
        Edits or None
            The changes, or None for no change.
        """
        return None
