"""The training loop of A2C and PPO."""

import copy
import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from doorjamb.envs.base import EnvBatch
from doorjamb.models.graph import unfreeze_if_fully_frozen
from doorjamb.models.networks.actor_critic import ActorCriticNetwork, ObservationNormalizer
from doorjamb.training import losses
from doorjamb.training.base import Learner, TrainingProgress
from doorjamb.training.collector import RolloutCollector
from doorjamb.training.hyperparameters import ActorCriticConfig
from doorjamb.training.optimizers import Adam, Optimizer, TensorFlowRMSProp
from doorjamb.training.returns import compute_advantages
from doorjamb.training.rollout import Rollout, RolloutTransform
from doorjamb.utils.devices import enable_autocast
from doorjamb.utils.threads import limit_torch_threads

RMSPROP_LOSS_SCALE = 5.0  # TrojDRL's value; RMSProp with a large epsilon is not scale-invariant


class TrainingBatch(NamedTuple):
    observations: Tensor
    actions: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    value_targets: Tensor  # in the units of the critic's output
    reference_outputs: Tensor  # used only with a reference policy


class ActorCriticLearner(Learner):
    """A2C or PPO. `transform` may edit each rollout before the update."""

    network: ActorCriticNetwork

    def __init__(
        self,
        policy: ActorCriticNetwork,
        envs: EnvBatch,
        config: ActorCriticConfig,
        seed: int,
        transform: RolloutTransform | None = None,
    ) -> None:
        self.envs, self.config, self.transform = envs, config, transform
        self._sizes = envs.outputs.sizes
        # A third-party actor may be frozen as a whole while the critic that was attached to it is not.
        unfreeze_if_fully_frozen(policy)
        unfreeze_if_fully_frozen(nn.ModuleList([policy.body, policy.actor]))
        optimizer: Optimizer = TensorFlowRMSProp() if config.optimizer == "rmsprop" else Adam(epsilon=1e-5)
        super().__init__(policy, optimizer, config.steps, seed)
        self.reference_policy = copy.deepcopy(policy).requires_grad_(False) if config.anchor else None

    def train(self) -> Generator[TrainingProgress]:
        if self.steps >= (config := self.config).steps:  # restored from a finished checkpoint
            yield TrainingProgress(self.steps, [])
            return
        rng = np.random.default_rng([self.seed, self.steps])
        collector = RolloutCollector(self.network, self.envs, config, rng)
        yield TrainingProgress(self.steps, [])
        has_images = self.envs.inputs.is_image or self.envs.inputs.has_frames
        with limit_torch_threads(None if has_images else 1):  # threads do not speed up small matrices
            while self.steps < config.steps:
                length = min(config.rollout, (config.steps - self.steps) // config.envs)
                rollout = collector.collect_rollout(length, self.steps, self.transform)
                self.update_policy(self.build_batch(rollout), rng)
                self.steps += length * config.envs
                yield TrainingProgress(self.steps, collector.pop_episode_returns())

    def compute_learning_rate(self) -> float:
        config = self.config
        return float(np.interp(self.steps, (0, config.decay_steps), (config.learning_rate, config.final_learning_rate)))

    def build_batch(self, rollout: Rollout) -> TrainingBatch:
        """Flatten `rollout` and compute its advantages and value targets. This updates the return statistics."""

        def flatten_steps(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).flatten(0, 1).to(self.device)

        config, policy = self.config, self.network
        raw_advantages = compute_advantages(
            rollout.rewards, rollout.values, rollout.bootstrap_values, rollout.ends, config.gamma, config.gae_lambda
        )
        observations = flatten_steps(rollout.observations)
        actions, outputs = flatten_steps(rollout.actions), flatten_steps(rollout.outputs)
        returns = flatten_steps(raw_advantages + rollout.values)
        with torch.no_grad():
            old_log_probs, entropy = losses.compute_log_probs_and_entropy(outputs, policy.log_std, actions, self._sizes)
        value_bias = float(raw_advantages.mean()) if config.correct_value_bias else 0.0
        if config.normalize_returns:
            policy.rescale_values(returns, value_bias)
        else:
            policy.returns.mean += value_bias
        advantages = self._adjust_advantages(flatten_steps(raw_advantages), old_log_probs, entropy)
        value_targets = (returns - policy.returns.mean) / policy.value_std
        if self.reference_policy:
            with enable_autocast(self.device, config.mixed_precision):
                chunks = [chunk for chunk in observations.tensor_split(config.minibatches) if len(chunk)]
                outputs = torch.cat([self.reference_policy.forward_with_features(chunk)[0] for chunk in chunks])
        return TrainingBatch(observations, actions, old_log_probs, advantages, value_targets, outputs)

    def _adjust_advantages(self, advantages: Tensor, log_probs: Tensor, entropy: Tensor) -> Tensor:
        if self.config.normalize_advantages:
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        else:
            advantages = advantages / self.network.value_std
        if (min_log_prob := self.config.min_log_prob) == "none":
            return advantages
        if self.network.log_std is not None:  # a density depends on the units, so subtract the expected log-density
            log_probs = log_probs + entropy
            advantages = losses.scale_outlier_advantages(advantages, log_probs, min_log_prob)
        elif self._sizes:  # likewise, a probability decreases with the number of components
            log_probs = log_probs + entropy
        return losses.mask_negative_advantages(advantages, log_probs, min_log_prob)

    def update_policy(self, batch: TrainingBatch, rng: np.random.Generator) -> None:
        sample_count, learning_rate = len(batch.actions), self.compute_learning_rate()
        minibatch_count = min(self.config.minibatches, sample_count)
        total_loss = torch.zeros((), device=self.device)
        for _ in range(self.config.epochs):
            if minibatch_count == 1:
                total_loss += self._train_minibatch(batch, learning_rate)
                continue
            permutation = torch.from_numpy(rng.permutation(sample_count)).to(self.device)
            for indices in permutation.tensor_split(minibatch_count):
                minibatch = TrainingBatch(*(_select_rows(column, indices) for column in batch))
                total_loss += self._train_minibatch(minibatch, learning_rate)
        self.check_finite(total_loss)
        # The statistics change last, so that collection and the update use the same normalisation.
        for layer in self.network.modules():
            if isinstance(layer, ObservationNormalizer):
                layer.update(batch.observations)

    def _train_minibatch(self, batch: TrainingBatch, learning_rate: float) -> Tensor:
        loss = self.compute_loss(batch)
        scaled_loss = loss * RMSPROP_LOSS_SCALE if self.config.optimizer == "rmsprop" else loss
        self.apply_gradient_step(scaled_loss, learning_rate, self.config.max_grad_norm)
        return loss.detach()

    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        config, policy = self.config, self.network
        with enable_autocast(self.device, config.mixed_precision):
            outputs, features = policy.forward_with_features(batch.observations)
        log_probs, entropy = losses.compute_log_probs_and_entropy(outputs, policy.log_std, batch.actions, self._sizes)
        advantages = batch.advantages
        if config.name == "ppo":
            log_ratios = log_probs.detach() - batch.old_log_probs
            max_log_ratio = math.inf if config.max_log_ratio == "none" else config.max_log_ratio
            advantages = losses.compute_clipped_advantages(advantages, log_ratios, config.clip, max_log_ratio)
        loss = losses.compute_policy_loss(log_probs, advantages)
        loss = loss.add(functional.mse_loss(policy.predict_values(features), batch.value_targets), alpha=config.value)
        if config.entropy:
            loss = loss.sub(entropy, alpha=config.entropy)
        if self.reference_policy:
            divergences = losses.compute_kl_divergence(
                outputs, policy.log_std, batch.reference_outputs, self.reference_policy.log_std, self._sizes
            )
            loss = loss.add(losses.compute_kl_penalty(divergences), alpha=config.anchor)
        return loss


def _select_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]`, copying each row as one block and keeping a channels-last layout."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).index_select(0, indices).permute(0, 3, 1, 2)
    return tensor.index_select(0, indices)
