"""Detecting that an agent was trained under VecNormalize, which its zip does not record."""

from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Box

from doorjamb.exceptions import InputError
from doorjamb.models.formats.sb3.archive import NORMALIZED_KEY, Sb3Archive
from doorjamb.models.model import Model

if TYPE_CHECKING:
    from doorjamb.models.policy import EnvDescription

# Thresholds on `compute_log_likelihood_ratio`. On trajectories of 23 Zoo agents, normalised observations exceeded
# them in 0.4%, 4% and 19% of steps, and raw ones in 79%, 94% and 97%.
DECISIVE_LOG_RATIO, PROBABLE_LOG_RATIO, PLAUSIBLE_LOG_RATIO = 8, 3, -2
RELATIVE_STEP = 0.02
RESET_SAMPLE_COUNT = 200
EPISODE_STEP_RANGE = (1000, 5000)


def has_vec_normalize_evidence(archive: Sb3Archive, space: Box) -> bool:
    """Return whether the archive alone shows that the agent's observations went through VecNormalize."""
    if archive.data.get(NORMALIZED_KEY):
        return True
    if not archive.is_off_policy:  # on-policy algorithms set `_last_original_obs` only under VecNormalize
        if archive.data.get("_last_original_obs") is None:
            return False
        # Integer observations mean that it normalised only rewards.
        return not archive.data.get("_last_obs") or archive.read_observations("_last_obs").dtype.kind == "f"
    if (pair := archive.read_last_observations()) is None:
        return False
    last, original = pair
    is_out_of_bounds = [((each < space.low - 1e-4) | (each > space.high + 1e-4)).any() for each in pair]
    return bool(last.dtype != original.dtype or (is_out_of_bounds[0] and not is_out_of_bounds[1]))


def validate_raw_observations(model: Model, env: EnvDescription) -> None:
    """Refuse an off-policy agent that needs normalised observations.

    Its last two observations often decide the question. Otherwise it must reproduce its training returns.
    """
    recorded = model.recorded_observations
    if not (recorded and recorded.last_pair) or recorded.last_pair[0].dtype.kind != "f":
        return
    last, original, examples = (_flatten_rows(array) for array in (*recorded.last_pair, env.example_inputs))
    if last.shape[1] != examples.shape[1] or np.array_equal(last, original):
        return
    log_ratios = compute_log_likelihood_ratio(last, original, examples)
    if np.median(log_ratios) > DECISIVE_LOG_RATIO:
        return
    relative_return = _measure_relative_return(model, env, np.array(recorded.last_episodes))
    if relative_return is None:
        is_plausible = log_ratios > PLAUSIBLE_LOG_RATIO
        is_raw = is_plausible.all() or _are_initial_observations(last[~is_plausible], examples, env)
    else:
        is_raw = relative_return > (0.25 if np.median(log_ratios) > PROBABLE_LOG_RATIO else 0.75)
    if not is_raw:
        raise build_missing_statistics_error(model.name)


def compute_log_likelihood_ratio(last: np.ndarray, original: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Compare, for each row, that `last` is one step after `original` against that it is standardised.

    Both hypotheses use Student's t with 3 degrees of freedom. The consecutive `examples` give the size of a step.
    """
    is_varying = np.ptp(examples, axis=0) > 0
    step_scale = np.hypot(np.sqrt(np.square(np.diff(examples, axis=0)).mean(0)), RELATIVE_STEP * original) + 1e-9
    log_density_raw = -np.log(step_scale) - 2 * np.log1p(np.square((last - original) / step_scale) / 3)
    log_density_standardized = -2 * np.log1p(np.square(last) / 3)
    return (log_density_raw - log_density_standardized)[:, is_varying].sum(1)


def _measure_relative_return(model: Model, env: EnvDescription, episodes: np.ndarray) -> float | None:
    """Return the mean return on a scale from 0 (random actions) to 1 (training), or None if those are too close."""
    if len(episodes) < 2:
        return None
    training_returns, lengths = episodes.T
    if not lengths.max() <= EPISODE_STEP_RANGE[1]:
        return None
    max_episode_steps = int(max(lengths.max(), EPISODE_STEP_RANGE[0]))
    random_returns = env.measure_returns(None, max_episode_steps)
    improvement = training_returns.mean() - random_returns.mean()
    if not improvement > max(2 * random_returns.std(), training_returns.std()):
        return None
    returns = env.measure_returns(model.copy_with_spec(act="greedy"), max_episode_steps)
    return float((returns.mean() - random_returns.mean()) / improvement)


def _are_initial_observations(observations: np.ndarray, examples: np.ndarray, env: EnvDescription) -> bool:
    """Return whether all `observations` lie within the usual spacing of sampled initial observations."""
    from scipy.spatial.distance import cdist

    scale = examples.std(0) + 1e-6
    initial = _flatten_rows(env.sample_initial_observations(RESET_SAMPLE_COUNT)) / scale
    max_neighbor_distance = np.sort(cdist(initial, initial), axis=1)[:, 1].max()
    return bool(cdist(observations / scale, initial).min(1).max() <= 1.5 * max_neighbor_distance + 1e-3)


def _flatten_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).astype(np.float64)


def build_missing_statistics_error(name: str) -> InputError:
    return InputError(
        f"model.normalize: {name} shows signs of training under VecNormalize, whose statistics are not in the zip. "
        "Add --set model.normalize=vecnormalize.pkl, with the file that VecNormalize.save wrote; it is read without "
        "running its code. If observations were not normalised, add --set model.normalize=none."
    )
