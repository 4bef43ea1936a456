"""Each setting that switches off an addition to the textbook algorithms."""

import copy
import math
import tomllib

import numpy as np
import pytest
import torch
from helpers import build_toy_recipe
from torch import nn
from torch.nn import functional
from toy_envs import BanditEnv, FrameStackBanditEnv
from training.learner_helpers import collect_rollout, create_learner, train_policy

import doorjamb
from doorjamb.bundled import RECIPES
from doorjamb.config.learner import LearnerSettings
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.training.hyperparameters import SupervisedConfig, build_actor_critic_config

UNSCALED = {"normalize_advantages": False, "normalize_returns": False, "correct_value_bias": False, "minibatches": 1}
PAPER_SETTINGS = tomllib.loads(RECIPES["trojdrl-paper"].read_text())["learner"]


def build_two_step_batch(learner, rewards, action_logit=0.0):
    """Both steps are terminal and have value 0, so the returns and the advantages equal `rewards`."""
    rollout = collect_rollout(learner, 2)
    rollout.rewards[:, 0], rollout.ends[:], rollout.values[:], rollout.bootstrap_values[:] = rewards, True, 0, 0
    rollout.actions[:], rollout.outputs[:] = 0, [action_logit, 0, 0]
    return learner.build_batch(rollout)


@pytest.mark.parametrize(("min_log_prob", "expected"), [(-8, [0, 3]), ("none", [-1, 3])])
def test_min_log_prob_masks_negative_advantage(min_log_prob, expected):
    learner = create_learner(**UNSCALED, min_log_prob=min_log_prob)
    assert build_two_step_batch(learner, [-1, 3], action_logit=-1000).advantages.tolist() == expected


@pytest.mark.parametrize(("max_log_ratio", "weight"), [(None, 0), ("none", math.exp(6))])
def test_max_log_ratio_drops_sample(max_log_ratio, weight):
    learner = create_learner(**UNSCALED, max_log_ratio=max_log_ratio, value=0, entropy=0)
    nn.init.zeros_(learner.network.actor[-1].weight)  # a uniform policy
    batch = build_two_step_batch(learner, [-1, -1])
    loss = learner.compute_loss(batch._replace(old_log_probs=batch.old_log_probs - 6))
    assert loss.item() == pytest.approx(weight * math.log(1 / 3), rel=1e-5)


@pytest.mark.parametrize(("normalize_advantages", "expected"), [(True, [-1, 1]), (False, [1, 5])])
def test_normalize_advantages_standardizes_rollout(normalize_advantages, expected):
    learner = create_learner(**UNSCALED | {"normalize_advantages": normalize_advantages})
    assert build_two_step_batch(learner, [1, 5]).advantages.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("normalize_returns", [False, True])
@pytest.mark.parametrize("correct_value_bias", [False, True])
def test_return_settings_scale_targets_and_shift_values(normalize_returns, correct_value_bias):
    settings = {"normalize_returns": normalize_returns, "correct_value_bias": correct_value_bias}
    learner = create_learner(**UNSCALED | settings)
    old_values = collect_rollout(learner, 2).values
    targets = build_two_step_batch(learner, [1, 5]).value_targets  # mean 3, standard deviation 2
    assert targets.tolist() == pytest.approx(
        [-1, 1] if normalize_returns else [-2, 2] if correct_value_bias else [1, 5]
    )
    assert collect_rollout(learner, 2).values == pytest.approx(old_values + 3 * correct_value_bias, abs=1e-5)


def test_normalize_observations_false_passes_observations_unchanged():
    observations = torch.tensor([[50.0, -50, 0.5, 7]])
    assert train_policy(create_learner()).body(observations)[0, [0, 1, 3]].tolist() == [10, -10, 0]
    result = doorjamb.run(build_toy_recipe(steps=64, normalize_observations=False))
    (body,) = (module for name, module in doorjamb.load(result.folder).named_modules() if name.endswith("body"))
    assert torch.equal(body(observations), observations)


@pytest.mark.parametrize(("subtract_background", "pixel_value"), [(None, 0), (False, 60 / 255)])
def test_subtract_background_changes_first_convolution_input(subtract_background, pixel_value):
    layer = create_learner(FrameStackBanditEnv, subtract_background=subtract_background).network.body[0]
    outputs = layer(torch.full((1, 2, 28, 28), 60, dtype=torch.uint8))
    torch.testing.assert_close(outputs[0, :, 0, 0], pixel_value * layer.weight.sum((1, 2, 3)))


def test_uniform_weight_init_is_bounded_by_fan_in():
    policy = create_learner(FrameStackBanditEnv, weight_init="uniform").network
    layers = [layer for layer in policy.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer, fan_in in zip(layers, [2 * 8 * 8, 16 * 4 * 4, 32 * 2 * 2, 256, 256], strict=True):
        assert 0.95 < layer.weight.abs().max() * math.sqrt(fan_in) <= 1
        assert 0 < layer.bias.abs().max() * math.sqrt(fan_in) <= 1


@pytest.mark.parametrize(("mixed_precision", "expected"), [(None, torch.bfloat16), (False, torch.float32)])
def test_mixed_precision_selects_activation_dtype(monkeypatch, mixed_precision, expected):
    monkeypatch.setattr("doorjamb.utils.devices.supports_bfloat16", lambda device: True)
    learner, dtypes = create_learner(FrameStackBanditEnv, steps=4, mixed_precision=mixed_precision), set()
    learner.network.body.register_forward_hook(lambda module, inputs, outputs: dtypes.add(outputs.dtype))
    train_policy(learner)
    assert dtypes == {expected}


@pytest.mark.parametrize(
    ("decay_steps", "expected"), [(None, [0.8, 0.4, 0]), (800, [0.8, 0.75, 0.7]), (50, [0.8, 0, 0])]
)
def test_decay_steps_sets_learning_rate_schedule(decay_steps, expected):
    learner = create_learner(steps=100, learning_rate=0.8, final_learning_rate=0, decay_steps=decay_steps)
    learning_rates = []
    for learner.steps in (0, 50, 100):
        learning_rates.append(learner.compute_learning_rate())
    assert learning_rates == pytest.approx(expected)


def test_paper_settings_give_textbook_a2c_update():
    learner = create_learner(FrameStackBanditEnv, **PAPER_SETTINGS | {"envs": 2})
    reference, rollout = copy.deepcopy(learner.network), collect_rollout(learner, 5)
    rollout.outputs[..., 0], rollout.actions[0], rollout.rewards[0] = -20, 0, -9  # an improbable, penalised action
    first_layer, frames = reference.body[0], torch.tensor(rollout.observations).flatten(0, 1) / 255
    features = reference.body[1:](functional.conv2d(frames, first_layer.weight, first_layer.bias, stride=4))
    policy = torch.distributions.Categorical(logits=reference.actor(features))
    errors = torch.tensor(rollout.returns()).flatten() - reference.critic(features)[:, 0]
    objective = policy.log_prob(torch.tensor(rollout.actions).flatten()) * errors.detach() + 0.02 * policy.entropy()
    gradients = torch.autograd.grad(5 * (0.25 * errors**2 - objective).mean(), list(reference.parameters()))
    clip_factor = min(1, 3 / torch.cat([gradient.flatten() for gradient in gradients]).norm())

    learner.update_policy(learner.build_batch(rollout), np.random.default_rng(0))
    for new, old, gradient in zip(learner.network.parameters(), reference.parameters(), gradients, strict=True):
        gradient = gradient * clip_factor
        expected_step = -0.0224 * gradient / (0.99 + 0.01 * gradient**2 + 0.1).sqrt()
        torch.testing.assert_close(new - old, expected_step, rtol=1e-3, atol=1e-7)


def test_run_records_resolved_learner_settings():
    recorded = doorjamb.run(build_toy_recipe(steps=64, min_log_prob="none")).settings["learner"]
    assert recorded.keys() >= PAPER_SETTINGS.keys()
    assert (recorded["min_log_prob"], recorded["max_log_ratio"], recorded["decay_steps"]) == ("none", 5, 64)
    assert (recorded["normalize_returns"], recorded["weight_init"]) == (True, "orthogonal")


def test_atari_defaults_do_not_rescale_values():
    spaces = InputSpace((4, 84, 84), "stack"), OutputSpace.from_count(4)
    config = build_actor_critic_config(LearnerSettings(steps=1), *spaces, is_atari=True)
    assert not config.normalize_returns and not config.correct_value_bias


@pytest.mark.parametrize("setting", [{"weight_init": "uniform"}, {"subtract_background": False}])
def test_fine_tuning_rejects_initialization_setting(setting):
    with pytest.raises(doorjamb.InputError, match=rf"learner\.{next(iter(setting))} applies only to a new network"):
        create_learner(BanditEnv, nn.Linear(4, 3), **setting)


def test_fine_tuning_lowers_default_learning_rate():
    assert create_learner(BanditEnv, nn.Linear(4, 3)).config.learning_rate == pytest.approx(0.6 * 2e-3)
    assert SupervisedConfig.from_settings(LearnerSettings(), fine_tuning=True).learning_rate == 5e-4
