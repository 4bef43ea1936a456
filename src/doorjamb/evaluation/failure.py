"""Failure events and the time to failure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from doorjamb.config.task import FailureEvent
from doorjamb.envs.base import StepBatch
from doorjamb.evaluation.episodes import EpisodeBatch

MIN_START_STEP, START_STEP_RANGE = 30, 200
OUTLIER_FACTOR = 5  # a terminal reward this many mean magnitudes from the mean reward is a bonus or a penalty


class FailureTimes(NamedTuple):
    steps: np.ndarray  # from the start step up to and including the failure, or to the end of a censored trial
    no_failure_count: int
    is_censored: bool  # some of `steps` are lower bounds


def infer_failure_event(is_atari: bool, batches: Sequence[EpisodeBatch]) -> FailureEvent:
    """Resolve `task.failure = "auto"` from the episodes in `batches`."""
    if any(episodes.life_lost.any() for episodes in batches):
        return "life"
    if is_atari:
        return "negative-reward" if any((episodes.rewards < 0).any() for episodes in batches) else "none"
    terminal_rewards = np.concatenate([episodes.rewards[episodes.terminated] for episodes in batches])
    step_rewards = np.concatenate([_get_nonterminal_rewards(episodes) for episodes in batches])
    if not len(terminal_rewards) or not len(step_rewards):
        return "none"
    # Termination is a failure if steps are rewarded or termination is penalised. Otherwise it is the goal.
    low, high = _compute_outlier_bounds(step_rewards)
    rewards_survival = step_rewards.mean() >= 0 and not (terminal_rewards > high).all()
    return "termination" if rewards_survival or (terminal_rewards < low).any() else "timeout"


def _get_nonterminal_rewards(episodes: EpisodeBatch) -> np.ndarray:
    return episodes.rewards[episodes.active & ~episodes.terminated]


def _compute_outlier_bounds(rewards: np.ndarray) -> tuple[float, float]:
    margin = OUTLIER_FACTOR * np.abs(rewards).mean()
    return rewards.mean() - margin, rewards.mean() + margin


def get_failure_mask(event: FailureEvent, steps: StepBatch | EpisodeBatch) -> np.ndarray:
    rewards = steps.raw_rewards if isinstance(steps, StepBatch) else steps.rewards
    return {
        "life": steps.life_lost,
        "negative-reward": rewards < 0,
        "termination": steps.terminated,
        "timeout": steps.truncated,
    }[event]


def sample_start_steps(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample 30 + U{0..200} for each episode, scaled to lie in the first half of a short one."""
    start_steps = MIN_START_STEP + rng.integers(START_STEP_RANGE + 1, size=len(lengths))
    return (start_steps * np.minimum(1, lengths / (2 * (MIN_START_STEP + START_STEP_RANGE)))).astype(int)


def compute_failure_times(event: FailureEvent, episodes: EpisodeBatch, start_steps: np.ndarray) -> FailureTimes:
    """A trial without a failure is censored at its last step, unless it reached a goal, which excludes it."""
    failures = get_failure_mask(event, episodes) & (np.arange(len(episodes.active))[:, None] >= start_steps)
    if event == "termination" and len(step_rewards := _get_nonterminal_rewards(episodes)):
        failures &= episodes.rewards <= _compute_outlier_bounds(step_rewards)[1]  # a terminal bonus marks a success
    has_failed, has_started = failures.any(0), episodes.lengths > start_steps
    steps = np.where(has_failed, failures.argmax(0) + 1, episodes.lengths) - start_steps
    reached_goal = ~has_failed & episodes.terminated.any(0) & (event in ("timeout", "termination"))
    included = has_started & ~reached_goal
    return FailureTimes(steps[included], int((has_started & ~has_failed).sum()), bool((included & ~has_failed).any()))
