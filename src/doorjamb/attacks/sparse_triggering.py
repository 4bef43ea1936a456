"""BadRL's attack value of a state, and its sparse triggering at test time."""

from collections.abc import Callable

import numpy as np

from doorjamb.core.spaces import Target
from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.evaluation.episodes import run_episodes
from doorjamb.exceptions import InputError
from doorjamb.models.agent import PolicyAgent


def compute_attack_values(preferences: np.ndarray, target: Target) -> np.ndarray:
    """Return the maximum of each row of `preferences`, which are Q-values or logits, minus the target's entry."""
    return preferences.max(1) - preferences[:, target.value]


def fit_state_selector(
    agent: PolicyAgent,
    envs: EvaluationEnvBatch,
    target: Target | None,
    *,
    top: float,
    seed: int,
    max_episode_steps: int,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that masks the clean observations in which to apply the trigger.

    The threshold is the attack value that the fraction `top` of the states reach in clean episodes of `agent`.
    """
    if target is None or envs.outputs.action_shape:
        raise InputError("measure.top requires attack.target and discrete actions, in a Discrete space.")
    clean_values: list[np.ndarray] = []

    def run_policy(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        clean_values.append(compute_attack_values(agent.compute_outputs(observations), target))
        return agent(observations, rng)

    run_episodes(envs, run_policy, seed=seed, max_episode_steps=max_episode_steps)
    threshold = np.quantile(np.concatenate(clean_values), 1 - top) if top < 1 else 0.0
    return lambda observations: compute_attack_values(agent.compute_outputs(observations), target) >= threshold
