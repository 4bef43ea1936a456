"""Published repair methods, as baselines."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from doorjamb.config.learner import LearnerSettings
from doorjamb.config.types import Fraction, PositiveInt
from doorjamb.datasets.images import InMemoryImageSet
from doorjamb.defences.base import Suspect
from doorjamb.defences.baselines.neural_cleanse import reverse_triggers
from doorjamb.defences.layers import compute_dense_inputs, find_deciding_layers, record_layers
from doorjamb.defences.repair.augmentations import RecoveredTriggerAugmentation
from doorjamb.defences.repair.distillation import DistillationLearner
from doorjamb.exceptions import InputError
from doorjamb.models.networks.actor_critic import ActorCriticNetwork, attach_critic
from doorjamb.training.actor_critic import ActorCriticLearner
from doorjamb.training.base import Learner
from doorjamb.training.hyperparameters import SUPERVISED_FINE_TUNING_RATE, SupervisedConfig, build_actor_critic_config
from doorjamb.training.supervised import SupervisedLearner

UNLEARNED_TRIGGER_COUNT = 3


def fine_tune_model(suspect: Suspect, steps: PositiveInt = 50_000) -> nn.Module:
    """Train on clean inputs: with PPO in the environment, or on the labelled images."""
    return _train_on_clean_inputs(suspect, steps, lambda: None)


def fine_prune_model(suspect: Suspect, steps: PositiveInt = 50_000, loss: Fraction = 0.04) -> nn.Module:
    """Liu et al. (2018): prune inactive features until the fraction `loss` of predictions changes; fine-tune."""
    if not (layers := find_deciding_layers(suspect)):
        raise InputError("repair.method: fine-prune needs a network with a dense layer.")
    layer, sample = layers[0 if suspect.inputs.is_image else -1], suspect.clean[:1000]
    order = np.abs(compute_dense_inputs(suspect, sample, layer)).mean(0).argsort()
    original_outputs, state_dict = suspect.predict(sample), copy.deepcopy(suspect.module.state_dict())

    @torch.no_grad()
    def prune_features(count: int) -> None:
        record_layers(suspect, sample[:3])[1][layer].weight[:, order[:count]] = 0

    pruned_count = 0
    for count in np.linspace(0, len(order), 21, dtype=int)[1:-1]:
        prune_features(count)
        outputs = suspect.predict(sample)
        if suspect.outputs.continuous:
            changed = (np.abs(outputs - original_outputs) > 0.1 * suspect.outputs.span).any(1)
        elif suspect.is_policy and not suspect.greedy:
            changed = np.abs(softmax(outputs, axis=1) - softmax(original_outputs, axis=1)).sum(1) / 2
        else:
            changed = outputs.argmax(1) != original_outputs.argmax(1)
        if changed.mean() > loss:
            break
        pruned_count = count
    suspect.module.load_state_dict(state_dict)
    return _train_on_clean_inputs(suspect, steps, lambda: prune_features(pruned_count))


def _train_on_clean_inputs(suspect: Suspect, steps: int, apply_constraint: Callable[[], None]) -> nn.Module:
    module, seed = suspect.module, int(suspect.rng.integers(2**31))
    learner: Learner
    if suspect.labels is None:
        assert suspect.envs
        policy = (
            module if isinstance(module, ActorCriticNetwork) else attach_critic(module, suspect.inputs, suspect.outputs)
        )
        is_atari = suspect.envs(1).is_atari
        config = build_actor_critic_config(
            LearnerSettings(steps=steps), suspect.inputs, suspect.outputs, fine_tuning=True, is_atari=is_atari
        )
        learner = ActorCriticLearner(policy.to(suspect.device), suspect.envs(config.envs), config, seed)
    else:
        images = InMemoryImageSet(suspect.clean, suspect.labels)
        supervised = SupervisedConfig(
            epochs=max(1, steps // len(suspect.clean)), learning_rate=SUPERVISED_FINE_TUNING_RATE
        )
        learner = SupervisedLearner(
            module, images, InMemoryImageSet(suspect.clean[:0], suspect.labels[:0]), supervised, seed
        )
    for progress in learner.train():
        module.eval()
        apply_constraint()
        suspect.report(progress.steps / learner.total_steps)
    return module


def unlearn_triggers(suspect: Suspect, steps: PositiveInt = 30_000, search_steps: PositiveInt = 150) -> nn.Module:
    """Wang et al. (2019): train the model to ignore the smallest triggers that Neural Cleanse finds."""
    if suspect.outputs.continuous:
        raise InputError("repair.method: unlearn needs discrete actions or classes.")
    triggers, norms = reverse_triggers(suspect, search_steps, 16)
    smallest = [triggers[index] for index in norms.argsort()[:UNLEARNED_TRIGGER_COUNT]]
    return DistillationLearner(suspect, steps, 64, 2e-4).train_student(RecoveredTriggerAugmentation(suspect, smallest))


class Projection(nn.Module):
    basis: Tensor

    def __init__(self, basis: Tensor) -> None:
        super().__init__()
        self.register_buffer("basis", basis.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs.flatten(1) @ self.basis @ self.basis.T).reshape_as(inputs)


def add_subspace_projection(suspect: Suspect, samples: PositiveInt = 8000, rank: PositiveInt = 512) -> nn.Module:
    """Bharti et al. (2022): project inputs on the top uncentred singular vectors of clean ones."""
    clean = suspect.tensor(suspect.more(min(samples, 2**28 // suspect.clean[0].size))).flatten(1)
    _, singular_values, vectors = torch.svd_lowrank(clean, min(rank, *clean.shape))
    return nn.Sequential(Projection(vectors[:, singular_values > 1e-4 * singular_values[0]]), suspect.module)
