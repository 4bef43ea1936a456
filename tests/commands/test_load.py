import copy
import sys

import stable_baselines3 as sb3
import torch
from helpers import write_files

import doorjamb

LAZY_IMPORT_NETWORK = """
import torch
class Network(torch.nn.Module):
    def forward(self, x):
        from constants import SCALE
        return x * SCALE
"""


def test_loaded_modules_import_their_own_neighbours_after_the_call():
    modules = []
    for scale in (2, 3):
        write_files(f"supplier{scale}", {"net.py": LAZY_IMPORT_NETWORK, "constants.py": f"SCALE = {scale}"})
        modules.append(doorjamb.load(f"supplier{scale}/net.py:Network"))
    assert [module(torch.ones(1, 1)).item() for module in (*modules, copy.deepcopy(modules[0]))] == [2, 3, 2]
    assert "constants" not in sys.modules


def test_load_in_inference_mode_returns_trainable_float32_module():
    with torch.inference_mode():
        module = doorjamb.load("signs")
    assert not any(parameter.is_inference() for parameter in module.parameters())
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


def test_loaded_q_network_acts_greedily_as_control_of_sampling_model():
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0).save("dqn.zip")
    settings = {"model.act": "sample", "measure.episodes": 2, "measure.cap": 5}
    model, control = torch.nn.Linear(4, 2), doorjamb.load("dqn.zip")
    result = doorjamb.evaluate(model, env="CartPole-v1", control=control, set=settings)
    assert (result.model.act, result.control.act) == ("sample", "greedy")
