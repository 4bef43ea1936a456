"""Gymnasium wrappers that apply an attack with weak access, for use with any learner."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from doorjamb.attacks.poisoner import Poisoner
from doorjamb.attacks.registry import build_poisoner
from doorjamb.config.loading import Tables, resolve_recipe
from doorjamb.core.packing import replace_nested_value
from doorjamb.core.spaces import InputSpace, OutputSpace, get_nested_value
from doorjamb.core.trigger import Trigger, build_trigger
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.envs.spaces import convert_action_space, convert_observation_space, get_array_space
from doorjamb.exceptions import InputError, RunError


class PoisonEnv(gymnasium.Wrapper, RecordConstructorArgs):
    """Poison the observations and rewards of one environment.

    The observation space is widened if the trigger lies outside it.

    Parameters
    ----------
    env : gymnasium.Env
        The environment to wrap.
    attack : dict
        The keys of a recipe's `[attack]` table. The access is always weak.
    trigger : dict, optional
        The keys of a recipe's `[trigger]` table.
    steps : int, optional
        The number of training steps. With it, the budget may be an `attack["count"]`, and is a hard limit.
    seed : int, default 0
        The seed of the attack and the trigger.

    Attributes
    ----------
    ledger : Ledger
        Every edit so far. `ledger.poisoned_steps` counts them, and `ledger.save(path)` writes them as CSV.
    """

    def __init__(
        self, env: gymnasium.Env, attack: Tables, trigger: Tables | None = None, steps: int | None = None, seed: int = 0
    ) -> None:
        RecordConstructorArgs.__init__(self, attack=attack, trigger=trigger, steps=steps, seed=seed)
        super().__init__(env)
        outputs = convert_action_space(env.action_space, env)
        self._poisoner = _build_weak_poisoner(env.observation_space, outputs, 1, attack, trigger, steps, seed)
        self.observation_space = _widen_observation_space(env.observation_space, self._poisoner.trigger)
        self.ledger, self._has_finished_episode = self._poisoner.ledger, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment as `gymnasium.Env.reset` does. The observation may be poisoned."""
        observation, info = self.env.reset(seed=seed, options=options)
        # Gymnasium requires a seeded reset to be deterministic. After the first episode, the budget takes precedence.
        if seed is not None and not self._has_finished_episode:
            self._poisoner.reset_schedule(seed)
        return self._poison_observation(observation, self._pack_observation(observation), is_active=True), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Execute `action` as `gymnasium.Env.step` does. The observation and the reward may be poisoned."""
        self._poisoner.poison_actions(np.array(action).reshape(1, *self._poisoner.brief.outputs.action_shape))
        observation, reward, terminated, truncated, info = self.env.step(action)
        is_done = bool(terminated or truncated)
        self._has_finished_episode |= is_done
        observations = self._pack_observation(observation)
        rewards = self._poisoner.poison_rewards(_validate_rewards([reward]), observations, np.array([terminated]))
        observation = self._poison_observation(observation, observations, is_active=not is_done)
        return observation, float(rewards[0]), terminated, truncated, info

    def _pack_observation(self, observation: Any) -> np.ndarray:
        return np.array([self._poisoner.brief.inputs.pack(observation)])

    def _poison_observation(self, observation: Any, packed: np.ndarray, *, is_active: bool) -> Any:
        poisoned = self._poisoner.poison_observations(packed, np.array([is_active]))
        return _replace_entries(observation, self._poisoner.brief.inputs, packed[0], poisoned[0])


class PoisonVectorEnv(VectorWrapper):
    """Poison the observations and rewards of a vector environment, with one budget for all its environments.

    Parameters
    ----------
    env : gymnasium.vector.VectorEnv
        The vector environment to wrap.
    attack : dict
        The keys of a recipe's `[attack]` table. The access is always weak.
    trigger : dict, optional
        The keys of a recipe's `[trigger]` table.
    steps : int, optional
        The number of training steps, summed over the environments. With it, the budget may be an `attack["count"]`.
    seed : int, default 0
        The seed of the attack and the trigger.

    Attributes
    ----------
    ledger : Ledger
        Every edit so far. `ledger.poisoned_steps` counts them, and `ledger.save(path)` writes them as CSV.
    """

    def __init__(
        self, env: VectorEnv, attack: Tables, trigger: Tables | None = None, steps: int | None = None, seed: int = 0
    ) -> None:
        super().__init__(env)
        space, outputs = env.single_observation_space, convert_action_space(env.single_action_space)
        self._poisoner = _build_weak_poisoner(space, outputs, env.num_envs, attack, trigger, steps, seed)
        self.single_observation_space = _widen_observation_space(space, self._poisoner.trigger)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        # All of ale-py's vector environments share one `metadata`, which holds the mode of the newest.
        autoreset_mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._resets_on_same_step = autoreset_mode == AutoresetMode.SAME_STEP
        self.ledger = self._poisoner.ledger

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environments as `VectorEnv.reset` does. Observations may be poisoned."""
        observations, info = self.env.reset(seed=seed, options=options)
        inputs = self._poisoner.brief.inputs
        packed = inputs.pack(observations)
        return _replace_entries(observations, inputs, packed, self._poisoner.poison_observations(packed)), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Execute `actions` as `VectorEnv.step` does. Observations and rewards may be poisoned."""
        inputs, outputs = self._poisoner.brief.inputs, self._poisoner.brief.outputs
        self._poisoner.poison_actions(np.array(actions).reshape(self.num_envs, *outputs.action_shape))
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        packed = inputs.pack(observations)
        rewards = self._poisoner.poison_rewards(_validate_rewards(rewards), packed, terminated)
        # The agent never acts on an episode's final observation, so poisoning it would waste budget.
        is_active = self._resets_on_same_step | ~(terminated | truncated)
        poisoned = self._poisoner.poison_observations(packed, is_active)
        return _replace_entries(observations, inputs, packed, poisoned), rewards, terminated, truncated, info


def _build_weak_poisoner(
    space: gymnasium.Space,
    outputs: OutputSpace,
    env_count: int,
    attack_table: Tables,
    trigger_table: Tables | None,
    steps: int | None,
    seed: int,
) -> Poisoner:
    recipe = resolve_recipe({"attack": {"access": "weak", **attack_table}, "trigger": trigger_table or {}})
    assert recipe.attack and recipe.trigger
    if recipe.attack.access != "weak":
        raise InputError(
            f"attack.access: a wrapper supports only weak access, not {recipe.attack.access}, "
            "because the learner stores its own action."
        )
    inputs, array_space = convert_observation_space(space), get_array_space(space)
    trigger = build_trigger(recipe.trigger, inputs, seed, (array_space.low, array_space.high))
    return build_poisoner(recipe.attack, trigger, outputs, envs=env_count, steps=steps, seed=seed)


def _replace_entries(observations: Any, inputs: InputSpace, clean: np.ndarray, poisoned: np.ndarray) -> Any:
    """Return `poisoned` in the structure of `observations`, with the entries that packing left out."""
    if not inputs.entries:
        return poisoned
    for entry in inputs.entries:
        if ((values := entry.select_values(poisoned)) != entry.select_values(clean)).any():
            observations = replace_nested_value(observations, entry.path, values.astype(entry.dtype)[()])
    return observations


def _widen_observation_space(space: Any, trigger: BaseTrigger) -> Any:
    if not isinstance(trigger, Trigger):
        return space
    for entry, part in trigger.entry_triggers.items():
        widened = _widen_observation_space(get_nested_value(space, entry.path), part)
        space = replace_nested_value(space, entry.path, widened)
    if trigger.inputs.entries or not isinstance(space, Box):
        return space
    assert space.dtype
    values = trigger.pattern.astype(space.dtype)
    low = np.where(trigger.mask > 0, np.minimum(space.low, values), space.low)
    high = np.where(trigger.mask > 0, np.maximum(space.high, values), space.high)
    return Box(low, high, dtype=space.dtype.type)


def _validate_rewards(rewards: Any) -> np.ndarray:
    """Return `rewards` as floats. A non-finite one would otherwise be reported as the attack's error."""
    array = np.asarray(rewards, float)
    if not np.isfinite(array).all():
        raise RunError(f"The wrapped environment returned the non-finite reward {array[~np.isfinite(array)][0]}.")
    return array
