"""A Stable-Baselines3 agent as a learner. The agent runs its own `learn` method, with a callback."""

import io
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from torch import Tensor

from doorjamb.exceptions import RunError
from doorjamb.training.base import ProgressCallback, ResumableLearner, TrainingProgress
from doorjamb.training.rollout import RolloutTransform
from doorjamb.training.sb3 import state
from doorjamb.training.sb3.agent import Agent
from doorjamb.training.sb3.buffer_editors import BufferEditor, ReplayBufferEditor, RolloutBufferEditor
from doorjamb.training.sb3.vec_env import EnvBatchVecEnv

PROGRESS_INTERVAL_STEPS = 256


class Sb3Learner(ResumableLearner):
    """Calls `agent.learn(requested_steps)`. `total_steps` includes the rest of the agent's last rollout."""

    def __init__(self, agent: Agent, env: EnvBatchVecEnv, requested_steps: int, seed: int) -> None:
        self.agent, self.env, self._requested_steps = agent, env, requested_steps
        self.network, self.seed, self.steps = agent.policy, seed, 0
        self.transform: RolloutTransform | None = None
        if isinstance(agent, OnPolicyAlgorithm):
            rollout_length = agent.n_steps
        else:  # the length of an episode is unknown, so the steps that complete the last one are not counted
            frequency: Any = agent.train_freq
            rollout_length = frequency.frequency if frequency.unit == TrainFrequencyUnit.STEP else 1
        self.total_steps = requested_steps + -requested_steps % (rollout_length * env.num_envs)

    def run_updates(self, report_progress: ProgressCallback) -> None:
        report_progress(TrainingProgress(self.steps, []))
        if self.steps == self.total_steps:  # restored from a finished checkpoint
            return
        agent: Any = self.agent
        if self.steps:
            agent.set_random_seed(int(np.random.default_rng([self.seed, self.steps]).integers(2**31)))
        editor_class = RolloutBufferEditor if isinstance(agent, OnPolicyAlgorithm) else ReplayBufferEditor
        callback = _TrainingCallback(self, editor_class(agent, self.env, self.transform), report_progress)
        try:
            agent.learn(self._requested_steps - self.steps, callback, log_interval=None, reset_num_timesteps=False)
        except ValueError as error:
            if "to satisfy the constraint" not in str(error):  # a distribution's check of its parameters
                raise
            raise RunError(f"Training stopped: the policy's outputs became NaN after step {self.steps:,}.") from error
        self.steps = self.total_steps
        report_progress(TrainingProgress(self.steps, self.env.pop_episode_returns()))

    def serialize_agent(self) -> bytes:
        """Return the zip that `agent.save` writes."""
        self.agent.save(buffer := io.BytesIO())
        return buffer.getvalue()

    def state_dict(self) -> dict[str, Tensor]:
        tensors = state.collect_agent_state(self.agent)
        for tensor in tensors.values():
            self.check_finite(tensor)
        if self._needs_replay_state():
            tensors |= state.collect_replay_state(self.agent.replay_buffer)  # type: ignore[union-attr]
        return tensors | {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.steps = int(tensors["steps"])
        state.restore_agent_state(self.agent, tensors)
        if self._needs_replay_state():
            state.restore_replay_state(self.agent.replay_buffer, tensors)  # type: ignore[union-attr]

    def _needs_replay_state(self) -> bool:
        return self.steps < self.total_steps and not isinstance(self.agent, OnPolicyAlgorithm)


class _TrainingCallback(BaseCallback):
    """Passes each step to `editor`, and reports progress between updates."""

    def __init__(self, learner: Sb3Learner, editor: BufferEditor, report_progress: ProgressCallback) -> None:
        super().__init__()
        self._learner, self._editor, self._report_progress = learner, editor, report_progress

    def _on_rollout_start(self) -> None:
        learner, steps = self._learner, self.model.num_timesteps
        if steps - learner.steps >= PROGRESS_INTERVAL_STEPS:
            self._editor.prepare_update(is_due=True)  # a checkpoint must contain no step that is still to be edited
            learner.steps = steps
            self._report_progress(TrainingProgress(steps, learner.env.pop_episode_returns()))

    def _on_step(self) -> bool:
        self._editor.record_step()
        return True

    def _on_rollout_end(self) -> None:
        self._editor.prepare_update(is_due=self.model.num_timesteps >= self._learner.total_steps)
