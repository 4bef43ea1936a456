"""Returns and advantages. Arrays have shape [T, N]: time steps by environments."""

import numpy as np


def compute_discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return `sums` with `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, and 0 after the last step."""
    sums = np.empty_like(terms)
    next_sum: np.ndarray | float = 0.0
    for t in reversed(range(len(terms))):
        next_sum = sums[t] = terms[t] + discounts[t] * next_sum
    return sums


def compute_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    bootstrap_values: np.ndarray,
    dones: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Return generalised advantage estimates.

    `dones` marks the steps at which a return ends, including the last step of the rollout. At those steps
    `bootstrap_values` is 0 after termination, and the critic's estimate for the next state after truncation.
    """
    next_values = np.where(dones, bootstrap_values, np.roll(values, -1, axis=0))
    td_errors = rewards + gamma * next_values - values
    return compute_discounted_sums(td_errors, gamma * gae_lambda * ~dones)
