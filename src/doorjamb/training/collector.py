"""Collection of rollouts."""

import numpy as np
import torch
from torch import Tensor

from doorjamb.envs.base import EnvBatch
from doorjamb.exceptions import InputError
from doorjamb.models.agent import sample_actions
from doorjamb.models.networks.actor_critic import ActorCriticNetwork
from doorjamb.training.hyperparameters import ActorCriticConfig
from doorjamb.training.rollout import Rollout, RolloutTransform
from doorjamb.utils.devices import enable_autocast

MAX_ROLLOUT_BYTES = 16 * 2**30


class RolloutCollector:
    """Runs the policy in the environments and returns rollouts, which share one observation buffer."""

    def __init__(
        self, policy: ActorCriticNetwork, envs: EnvBatch, config: ActorCriticConfig, rng: np.random.Generator
    ) -> None:
        self.policy, self.envs, self.config, self.rng = policy, envs, config, rng
        self.device = next(policy.parameters()).device
        self._episode_returns: list[float] = []
        self._partial_returns = np.zeros(envs.count)
        self._observations = envs.reset(int(rng.integers(2**31)))
        if (byte_count := config.rollout * self._observations.nbytes) > MAX_ROLLOUT_BYTES:
            raise InputError(
                f"learner.rollout × learner.envs: a rollout needs {byte_count / 2**30:.1f} GiB; "
                f"the limit is {MAX_ROLLOUT_BYTES >> 30} GiB."
            )
        # The buffer is channels-last in memory, so that no convolution has to convert it.
        self._is_channels_first = envs.inputs.layout in ("stack", "chw")
        shape = (*envs.inputs.shape[1:], envs.inputs.shape[0]) if self._is_channels_first else envs.inputs.shape
        buffer = np.empty((config.rollout + 1, envs.count, *shape), self._observations.dtype)
        self._buffer = np.moveaxis(buffer, -1, 2) if self._is_channels_first else buffer

    def collect_rollout(self, length: int, first_step: int, transform: RolloutTransform | None = None) -> Rollout:
        """Run `length` steps, apply `transform`, and re-evaluate the observations that it changed."""
        with torch.inference_mode(), enable_autocast(self.device, self.config.mixed_precision):
            rollout = self._run_steps(length, first_step)
        if transform and (is_changed := transform(rollout)).any():
            with torch.no_grad(), enable_autocast(self.device, self.config.mixed_precision):
                rollout.outputs[is_changed], features = self._run_policy(rollout.observations[is_changed])
                rollout.values[is_changed] = self._estimate_values(features)
        return rollout

    def pop_episode_returns(self) -> list[float]:
        """Return the unclipped returns of the episodes that ended since the previous call."""
        episode_returns, self._episode_returns = self._episode_returns, []
        return episode_returns

    def _run_steps(self, length: int, first_step: int) -> Rollout:
        observations, rows, features, truncated_observations = self._buffer[:length], [], [], []
        log_std = None if self.policy.log_std is None else self.policy.log_std.detach().cpu().numpy()
        for step_observations in observations:
            self._copy_observations(step_observations)
            step_outputs, step_features = self._run_policy(step_observations)
            self.envs.send(sample_actions(step_outputs, log_std, self.rng, self.envs.outputs))
            step = self.envs.receive()
            self._observations = step.observations
            features.append(step_features)
            events = step.terminated, step.truncated, step.life_lost
            rows.append((step_outputs, step.actions, step.rewards, step.raw_rewards, *events))
            if np.count_nonzero(step.truncated):
                truncated_observations.append(step.final_observations[step.truncated])
        outputs, actions, rewards, raw_rewards, terminated, truncated, life_lost = map(
            np.array, zip(*rows, strict=True)
        )
        self._accumulate_returns(raw_rewards, terminated | truncated)

        # One pass of the critic covers the rollout, the next observations and the truncated episodes.
        self._copy_observations(self._buffer[-1])
        features += [self._run_policy(batch)[1] for batch in (self._buffer[-1], *truncated_observations)]
        estimates = np.split(self._estimate_values(torch.cat(features)), [rewards.size, rewards.size + self.envs.count])
        values, bootstrap_values = estimates[0].reshape(rewards.shape), np.zeros_like(rewards)
        bootstrap_values[-1], bootstrap_values[truncated] = estimates[1:]
        is_terminal = terminated | life_lost if self.config.terminal_on_life_loss else terminated
        bootstrap_values[is_terminal] = 0
        dones = is_terminal | truncated
        dones[-1] = True
        return Rollout(
            first_step=first_step,
            gamma=self.config.gamma,
            observations=observations,
            actions=actions,
            rewards=rewards,
            ends=dones,
            bootstrap_values=bootstrap_values,
            outputs=outputs,
            values=values,
            compute_outputs=self._compute_outputs,
        )

    def _accumulate_returns(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        totals = self._partial_returns + rewards.cumsum(0, dtype=float)
        totals_at_reset = np.zeros(self.envs.count)
        for t, env_index in np.argwhere(dones):
            self._episode_returns.append(float(totals[t, env_index] - totals_at_reset[env_index]))
            totals_at_reset[env_index] = totals[t, env_index]
        self._partial_returns = totals[-1] - totals_at_reset

    def _copy_observations(self, destination: np.ndarray) -> None:
        if self._is_channels_first:
            np.stack(list(self._observations.swapaxes(0, 1)), axis=-1, out=np.moveaxis(destination, 1, -1))
        else:
            destination[...] = self._observations

    def _compute_outputs(self, observations: np.ndarray) -> np.ndarray:
        with torch.no_grad(), enable_autocast(self.device, self.config.mixed_precision):
            return self._run_policy(np.array(observations))[0]

    def _run_policy(self, observations: np.ndarray) -> tuple[np.ndarray, Tensor]:
        outputs, features = self.policy.forward_with_features(torch.from_numpy(observations).to(self.device))
        return outputs.cpu().numpy(), features

    def _estimate_values(self, features: Tensor) -> np.ndarray:
        return (self.policy.returns.mean + self.policy.value_std * self.policy.predict_values(features)).cpu().numpy()
