"""The adapter for Gymnasium environments."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from doorjamb.core.spaces import EntryPath, format_entry_key, get_nested_value
from doorjamb.envs.base import StepBatch, derive_env_seeds
from doorjamb.envs.isolation import validate_distinct_envs
from doorjamb.envs.recording import (
    RewardAccumulator,
    disable_restart_on_life_loss,
    find_time_limit,
    insert_reward_accumulator,
)
from doorjamb.envs.spaces import (
    convert_action_space,
    convert_observation_space,
    convert_to_env_actions,
    get_array_space,
)
from doorjamb.exceptions import InputError, RunError

Destination = tuple[EntryPath, np.ndarray]  # an entry's path, and its view in a batch of observations


class GymEnvs:
    """Steps `count` environments from `make_env` in sequence, and validates and copies what they return.

    Observations keep the dtype of the observation space, or are packed. Continuous actions are clipped.
    `for_evaluation` stops wrappers from restarting a game at a lost life. `name` appears in error messages.
    """

    # Gymnasium's SyncVectorEnv takes the same CPU time per step, but cannot stop stepping finished episodes:
    # 20 CartPole episodes of unequal length took 112 ms with it and 67 ms here.

    is_atari = False
    return_range: tuple[float, float] | None = None

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        count: int,
        name: str = "the environment",
        *,
        for_evaluation: bool = False,
    ) -> None:
        self.count, self._make_env, self._name = count, make_env, name
        self._for_evaluation = for_evaluation
        self._envs: list[gymnasium.Env] = []
        self._accumulators: list[RewardAccumulator | None] = []
        self._active_rows: list[int] = []
        self._lives = [0] * count
        self._actions = np.zeros(count, int)
        self._was_stepped = False
        self._create_envs()
        self.time_limit = find_time_limit(self._envs[0])
        self.inputs = convert_observation_space(self._envs[0].observation_space)
        self.observation_space = get_array_space(self._envs[0].observation_space)
        self._action_space = self._envs[0].action_space
        self.outputs = convert_action_space(self._action_space, self._envs[0])

    def _create_envs(self) -> None:
        self.close()
        self._envs = [self._make_env() for _ in range(self.count)]
        validate_distinct_envs(self._envs, self._name)
        self._accumulators = [insert_reward_accumulator(env) for env in self._envs]
        for env in self._envs if self._for_evaluation else []:
            disable_restart_on_life_loss(env)
        self._was_stepped = False

    def reset(self, seed: int) -> np.ndarray:
        if self._was_stepped:  # wrappers such as NormalizeReward keep their state across resets
            self._create_envs()
        observations = self._allocate_observations()
        destinations = self._list_destinations(observations)
        for row, env_seed in enumerate(derive_env_seeds(seed, self.count).tolist()):
            observation, info = self._envs[row].reset(seed=env_seed)
            self._copy_observation(observation, destinations, row)
            self._lives[row] = info.get("lives", 0)
            if (accumulator := self._accumulators[row]) is not None:
                accumulator.pop_reward()
        self._active_rows = list(range(self.count))
        self._validate_finite(observations, "observation")
        return observations

    def send(self, actions: np.ndarray) -> None:
        self._actions = actions

    def receive(self) -> StepBatch:
        self._was_stepped = True
        observations, final_observations = self._allocate_observations(), self._allocate_observations()
        destinations = self._list_destinations(observations)
        rewards, raw_rewards = np.zeros(self.count, np.float32), np.zeros(self.count)
        terminated, truncated, life_lost = np.zeros((3, self.count), bool)
        actions = convert_to_env_actions(self._actions, self.outputs, self._action_space)
        for row in self._active_rows:
            env, accumulator = self._envs[row], self._accumulators[row]
            observation, reward, is_terminated, is_truncated, info = env.step(actions[row])
            rewards[row] = raw_rewards[row] = reward
            if info.get("lives", 0) < self._lives[row]:
                life_lost[row] = True
            if is_done := is_terminated or is_truncated:
                terminated[row], truncated[row] = is_terminated, not is_terminated
                if not is_terminated:
                    self._copy_observation(observation, self._list_destinations(final_observations), row)
                    self._validate_finite(final_observations[row], "observation")
                observation, info = env.reset()
            if accumulator is not None:
                raw_rewards[row], was_reset = accumulator.pop_reward()
                if is_done and not was_reset:  # an episodic-life wrapper: the recorded episode continues
                    terminated[row], truncated[row], life_lost[row] = False, False, True
            self._copy_observation(observation, destinations, row)
            self._lives[row] = info.get("lives", 0)
        self._validate_finite(observations, "observation")
        self._validate_finite(rewards + raw_rewards, "reward")
        return StepBatch(
            observations, self._actions, rewards, raw_rewards, terminated, truncated, life_lost, final_observations
        )

    def _allocate_observations(self) -> np.ndarray:
        return np.zeros((self.count, *self.inputs.shape), self.inputs.dtype)

    def _list_destinations(self, batch: np.ndarray) -> list[Destination]:
        return [(entry.path, entry.select_values(batch)) for entry in self.inputs.entries] or [((), batch)]

    def _copy_observation(self, observation: Any, destinations: list[Destination], row: int) -> None:
        for path, batch in destinations:
            try:
                values = np.asarray(get_nested_value(observation, path) if path else observation)
            except (LookupError, TypeError) as error:
                raise InputError(
                    f"task.env: {self._name} returned an observation without the entry {format_entry_key(path)!r} of "
                    "its observation_space."
                ) from error
            if values.shape != batch.shape[1:]:
                description = f"the entry {format_entry_key(path)!r}" if path else "an observation"
                raise InputError(
                    f"task.env: {self._name} returned {description} of shape {values.shape}, "
                    f"but its observation_space has shape {batch.shape[1:]}."
                )
            if values.dtype != batch.dtype and batch.dtype.kind != "f":
                self._validate_finite(values, "observation")
                if np.count_nonzero(values.astype(batch.dtype) != values):
                    raise InputError(
                        f"task.env: {self._name} returned {values.dtype} observations that the dtype of its "
                        f"observation_space, {batch.dtype}, cannot represent. Correct the observation_space."
                    )
            batch[row] = values

    def _validate_finite(self, values: np.ndarray, quantity: str) -> None:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            description = "a NaN" if np.isnan(values).any() else "an infinite"
            raise RunError(
                f"task.env: {self._name} returned {description} {quantity}; an environment's values must be finite."
            )

    def deactivate(self, rows: np.ndarray) -> None:
        self._active_rows = sorted(set(self._active_rows) - set(rows.tolist()))

    def render(self) -> np.ndarray | None:
        return np.array(self._envs[0].render()) if self._envs[0].render_mode == "rgb_array" else None

    def close(self) -> None:
        self._accumulators = []
        while self._envs:
            self._envs.pop().close()
