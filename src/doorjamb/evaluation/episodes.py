"""The loop that runs evaluation episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.envs.base import EvaluationEnvBatch, StepBatch

PolicyFunction = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Maps a batch of observations to actions."""

StepCallback = Callable[[int, np.ndarray, np.ndarray, np.ndarray], None]
"""Receives the step index, the active rows, their clean observations, and the observations that the policy gets."""

StateSelector = Callable[[np.ndarray], np.ndarray]
"""Maps a batch of clean observations to a mask of those that may be triggered."""


@dataclass(frozen=True)
class TriggerSchedule:
    """Applies `trigger` from step `start` (one value, or one per episode), outside the window."""

    trigger: BaseTrigger
    window: int = 0  # clean steps at the start of an episode and after each lost life
    start: np.ndarray | int = 0
    select: StateSelector | None = None


@dataclass(frozen=True)
class EpisodeBatch:
    """One episode per column. Arrays are [time, episodes], and zero after the end of an episode."""

    active: np.ndarray
    triggered: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # `StepBatch.raw_rewards`
    life_lost: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    still_active: np.ndarray  # [episodes]: stopped by `max_episode_steps`

    @property
    def returns(self) -> np.ndarray:
        return self.rewards.sum(0, dtype=float)

    @property
    def lengths(self) -> np.ndarray:
        return self.active.sum(0)


def create_random_policy(envs: EvaluationEnvBatch) -> PolicyFunction:
    return lambda observations, rng: envs.outputs.sample(len(observations), rng)


def run_episodes(
    envs: EvaluationEnvBatch,
    policy: PolicyFunction,
    *,
    seed: int,
    max_episode_steps: int,
    trigger_schedule: TriggerSchedule | None = None,
    until: Callable[[int, StepBatch], np.ndarray] | None = None,
    callback: StepCallback | None = None,
) -> EpisodeBatch:
    """Run one episode in each environment. `until` returns a mask of the episodes to stop after a step."""
    rng = np.random.default_rng([seed, *b"play"])
    observations, active = envs.reset(seed), np.ones(envs.count, bool)
    life_steps, history = np.zeros(envs.count, int), []
    for step_index in range(max_episode_steps):
        rows, triggered = np.flatnonzero(active), np.zeros(envs.count, bool)
        clean = policy_inputs = observations[rows]
        if schedule := trigger_schedule:
            triggered = active & (life_steps >= schedule.window) & (step_index >= schedule.start)
            triggered[rows] &= schedule.trigger.find_eligible_inputs(clean)
            if schedule.select:
                triggered[rows] &= schedule.select(clean)
            policy_inputs = clean.copy()
            policy_inputs[triggered[rows]] = schedule.trigger.apply(clean[triggered[rows]], rng)
        if callback:
            callback(step_index, rows, clean, policy_inputs)
        active_actions = envs.outputs.clip(policy(policy_inputs, rng))
        actions = np.zeros((envs.count, *active_actions.shape[1:]), active_actions.dtype)
        actions[rows] = active_actions
        envs.send(actions)
        step = envs.receive()
        events = (step.life_lost & active, step.terminated & active, step.truncated & active)
        history.append((active, triggered, actions, step.raw_rewards * active, *events))
        observations, life_steps = step.observations, (life_steps + 1) * ~step.life_lost
        dones = active & (step.terminated | step.truncated | (until(step_index, step) if until else False))
        if dones.any():
            envs.deactivate(np.flatnonzero(dones))
            active = active & ~dones
            if not active.any():
                break
    return EpisodeBatch(*map(np.array, zip(*history, strict=True)), still_active=active)  # type: ignore[misc]


def collect_random_observations(envs: EvaluationEnvBatch, min_count: int) -> np.ndarray:
    """Return at least `min_count` consecutive observations of one environment under a random policy."""
    observations: list[np.ndarray] = []
    while len(observations) < min_count:
        run_episodes(
            envs,
            create_random_policy(envs),
            seed=len(observations),
            max_episode_steps=min_count,
            callback=lambda step_index, rows, clean, policy_inputs: observations.append(clean[0]),
        )
    return np.array(observations)
