"""The choice between greedy and sampled actions for a policy whose file does not specify it."""

from collections.abc import Callable
from contextlib import closing
from typing import Literal, NamedTuple

import numpy as np

from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.evaluation.episodes import run_episodes
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.model import Model
from doorjamb.utils.formatting import format_number

ActionMode = Literal["greedy", "sample"]

COMPARISON_SEED = 104_729  # constant, so that the choice does not vary with the recipe's seed
VECTOR_EPISODE_COUNT, IMAGE_EPISODE_COUNT = 10, 4
MAX_EPISODE_STEPS = 1000
MIN_STANDARD_ERRORS = 1.5  # by which the other mode must exceed the default mode to replace it


class ActionModeComparison(NamedTuple):
    greedy_returns: np.ndarray
    sampled_returns: np.ndarray
    max_episode_steps: int

    def select_mode(self, default: ActionMode) -> ActionMode:
        """Return `default` unless the paired returns of the other mode are significantly higher."""
        differences = self.greedy_returns - self.sampled_returns
        if abs(differences.mean()) <= MIN_STANDARD_ERRORS * differences.std(ddof=1) / np.sqrt(len(differences)):
            return default
        return "greedy" if differences.mean() > 0 else "sample"

    def describe_returns(self) -> str:
        return (
            f"in {len(self.greedy_returns)} separate episodes of at most {self.max_episode_steps:,} steps, its mean "
            f"return was {format_number(self.greedy_returns.mean())} with greedy actions and "
            f"{format_number(self.sampled_returns.mean())} with sampled actions"
        )


def compare_action_modes(
    model: Model,
    create_envs: Callable[[int], EvaluationEnvBatch],
    *,
    reported_seed: int,
    max_episode_steps: int,
) -> ActionModeComparison:
    """Run a few episodes in each mode, on other seeds than `reported_seed`, which selection would bias."""
    count = IMAGE_EPISODE_COUNT if model.spec.inputs and model.spec.inputs.is_image else VECTOR_EPISODE_COUNT
    seed, max_steps = COMPARISON_SEED + (reported_seed == COMPARISON_SEED), min(MAX_EPISODE_STEPS, max_episode_steps)
    with closing(create_envs(count)) as envs:
        greedy, sampled = (
            run_episodes(envs, PolicyAgent(model.copy_with_spec(act=mode)), seed=seed, max_episode_steps=max_steps)
            for mode in ("greedy", "sample")
        )
    return ActionModeComparison(greedy.returns, sampled.returns, max_steps)


def describe_action_mode(model: Model) -> str:
    """Return the predicate of a sentence that says how `model` acts."""
    if model.spec.act == "sample":
        return "sampled its actions from its output distribution"
    is_continuous = model.spec.outputs is not None and model.spec.outputs.continuous
    return f"acted greedily, taking {'its mean action' if is_continuous else 'the action with the highest output'}"
