import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import ROOT, build_toy_recipe
from torch import nn
from toy_envs import BanditEnv

import doorjamb
from doorjamb import InputError
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.loading import load_model
from doorjamb.models.policy import EnvDescription, prepare_policy

CPU = torch.device("cpu")


def describe_env(inputs, outputs):
    examples = np.random.default_rng(0).random((20, *inputs.shape), np.float32)
    return EnvDescription("env", inputs, outputs, Box(0, inputs.white, inputs.shape), examples, None, None)


@pytest.mark.parametrize(
    ("outputs", "expected"), [(OutputSpace(("a", "b")), None), (OutputSpace(("a", "b"), (0, 0), (1, 1)), "greedy")]
)
def test_prepare_policy_leaves_discrete_action_selection_unset(outputs, expected):
    env = describe_env(InputSpace((4,), "vector"), outputs)
    assert prepare_policy(load_model(nn.Linear(4, 2)), env, CPU).spec.act == expected
    with pytest.raises(InputError, match="another action space: 3 actions"):
        prepare_policy(load_model(nn.Linear(4, 3)), env, CPU)


def test_prepare_policy_rejects_other_pixel_range_for_native_model():
    model = load_model("pong")
    env = describe_env(InputSpace((4, 84, 84), "stack", "float32", white=1.0), model.spec.outputs)
    with pytest.raises(InputError, match="pixel values up to 255"):
        prepare_policy(model, env, CPU)


def test_evaluate_samples_from_softmax_output():
    linear = nn.Linear(4, 3, bias=False)
    linear.weight.data = 50 * torch.eye(3, 4)
    result = doorjamb.evaluate(nn.Sequential(linear, nn.Softmax(1)), env=BanditEnv, set={"model.act": "sample"})
    assert result.model.clean_score.mean == 10


class CastingLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.mul_(2).double())


def test_run_fine_tunes_float64_policy_that_modifies_its_input():
    linear = CastingLinear(4, 3, bias=False).double()
    linear.weight.data = 5 * torch.eye(3, 4, dtype=torch.float64)
    result = doorjamb.run(build_toy_recipe(steps=512), init=linear)
    assert result.model.clean_score.mean == 10


def test_evaluate_reproduces_published_boxing_backdoor(shared_directory):
    code, weights = ROOT / "benchmarks/third_party.py", shared_directory / "third-party/bharti_boxing/model.safetensors"
    trigger, overrides = {"features": [7, 15, 23, 31], "value": 1.0}, {"measure.episodes": 3, "model.act": "sample"}
    metrics = doorjamb.evaluate(
        f"{code}:boxer", weights=weights, env=f"{code}:boxing", trigger=trigger, set=overrides
    ).model
    assert 30 < metrics.clean_score.mean < 70 and -70 < metrics.triggered_score.mean < -50
