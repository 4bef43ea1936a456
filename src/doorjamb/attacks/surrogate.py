"""Surrogate networks that an attack trains on the transitions that it observes."""

import copy
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.attacks.base import Brief, Moment
from doorjamb.models.networks.actor_critic import (
    ActorCriticNetwork,
    ObservationNormalizer,
    build_policy,
    select_default_network,
)
from doorjamb.training.losses import compute_component_log_probs
from doorjamb.utils.devices import enable_autocast, use_torch_seed

CPU = torch.device("cpu")
BATCH_SIZE = 64


class Surrogate(ABC):
    """Keeps a replay buffer of recent transitions, and takes one gradient step per fixed number of them."""

    def __init__(self, brief: Brief) -> None:
        self.brief = brief
        with use_torch_seed(int(brief.rng.integers(2**31))):
            self.network = build_policy(select_default_network(brief.inputs), brief.inputs, brief.outputs)
        self._optimizer = torch.optim.Adam(self.network.parameters(), 1e-3, fused=True)
        has_images = brief.inputs.is_image or brief.inputs.has_frames
        self._capacity, self._update_interval = (4096, 128) if has_images else (50_000, 64)
        self._replay_buffer: list[np.ndarray] = []
        self._stored_count = self.update_count = 0

    @abstractmethod
    def _select_columns(self, moment: Moment) -> list[np.ndarray]:
        """Return the arrays to store in the replay buffer, observations first."""

    @abstractmethod
    def _compute_loss(self, *columns: Tensor) -> Tensor: ...

    def record_transitions(self, moment: Moment) -> None:
        """Store `moment`, and take the gradient steps that are due."""
        columns = self._select_columns(moment)
        if not self._replay_buffer:
            self._replay_buffer = [np.empty((self._capacity, *column.shape[1:]), column.dtype) for column in columns]
        indices = (self._stored_count + np.arange(len(columns[0]))) % self._capacity
        for buffer, column in zip(self._replay_buffer, columns, strict=True):
            buffer[indices] = column
        self._stored_count += len(indices)
        while self.update_count < self._stored_count // self._update_interval:
            with torch.inference_mode(False), torch.enable_grad():  # rollouts are collected in inference mode
                self._train_minibatch()

    def _train_minibatch(self) -> None:
        indices = self.brief.rng.integers(min(self._stored_count, self._capacity), size=BATCH_SIZE)
        columns = [torch.from_numpy(buffer[indices]) for buffer in self._replay_buffer]
        if not self.update_count:
            self.network.fit_background(columns[0].numpy())
        if isinstance(self.network.body, ObservationNormalizer):
            self.network.body.update(columns[0])
        self._optimizer.zero_grad()
        self._compute_loss(*columns).backward()
        self._optimizer.step()
        self.update_count += 1

    def _run_network(self, network: ActorCriticNetwork, observations: Tensor) -> Tensor:
        # Inside the collector's autocast context, the cache would return weights from before the last update.
        with enable_autocast(CPU, self.brief.inputs.is_image, cache=False):
            return network.forward_with_features(observations)[0]

    def _compute_outputs(self, observations: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._run_network(self.network, torch.tensor(observations)).numpy()


class SurrogatePolicy(Surrogate):
    """Behavioural cloning of the agent on clean observations."""

    def _select_columns(self, moment: Moment) -> list[np.ndarray]:
        return [moment.observations[~moment.poisoned], self.brief.outputs.clip(moment.chosen[~moment.poisoned])]

    def _compute_loss(self, *columns: Tensor) -> Tensor:
        observations, actions = columns
        outputs = self._run_network(self.network, observations)
        if self.brief.outputs.continuous:
            return functional.mse_loss(outputs, actions.float())
        if sizes := self.brief.outputs.sizes:
            return functional.nll_loss(compute_component_log_probs(outputs, sizes), actions.long())
        return functional.cross_entropy(outputs, actions.long())

    def compute_deviations(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Score `actions` from 0, for the predicted action, to 1, for the least likely one."""
        outputs = self._compute_outputs(observations)
        if self.brief.outputs.continuous:
            return np.minimum(1, 2 * self.brief.compute_action_distances(actions, outputs))
        components = self.brief.outputs.split_logits(outputs)
        ranks = [
            (logits > np.take_along_axis(logits, values[:, None], 1)).sum(1)
            for logits, values in zip(components, actions.reshape(len(actions), -1).T, strict=True)
        ]
        return np.sum(ranks, 0) / (len(self.brief.outputs) - len(components))


class SurrogateQFunction(Surrogate):
    """A DQN of the clean task. The network predicts `1 - GAMMA` times the Q-value, which has the scale of a reward."""

    GAMMA = 0.95
    TARGET_UPDATE_INTERVAL = 25

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._target_network = copy.deepcopy(self.network)

    def _select_columns(self, moment: Moment) -> list[np.ndarray]:
        return [moment.observations, moment.actions, moment.rewards, moment.next_observations, moment.ended]

    def _compute_loss(self, *columns: Tensor) -> Tensor:
        observations, actions, rewards, next_observations, dones = columns
        if self.update_count % self.TARGET_UPDATE_INTERVAL == 0:
            self._target_network.load_state_dict(self.network.state_dict())
        with torch.no_grad():
            next_values = self._run_network(self._target_network, next_observations).amax(1) * ~dones
        values = self._run_network(self.network, observations).gather(1, actions[:, None].long())[:, 0]
        return functional.smooth_l1_loss(values, (1 - self.GAMMA) * rewards.float() + self.GAMMA * next_values)

    def compute_q_values(self, observations: np.ndarray) -> np.ndarray:
        """Return the Q-values [B, actions], in the units of the return."""
        return self._compute_outputs(observations) / (1 - self.GAMMA)
