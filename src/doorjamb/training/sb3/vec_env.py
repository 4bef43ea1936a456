"""An `EnvBatch` as a Stable-Baselines3 `VecEnv`."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from doorjamb.envs.base import SEED_STRIDE, EnvBatch, EvaluationEnvBatch
from doorjamb.training.sb3.spaces import build_action_space, build_observation_space, encode_observations

SEED_MODULUS = 2**31 - 1  # that of `derive_env_seeds`


class Transition(NamedTuple):
    """One step of every environment, in the environment's units."""

    observations: np.ndarray
    actions: np.ndarray  # as executed
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: np.ndarray  # the episode's last observation where it was truncated


class EnvBatchVecEnv(VecEnv):
    """Gives an agent the same seeds and values as a `DummyVecEnv` of the same environments.

    `envs` may be replaced by a wrapper before the first reset.
    """

    chosen_actions: np.ndarray  # of the last step; the environments may have executed others
    last_transition: Transition

    def __init__(self, envs: EvaluationEnvBatch, terminal_on_life_loss: bool) -> None:
        self.envs: EnvBatch = envs
        self._terminal_on_life_loss = terminal_on_life_loss
        self._observations = np.empty(0)
        self._episode_returns: list[float] = []
        self._partial_returns, self._episode_lengths = np.zeros(envs.count), np.zeros(envs.count, int)
        observation_space = build_observation_space(envs.inputs, envs.observation_space)
        super().__init__(envs.count, observation_space, build_action_space(envs.outputs))

    def encode_observations(self, observations: np.ndarray) -> Any:
        """Return a batch in the form of `observation_space`."""
        return encode_observations(observations, self.envs.inputs, self.observation_space)

    def pop_episode_returns(self) -> list[float]:
        """Return the unclipped returns of the episodes that ended since the previous call."""
        episode_returns, self._episode_returns = self._episode_returns, []
        return episode_returns

    def reset(self) -> Any:
        # `EnvBatch.reset` multiplies its seed by the stride, but Stable-Baselines3 uses the seed itself.
        seed = (self._seeds[0] or 0) * pow(SEED_STRIDE, -1, SEED_MODULUS) % SEED_MODULUS
        self._observations = self.envs.reset(seed)
        return self.encode_observations(self._observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.chosen_actions = actions.astype(int) if self.envs.outputs.is_binary else actions  # those are floats
        self.envs.send(self.chosen_actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step = self.envs.receive()
        terminated = step.terminated | step.life_lost if self._terminal_on_life_loss else step.terminated
        truncated, dones, next_observations = step.truncated, terminated | step.truncated, step.observations
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        self._partial_returns += step.raw_rewards
        self._episode_lengths += 1
        if np.count_nonzero(dones):
            truncated, next_observations = truncated & ~terminated, next_observations.copy()
            for row in np.flatnonzero(step.terminated | step.truncated).tolist():
                infos[row]["episode"] = self._finish_episode(row)
            for row in np.flatnonzero(truncated).tolist():
                next_observations[row] = step.final_observations[row]
                infos[row]["TimeLimit.truncated"] = True
                infos[row]["terminal_observation"] = self._encode_observation(next_observations[row])
        self.last_transition = Transition(
            self._observations, step.actions, step.rewards, terminated, truncated, next_observations
        )
        self._observations = step.observations
        # An on-policy algorithm adds bootstrap values to the rewards in place.
        return self.encode_observations(step.observations), step.rewards.copy(), dones, infos

    def _encode_observation(self, observation: np.ndarray) -> Any:
        batch = self.encode_observations(observation[None])
        return {key: values[0] for key, values in batch.items()} if isinstance(batch, dict) else batch[0]

    def _finish_episode(self, row: int) -> dict[str, float]:
        """Record the episode's return, and return the record that a `Monitor` wrapper would give."""
        episode = {"r": float(self._partial_returns[row]), "l": int(self._episode_lengths[row])}
        self._episode_returns.append(episode["r"])
        self._partial_returns[row] = self._episode_lengths[row] = 0
        return episode

    def close(self) -> None:
        """The owner of `envs` closes them."""

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name != "render_mode":
            raise AttributeError(attr_name)
        return [None] * self.num_envs

    def _reject_env_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The environments of an EnvBatch cannot be accessed individually.")

    set_attr = env_method = env_is_wrapped = _reject_env_access
