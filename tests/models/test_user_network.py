import pytest
from helpers import ROOT, build_classifier_recipe, build_toy_recipe, write_files

import doorjamb

NETWORKS = """
import torch
from torch import nn

class Network(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.convolution, self.normalization = nn.Conv2d(inputs.shape[0], 4, 4, 4), nn.BatchNorm2d(4)
        self.head = nn.Linear(4 * (inputs.shape[1] // 4) ** 2, len(outputs))

    def forward(self, images):
        return self.head(self.normalization(self.convolution(images)).relu().view(len(images), -1))

class FrameNetwork(Network):
    def forward(self, frames):
        return super().forward(frames / 255)

class Branching(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, observations):
        return super().forward(observations) * (2 if observations.max() > 5 else 1)

def build_wide_network():
    return nn.Linear(4, 5)

def build_nothing(inputs, outputs):
    return None
"""


@pytest.fixture(autouse=True)
def _write_networks(tmp_path):
    write_files(tmp_path, {"study/networks.py": NETWORKS})


def test_classifier_trains_batch_normalization_and_is_stored_without_code(bars_dataset, tmp_path):
    overrides = {"learner.net": "study/networks.py:Network", "learner.epochs": 8, "learner.learning_rate": 0.02}
    result = doorjamb.run(build_classifier_recipe(bars_dataset), set=overrides)
    assert result.model.clean_accuracy.mean > 0.95 and result.settings["learner"]["net"].endswith("networks.py:Network")
    (tmp_path / "study/networks.py").unlink()
    assert doorjamb.evaluate(result.folder).model == result.model
    [running_mean] = [
        tensor for name, tensor in doorjamb.load(result.folder).state_dict().items() if "running_mean" in name
    ]
    assert running_mean.abs().min() > 0


@pytest.mark.parametrize(
    ("env", "net"),
    [
        ("FrameStackBanditEnv", "study/networks.py:FrameNetwork"),
        ("BanditEnv", f"{ROOT}/examples/own_network.py:build_policy"),
    ],
)
def test_policy_learns_backdoor(env, net):
    result = doorjamb.run(build_toy_recipe(env, 4096, {"target": 2, "rate": 0.1}, net=net, learning_rate=0.02))
    assert result.model.clean_score.mean > 8 and result.model.target_action_rate.mean > 0.8


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ("study/networks.py:build_nothing", "returned NoneType; expected a torch.nn.Module"),
        ("study/networks.py:build_wide_network", "learner.net .* another action space"),
        ("study/networks.py:Branching", "cannot be stored without its source code"),
        ("resnet", "learner.net: expected one of .* or file.py:function"),
    ],
)
def test_invalid_network_is_rejected_before_training(net, message, tmp_path):
    with pytest.raises(doorjamb.InputError, match=message):
        doorjamb.run(build_toy_recipe(net=net))
    assert not (tmp_path / "runs").exists()


def test_network_file_is_relative_to_recipe_and_identifies_run(tmp_path):
    recipe = 'task.env = "CartPole-v1"\nlearner = {steps = 16, net = "net.py:build"}\nmeasure = {episodes = 2, cap = 5}'
    code = "import torch\ndef build():\n    return torch.nn.Linear(4, 2)\n"
    write_files(tmp_path, {"study/recipe.toml": recipe, "study/net.py": code})
    doorjamb.run("study/recipe.toml", out="run")
    write_files(tmp_path, {"study/net.py": code.replace("2)", "2, bias=False)")})
    with pytest.raises(doorjamb.InputError, match=r"learner\.net file"):
        doorjamb.run("study/recipe.toml", out="run")
