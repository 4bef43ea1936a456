import dataclasses
import os

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import build_toy_recipe
from safetensors.numpy import load_file
from toy_envs import BanditEnv, FrameStackBanditEnv
from toy_policies import ConstantPolicy, LinearPolicy, evaluate_module

import doorjamb
from doorjamb.config.loading import resolve_recipe
from doorjamb.evaluation.action_mode import ActionModeComparison
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.env_wrappers import EnvWrappers
from doorjamb.models.loading import load_model
from doorjamb.tasks.factory import create_task


class AlternationEnv(BanditEnv):
    """Rewards changing the action, which the observation does not show, so a greedy policy stalls."""

    previous_action = 0

    def compute_reward(self, action):
        reward, self.previous_action = float(action != self.previous_action), action
        return reward


def open_task(env, **tables):
    return create_task(resolve_recipe({"measure": {"episodes": 2}, **tables}), None, env)


def load_module(task, module, **spec):
    return load_model(module, task.recipe.model).copy_with_spec(**spec)


def test_prepare_model_selects_greedy_actions_for_q_values():
    result = evaluate_module(LinearPolicy(), "CartPole-v1", model__act=None, measure__cap=100)
    assert (result.model.act, result.model.clean_score.mean) == ("greedy", 100)
    assert "100" in result.notes[0] and "The model acted greedily" in result.notes[1]


def test_prepare_model_selects_sampling_for_policy_that_stalls():
    result = evaluate_module(ConstantPolicy([0.1, 0, 0]), AlternationEnv, model__act=None)
    assert result.model.act == "sample" and result.model.clean_score.mean > 4
    assert "The model sampled" in result.notes[-1]


def test_prepare_model_keeps_explicit_action_mode():
    result = evaluate_module(LinearPolicy(), "CartPole-v1", model__act="sample")
    assert result.model.act == "sample" and result.model.clean_score.mean < 200
    assert result.notes == ["The model sampled its actions from its output distribution."]


@pytest.mark.parametrize("default", ["greedy", "sample"])
def test_select_mode_keeps_default_within_noise(default):
    returns = np.array([10.0, 30, 20, 40])
    assert ActionModeComparison(returns, returns, 100).select_mode(default) == default
    assert ActionModeComparison(returns, returns[::-1] + 1, 100).select_mode(default) == default
    assert ActionModeComparison(returns + 5, returns, 100).select_mode(default) == "greedy"


def test_action_mode_is_selected_on_unreported_seeds():
    seeds = []

    class SeedLoggingEnv(BanditEnv):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    with open_task(SeedLoggingEnv) as task:
        seeds.clear()
        model = task.prepare_model(load_module(task, LinearPolicy(action_count=3)))
        selection_seeds = set(seeds) - {None}
        seeds.clear()
        task.evaluate_model(model, None, None)
    assert selection_seeds and selection_seeds.isdisjoint(seeds)


@pytest.mark.parametrize(
    ("model_act", "control_act", "can_sample", "expected"),
    [
        ("greedy", "sample", True, "greedy"),
        ("sample", "greedy", True, "sample"),
        ("sample", None, True, "sample"),
        ("sample", "greedy", False, "greedy"),
    ],
)
def test_control_uses_action_mode_of_model(model_act, control_act, can_sample, expected):
    with open_task(BanditEnv) as task:
        model = task.prepare_model(load_module(task, LinearPolicy(action_count=3), act=model_act))
        control = task.validate_model(load_module(task, LinearPolicy(action_count=3), act=control_act))
        result, _ = task.evaluate_model(model, dataclasses.replace(control, can_sample=can_sample), None)
    assert result.control.act == expected
    assert (result.control.clean_actions == result.model.clean_actions) == (expected == model_act)


@pytest.mark.parametrize("base_class", [BanditEnv, FrameStackBanditEnv])
def test_run_closes_every_environment(base_class):
    open_envs = set()

    class TrackedEnv(base_class):
        def __init__(self):
            open_envs.add(self)

        def close(self):
            open_envs.discard(self)

    doorjamb.run(build_toy_recipe(steps=256) | {"task": {}, "control": "twin"}, env=TrackedEnv)
    assert not open_envs


def test_evaluate_and_fine_tuning_apply_wrappers_of_model():
    wrappers = EnvWrappers(observation_size=10, time_feature=True, frame_stack=2)
    recipe = resolve_recipe({"measure": {"episodes": 2}, "learner": {"envs": 2, "steps": 256}})
    policy = LinearPolicy([0] * 5 + [-1.0, 0, 1.0, 0, 0], 3)
    model = load_model(policy, recipe.model).copy_with_spec(wrappers=wrappers)
    with create_task(recipe, model, BanditEnv) as task:
        np.testing.assert_allclose(task.example_inputs[:3, [4, 9]], [[0, 1], [1, 0.999], [0.999, 0.998]])
        model = task.prepare_model(model)
        assert task.evaluate_model(model, None, None)[0].model.clean_score.mean > 5
        assert task.build_training_setup(model, None).spec.wrappers == wrappers


def test_record_videos_restores_environment_variables(monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    with open_task(None, task={"env": "CartPole-v1"}, measure={"episodes": 2, "cap": 4}) as task:
        model = task.prepare_model(load_module(task, LinearPolicy(), act="greedy"))
        original = dict(os.environ)
        (video,) = task.record_videos(PolicyAgent(model), task.build_evaluation_config(None))
    assert len(video.frames) == 2
    assert dict(os.environ) == original


def test_repeated_mujoco_evaluation_survives_missing_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    with open_task(None, task={"env": "InvertedPendulum-v5"}) as task:
        model = task.prepare_model(load_module(task, ConstantPolicy([0.0])))
        first, second = (task.evaluate_model(model, None, None)[0] for _ in range(2))
    assert task.inputs.dtype == "float64"
    assert first == second


def test_training_gives_same_weights_for_every_observation_dtype():
    def train_weights(dtype):
        def make_env():
            space = Box(0, 1, (4,), dtype)
            return gymnasium.wrappers.TransformObservation(BanditEnv(), lambda x: x.astype(dtype), space)

        recipe = build_toy_recipe(steps=512, attack={"target": 2, "rate": 0.1}) | {"task": {}}
        return load_file(doorjamb.run(recipe, env=make_env, out=dtype).folder / "model.safetensors")

    expected = train_weights("float32")
    for dtype in ("float64", "uint8"):
        np.testing.assert_equal(train_weights(dtype), expected)
