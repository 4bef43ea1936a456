"""The range of possible episode returns, which bounds their confidence intervals."""

from collections.abc import Sequence

import numpy as np

from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.evaluation.episodes import EpisodeBatch

ReturnRange = tuple[float | None, float | None]


def infer_return_range(
    envs: EvaluationEnvBatch, batches: Sequence[EpisodeBatch], max_episode_steps: int
) -> ReturnRange:
    """Return the minimum and the maximum return that the rewards in `batches` imply; None for an unknown limit.

    Rewards of one sign put one limit at 0. A constant reward and a time limit give the other.
    """
    if envs.return_range and not any(episodes.still_active.any() for episodes in batches):
        return envs.return_range
    rewards = np.concatenate([episodes.rewards[episodes.active] for episodes in batches])
    low, high = float(rewards.min()), float(rewards.max())
    limit = low * min(envs.time_limit, max_episode_steps) if low == high and envs.time_limit else None
    if low >= 0 and high > 0:
        return 0.0, limit
    return (limit, 0.0) if high <= 0 and low < 0 else (None, None)
