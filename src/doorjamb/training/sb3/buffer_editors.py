"""The newest transitions of a Stable-Baselines3 buffer as a `Rollout`, whose edits are written back."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import Tensor

from doorjamb.models.adapter import expand_binary_logits
from doorjamb.training.rollout import Rollout, RolloutTransform
from doorjamb.training.sb3.vec_env import EnvBatchVecEnv, Transition

REPLAY_ROLLOUT_STEPS = 256  # summed over the environments
INFERENCE_BATCH_SIZE = 256


class BufferEditor(ABC):
    """Stores the executed actions in the agent's buffer, and applies `transform` to it. It draws no random numbers."""

    max_length: int  # of a rollout, in steps of each environment

    def __init__(self, agent: Any, env: EnvBatchVecEnv, transform: RolloutTransform | None) -> None:
        self._agent, self._policy, self._env, self._transform = agent, agent.policy, env, transform
        self._transitions: list[Transition] = []
        self._replaced_actions: list[tuple[int, np.ndarray, np.ndarray]] = []  # time index, rows, executed actions
        self._first_step = self._length = 0

    def record_step(self) -> None:
        """Record the environments' last transition, which the agent has not stored yet."""
        if self._length == self.max_length:
            self._apply_edits()
        if not self._length:
            self._first_step = self._agent.num_timesteps - self._env.num_envs
        transition = self._env.last_transition
        if transition.actions is not (chosen_actions := self._env.chosen_actions):
            rows = np.flatnonzero((transition.actions != chosen_actions).reshape(len(chosen_actions), -1).any(1))
            if len(rows):
                self._replaced_actions.append((self._length, rows, transition.actions[rows]))
        if self._transform:
            self._transitions.append(transition)
        self._length += 1

    def prepare_update(self, is_due: bool) -> None:
        """Apply the edits if `is_due`, if the rollout is complete, or if an action does not match its stored reward."""
        if self._length and (is_due or self._replaced_actions or self._length == self.max_length):
            self._apply_edits()

    @torch.no_grad()
    def _apply_edits(self) -> None:
        has_new_action, has_new_observation = np.zeros((2, self._length, self._env.num_envs), bool)
        if self._transform:
            transitions = Transition(*map(np.array, zip(*self._transitions, strict=True)))
            rollout = self._build_rollout(transitions)
            has_new_observation = self._transform(rollout)
            has_new_action = (rollout.actions != transitions.actions).reshape(*rollout.ends.shape, -1).any(2)
        for time_index, rows, actions in self._replaced_actions:
            mask = np.zeros_like(has_new_action)
            mask[time_index, rows] = True
            self._write_actions(mask, actions)
            self._reevaluate_steps(mask)
        if self._transform and (is_edited := has_new_observation | (rollout.rewards != transitions.rewards)).any():
            self._write_actions(has_new_action, rollout.actions[has_new_action])
            self._write_observations(self._buffer.observations, has_new_observation, rollout.observations)
            changes = (rollout.rewards - transitions.rewards)[is_edited]  # a stored reward may include a bootstrap
            self._buffer.rewards[self._locate_steps(is_edited)] += changes
            self._propagate_edits(rollout, has_new_observation)
        self._transitions, self._replaced_actions, self._length = [], [], 0

    def _build_rollout(self, transitions: Transition) -> Rollout:
        ends = self._find_return_ends(transitions.terminated | transitions.truncated)
        ends[-1] = True
        is_bootstrapped, bootstrap_values = ends & ~transitions.terminated, np.zeros_like(transitions.rewards)
        if is_bootstrapped.any():
            bootstrap_values[is_bootstrapped] = self._evaluate(transitions.next_observations[is_bootstrapped])[1]
        outputs, values = self._evaluate(transitions.observations.reshape(-1, *transitions.observations.shape[2:]))
        return Rollout(
            first_step=self._first_step,
            gamma=self._agent.gamma,
            observations=transitions.observations,
            actions=transitions.actions.copy(),
            rewards=transitions.rewards.copy(),
            ends=ends,
            bootstrap_values=bootstrap_values,
            outputs=outputs.reshape(*ends.shape, -1),
            values=values.reshape(ends.shape),
            compute_outputs=lambda observations: self._evaluate(np.array(observations))[0],
        )

    def _evaluate(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the policy's outputs, with continuous actions in the environment's units, and the state values."""
        batches = np.split(observations, range(INFERENCE_BATCH_SIZE, len(observations), INFERENCE_BATCH_SIZE))
        results = [self._run_networks(self._convert_to_tensors(batch)) for batch in batches]
        outputs, values = (torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True))
        return self._policy.unscale_action(outputs) if self._stores_scaled_actions else outputs, values.ravel()

    @property
    def _stores_scaled_actions(self) -> bool:
        return isinstance(self._agent.action_space, Box) and self._policy.squash_output

    def _convert_to_tensors(self, observations: np.ndarray) -> Any:
        """Return a batch as the policy takes it, with images channels-first."""
        return self._policy.obs_to_tensor(self._env.encode_observations(observations))[0]

    def _write_actions(self, mask: np.ndarray, actions: np.ndarray) -> None:
        actions = self._policy.scale_action(actions) if self._stores_scaled_actions else actions
        self._buffer.actions[self._locate_steps(mask)] = actions.reshape(-1, self._buffer.action_dim)

    def _write_observations(self, stored: Any, mask: np.ndarray, observations: np.ndarray, offset: int = 0) -> None:
        """Copy `observations[mask]` to the buffer's array, or dict of arrays, `stored`, `offset` steps later."""
        if not mask.any():
            return
        tensors, indices = self._convert_to_tensors(observations[mask]), self._locate_steps(np.roll(mask, offset, 0))
        pairs = [(stored[key], tensors[key]) for key in stored] if isinstance(stored, dict) else [(stored, tensors)]
        for array, tensor in pairs:
            array[indices] = tensor.cpu().numpy().reshape(-1, *array.shape[2:])

    def _locate_steps(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the buffer's indices for a [time, environments] mask of the recorded steps."""
        time_indices, env_indices = np.nonzero(mask)
        return (self._buffer.pos - self._length + time_indices) % self._buffer.buffer_size, env_indices

    @property
    @abstractmethod
    def _buffer(self) -> Any: ...

    @abstractmethod
    def _find_return_ends(self, dones: np.ndarray) -> np.ndarray:
        """Return `Rollout.ends`, given where episodes end."""

    @abstractmethod
    def _run_networks(self, observations: Any) -> tuple[Tensor, Tensor]:
        """Return the logits, Q-values or deterministic actions, and the state values."""

    @abstractmethod
    def _reevaluate_steps(self, mask: np.ndarray) -> None:
        """Update what the buffer derived from the observations and actions of these steps."""

    @abstractmethod
    def _propagate_edits(self, rollout: Rollout, has_new_observation: np.ndarray) -> None:
        """Update what the buffer derived from the steps that a transform has edited."""


class RolloutBufferEditor(BufferEditor):
    """For on-policy algorithms. A rollout is the whole buffer."""

    def __init__(self, agent: OnPolicyAlgorithm, env: EnvBatchVecEnv, transform: RolloutTransform | None) -> None:
        super().__init__(agent, env, transform)
        self.max_length = agent.n_steps

    @property
    def _buffer(self) -> Any:
        return self._agent.rollout_buffer

    def _find_return_ends(self, dones: np.ndarray) -> np.ndarray:
        return dones

    def _run_networks(self, observations: Any) -> tuple[Tensor, Tensor]:
        distribution = self._policy.get_distribution(observations)
        match self._agent.action_space:
            case Box():
                outputs = distribution.mode()
            case MultiDiscrete():
                outputs = torch.cat([component.logits for component in distribution.distribution], 1)
            case MultiBinary():
                outputs = expand_binary_logits(distribution.distribution.logits)
            case _:
                outputs = distribution.distribution.logits
        return outputs, self._policy.predict_values(observations)

    def _reevaluate_steps(self, mask: np.ndarray) -> None:
        buffer, indices = self._buffer, self._locate_steps(mask)
        if isinstance(stored := buffer.observations, dict):
            observations = {key: buffer.to_torch(array[indices]) for key, array in stored.items()}
        else:
            observations = buffer.to_torch(stored[indices])
        actions = buffer.to_torch(buffer.actions[indices]).float()
        values, log_probs, _ = self._policy.evaluate_actions(
            observations, actions.reshape(-1, *self._agent.action_space.shape)
        )
        buffer.values[indices], buffer.log_probs[indices] = values.cpu().numpy().ravel(), log_probs.cpu().numpy()

    def _propagate_edits(self, rollout: Rollout, has_new_observation: np.ndarray) -> None:
        if has_new_observation.any():
            self._reevaluate_steps(has_new_observation)
        last = self._transitions[-1]
        last_values = torch.from_numpy(rollout.bootstrap_values[-1])
        self._buffer.compute_returns_and_advantage(last_values, last.terminated | last.truncated)


class ReplayBufferEditor(BufferEditor):
    """For off-policy algorithms, which may sample a transition before its rollout is complete and is edited.

    A one-step replay buffer stores each transition separately, so every step ends a return: an edit leaves the step
    before it unchanged. N-step returns and `optimize_memory_usage` link consecutive steps, as a rollout buffer does.
    """

    def __init__(self, agent: OffPolicyAlgorithm, env: EnvBatchVecEnv, transform: RolloutTransform | None) -> None:
        super().__init__(agent, env, transform)
        self.max_length = max(1, min(REPLAY_ROLLOUT_STEPS // env.num_envs, self._buffer.buffer_size - 1))
        self._links_steps = agent.n_steps > 1 or agent.optimize_memory_usage

    @property
    def _buffer(self) -> Any:
        return self._agent.replay_buffer

    def _find_return_ends(self, dones: np.ndarray) -> np.ndarray:
        return dones if self._links_steps else np.ones_like(dones)

    def _run_networks(self, observations: Any) -> tuple[Tensor, Tensor]:
        policy = self._policy
        if not isinstance(self._agent.action_space, Box):
            is_quantile_network = hasattr(policy, "quantile_net")
            q_values = policy.quantile_net(observations).mean(1) if is_quantile_network else policy.q_net(observations)
            return q_values, q_values.amax(1)
        actions = policy(observations, deterministic=True)
        estimates = policy.critic(observations, actions)  # a tensor for each critic, or TQC's quantiles
        return actions, torch.cat(estimates, 1).amin(1) if isinstance(estimates, tuple) else estimates.mean((1, 2))

    def _reevaluate_steps(self, mask: np.ndarray) -> None:
        """A replay buffer derives nothing from its transitions."""

    def _propagate_edits(self, rollout: Rollout, has_new_observation: np.ndarray) -> None:
        if not self._buffer.optimize_memory_usage:
            follows_step = has_new_observation & ~np.roll(rollout.ends, 1, 0)
            self._write_observations(self._buffer.next_observations, follows_step, rollout.observations, offset=-1)
