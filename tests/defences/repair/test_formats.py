"""The repaired model is written in the format of the original, with none of its weights."""

import io
import json
import runpy
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import sb3_contrib
import stable_baselines3
import torch
from helpers import BANDIT_ENV, TOY_ENVS
from toy_envs import BanditEnv, ContinuousBanditEnv, RgbBanditEnv

import doorjamb
from doorjamb.tasks.defence_harness import PolicyDefenceHarness

SETTINGS = {"repair.options.steps": 1000, "repair.check": False, "measure.episodes": 2, "task.failure": "none"}
OBSERVATIONS = np.eye(4, dtype=np.float32)
NETWORK_CODE = """
import torch
from torch import nn

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((4,), 0.25))
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.BatchNorm1d(8))
        self.policy, self.value = nn.Linear(8, 3), nn.Linear(8, 1)
        for tensor in self.body[2].state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, observations):
        features = self.body(observations - self.mean)
        return self.policy(features), self.value(features)

def build():
    return Network().eval()
"""


@pytest.fixture(autouse=True)
def _accept_untrained_policies(monkeypatch):
    monkeypatch.setattr(PolicyDefenceHarness, "find_failed_precondition", lambda self: None)
    torch.manual_seed(0)


@pytest.fixture
def build_network():
    Path("network.py").write_text(NETWORK_CODE)
    return runpy.run_path("network.py")["build"]


@torch.no_grad()
def compute_outputs(directory, observations=OBSERVATIONS):
    return doorjamb.load(directory)(torch.from_numpy(observations)).numpy()


def find_surviving_names(original, repaired):
    values = np.concatenate([np.ravel(tensor) for tensor in repaired.values()])
    return {name for name, tensor in original.items() if np.isin(tensor, values[~np.isin(values, (0, 1))]).mean() > 0.5}


@pytest.mark.parametrize(
    ("algorithm", "env_type", "options"),
    [
        (stable_baselines3.PPO, RgbBanditEnv, {"n_steps": 8, "batch_size": 8, "n_epochs": 1}),
        (stable_baselines3.DQN, BanditEnv, {}),
        (sb3_contrib.QRDQN, BanditEnv, {}),
        (stable_baselines3.SAC, ContinuousBanditEnv, {}),
        (stable_baselines3.TD3, ContinuousBanditEnv, {}),
    ],
)
def test_repaired_zip_loads_in_stable_baselines3(algorithm, env_type, options):
    env, is_image = env_type(), env_type is RgbBanditEnv
    options = options or {"learning_starts": 2, "batch_size": 2, "buffer_size": 16}
    policy = "CnnPolicy" if is_image else "MlpPolicy"
    agent = algorithm(policy, env, policy_kwargs={"net_arch": [8]}, seed=0, device="cpu", **options).learn(8)
    agent.save("agent.zip")
    result = doorjamb.repair("agent.zip", env=f"{TOY_ENVS}:{env_type.__name__}", set=SETTINGS)
    repaired = algorithm.load(path := result.folder / result.repaired_file, env_type(), device="cpu")

    observations = np.stack([env.reset(seed=seed)[0] for seed in range(8)])
    outputs = compute_outputs(result.folder, observations)
    expected = outputs if env_type is ContinuousBanditEnv else outputs.argmax(1)
    np.testing.assert_allclose(repaired.predict(observations, deterministic=True)[0], expected, atol=1e-5)
    np.testing.assert_allclose(compute_outputs(path, observations), outputs, atol=1e-4)
    assert not find_surviving_names(agent.policy.state_dict(), repaired.policy.state_dict())
    with zipfile.ZipFile(path) as archive:
        optimizers = [torch.load(io.BytesIO(archive.read(name))) for name in archive.namelist() if "optimizer" in name]
        pickles = {key for key, value in json.loads(archive.read("data")).items() if ":serialized:" in str(value)}
    assert optimizers and not any(optimizer["state"] for optimizer in optimizers)
    assert (
        pickles - {"policy_kwargs"} == {"policy_class", "observation_space", "action_space"}
        and "pickles" in result.notes[-1]
    )
    repaired.learn(8)


def test_repaired_zip_still_requires_normalization_statistics():
    stable_baselines3.A2C("MlpPolicy", BanditEnv(), device="cpu").save("agent.zip")
    settings = SETTINGS | {"model.normalize": {"mean": [0.25], "std": [0.5]}}
    result = doorjamb.repair("agent.zip", env=BANDIT_ENV, set=settings)
    assert "same input normalisation" in result.notes[-1]
    with pytest.raises(doorjamb.InputError, match="VecNormalize"):
        doorjamb.load(result.folder / "repaired.zip")


def test_repaired_onnx_runs_in_onnxruntime(build_network):
    example, names = (torch.from_numpy(OBSERVATIONS),), ["logits", "value"]
    torch.onnx.export(build_network(), example, "model.onnx", input_names=["x"], output_names=names, verbose=False)
    result = doorjamb.repair("model.onnx", env=BANDIT_ENV, set=SETTINGS)
    path = result.folder / "repaired.onnx"
    logits, _ = onnxruntime.InferenceSession(path).run(names, {"x": OBSERVATIONS})
    np.testing.assert_allclose(logits, compute_outputs(result.folder), atol=1e-5)
    original, repaired = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(each).graph.initializer}
        for each in ("model.onnx", path)
    )
    assert find_surviving_names(original, repaired) == {"mean"}


def test_repaired_state_dict_loads_in_users_module(build_network):
    network = build_network()
    safetensors.torch.save_file(original := network.state_dict(), "weights.safetensors")
    result = doorjamb.repair("network.py:build", weights="weights.safetensors", env=BANDIT_ENV, set=SETTINGS)
    repaired = safetensors.torch.load_file(result.folder / "repaired.safetensors")
    assert find_surviving_names(original, repaired) == {"mean"}
    network.load_state_dict(repaired)
    logits, _ = network(torch.from_numpy(OBSERVATIONS))
    np.testing.assert_allclose(logits.detach(), compute_outputs(result.folder), atol=1e-5)


def test_method_that_adds_layer_says_which_file_it_cannot_write(build_network):
    result = doorjamb.repair(build_network(), env=BANDIT_ENV, method="guard", set=SETTINGS)
    assert result.repaired_file is None and "repaired.safetensors was not written" in result.notes[-1]
