import numpy as np
import onnx
import pytest
import torch
from helpers import build_toy_recipe
from torch import nn
from toy_envs import BanditEnv, ConstantRewardEnv
from training.learner_helpers import cast_observations, create_learner, train_policy

import doorjamb
from doorjamb.datasets.images import InMemoryImageSet
from doorjamb.training.hyperparameters import SupervisedConfig
from doorjamb.training.supervised import SupervisedLearner
from doorjamb.utils.devices import use_torch_seed


def create_two_layer_module(feature_count, frozen_layer_count):
    with use_torch_seed(0):
        module = nn.Sequential(nn.Flatten(), nn.Linear(feature_count, 8), nn.Linear(8, 3))
    module[: 1 + frozen_layer_count].requires_grad_(False)
    return module


def count_unchanged_tensors(old_tensors, module):
    new_tensors = module.state_dict().values()
    return sum(any(torch.equal(old, new) for new in new_tensors) for old in old_tensors)


@pytest.mark.parametrize(("frozen_layer_count", "expected"), [(0, 0), (1, 2), (2, 0)])
def test_actor_critic_learner_keeps_only_partial_freeze(frozen_layer_count, expected):
    module = create_two_layer_module(4, frozen_layer_count)
    policy = train_policy(create_learner(BanditEnv, module))
    assert count_unchanged_tensors(module.parameters(), policy.actor) == expected


@pytest.mark.parametrize(("frozen_layer_count", "expected"), [(1, 2), (2, 0)])
def test_supervised_learner_keeps_only_partial_freeze(frozen_layer_count, expected):
    module = create_two_layer_module(3 * 4 * 4, frozen_layer_count)
    old_tensors = [parameter.clone() for parameter in module.parameters()]
    images = InMemoryImageSet(np.full((6, 3, 4, 4), 99, np.uint8), np.arange(6) % 3)
    list(SupervisedLearner(module, images, images, SupervisedConfig(epochs=2), seed=0).train())
    assert count_unchanged_tensors(old_tensors, module) == expected


@pytest.mark.parametrize(("frozen_layer_count", "expected"), [(1, 2), (2, 0)])
def test_run_keeps_only_partial_freeze_of_in_memory_module(frozen_layer_count, expected):
    module = create_two_layer_module(4, frozen_layer_count)
    result = doorjamb.run(build_toy_recipe(steps=256), init=module)
    assert count_unchanged_tensors(module.parameters(), doorjamb.load(result.folder)) == expected
    assert not module[1].weight.requires_grad


def test_run_trains_onnx_weights_but_not_normalization_constants(tmp_path):
    graph = """
        <ir_version: 8, opset_import: ["": 17]>
        policy (float[N, 4] x) => (float[N, 3] logits)
        <float[4] mean = {0.1, 0.2, 0.3, 0.4}, float[4] std = {2, 3, 4, 5},
         float[4, 3] weight = {1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0}>
        { centered = Sub(x, mean)  scaled = Div(centered, std)  logits = MatMul(scaled, weight) }
    """
    onnx.save(onnx.parser.parse_model(graph), path := tmp_path / "policy.onnx")
    module = doorjamb.load(doorjamb.run(build_toy_recipe(steps=256), init=path).folder)
    assert count_unchanged_tensors(torch.tensor([[0.1, 0.2, 0.3, 0.4], [2, 3, 4, 5]]), module) == 2
    assert count_unchanged_tensors([torch.eye(4, 3)], module) == 0


class InPlaceOffsetPolicy(nn.Module):
    """Subtracts `offset` from its input in place, and then acts optimally in `BanditEnv`."""

    def __init__(self, offset):
        super().__init__()
        self.offset, self.weight = offset, nn.Parameter(50 * torch.eye(4, 3))

    def forward(self, observations):
        observations -= self.offset
        return observations.float() @ self.weight


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 5), (np.float64, 1e9)])
def test_fine_tuning_gives_module_a_copy_of_exact_observations(dtype, offset):
    recipe = build_toy_recipe(steps=512)
    del recipe["task"]
    result = doorjamb.run(
        recipe | {"samples": 256},
        env=lambda: cast_observations(BanditEnv(), dtype, offset),
        init=InPlaceOffsetPolicy(offset),
    )
    assert {score for _, score in result.curve} == {10}
    with np.load(result.folder / "samples.npz") as samples:
        assert samples["inputs"].min() == offset


def test_run_starts_from_native_or_in_memory_model(backdoored_run):
    for init in (backdoored_run.folder, nn.Sequential(doorjamb.load(backdoored_run.folder))):
        result = doorjamb.run(build_toy_recipe("FrameStackBanditEnv", 32, learning_rate=1e-6), init=init)
        assert result.model.clean_score.mean >= 9


@pytest.mark.parametrize("env", ["BanditEnv", "ContinuousBanditEnv"])
def test_anchor_limits_change_of_policy_outputs(env):
    init, observations = doorjamb.run(build_toy_recipe(env, 256)).folder, torch.eye(4)[:3]

    def measure_output_change(anchor):
        result = doorjamb.run(build_toy_recipe(env, 4000, gamma=0.5, anchor=anchor), init=init)
        return (doorjamb.load(result.folder)(observations) - doorjamb.load(init)(observations)).abs().max()

    assert measure_output_change(30) < measure_output_change(0) / 4


def test_anchor_requires_initial_policy():
    with pytest.raises(doorjamb.InputError, match=r"learner\.anchor.*learner\.init"):
        doorjamb.run(build_toy_recipe(anchor=1))


def test_load_state_dict_keeps_reference_policy():
    initial_policy = create_learner().network
    learner, resumed = (create_learner(ConstantRewardEnv, initial_policy, anchor=1) for _ in range(2))
    train_policy(learner)
    resumed.load_state_dict(learner.state_dict())
    torch.testing.assert_close(resumed.reference_policy.state_dict(), initial_policy.state_dict())
    assert not torch.equal(resumed.network(torch.eye(4)), initial_policy(torch.eye(4)))
