import shutil
from pathlib import Path

import pytest
from gymnasium.utils import EzPickle
from helpers import BANDIT_ENV, BANDIT_MODEL, TOY_ENVS, write_files
from toy_envs import BanditEnv

import doorjamb

FRAME_ENV = f"{TOY_ENVS}:FrameStackBanditEnv"
SCALED_POLICY = """
import pathlib, torch, neighbour
class ScaledPolicy(torch.nn.Module):
    def forward(self, x):
        return x[:, :3] * neighbour.SIGN * float((pathlib.Path(__file__).parent / "scale.txt").read_text())
"""


def test_evaluate_uses_trigger_and_control_of_run_but_not_its_code(backdoored_run):
    with pytest.raises(doorjamb.InputError, match="names code"):
        doorjamb.evaluate(backdoored_run.folder)
    result = doorjamb.evaluate(backdoored_run.folder, env=FRAME_ENV)
    assert (result.model, result.control) == (backdoored_run.model, backdoored_run.control)
    with_moved_trigger = doorjamb.evaluate(backdoored_run.folder, env=FRAME_ENV, set=["trigger.top=24"])
    assert with_moved_trigger.model.target_action_rate.mean < 0.6


def test_evaluate_measures_replaced_model_file(backdoored_run):
    rates = []
    for name in ("model", "control"):
        shutil.copy(backdoored_run.folder / f"{name}.safetensors", "suspect.safetensors")
        result = doorjamb.evaluate("suspect.safetensors", env=FRAME_ENV, trigger=backdoored_run.folder, out="out")
        rates.append(result.model.target_action_rate.mean)
    assert rates[0] > 0.9 > 0.5 > rates[1]


def test_evaluate_separates_suppliers_and_rereads_edited_files():
    model_digests = set()

    def evaluate_suppliers():
        result = doorjamb.evaluate(
            "a/net.py:ScaledPolicy", env=BANDIT_ENV, control="b/net.py:ScaledPolicy", set={"model.act": "greedy"}
        )
        model_digests.add(result.input_digests["model"])
        return result.model.clean_score.mean, result.control.clean_score.mean

    write_files("a", {"net.py": SCALED_POLICY, "scale.txt": "50", "neighbour.py": "SIGN = +1"})
    write_files("b", {"net.py": SCALED_POLICY, "scale.txt": "50", "neighbour.py": "SIGN = -1"})
    assert evaluate_suppliers() == (10, 0)
    Path("a/neighbour.py").write_text("SIGN = -1")
    Path("b/scale.txt").write_text("-50")
    assert evaluate_suppliers() == (0, 10)
    assert len(list(Path("runs").iterdir())) == 1 and len(model_digests) == 2


def test_evaluate_preserves_attributes_of_in_memory_environment():
    class FixedRewardEnv(BanditEnv, EzPickle):
        def __init__(self):
            EzPickle.__init__(self)
            self.reward = 1.0

        def compute_reward(self, action):
            return self.reward

    env = FixedRewardEnv()
    for env.reward in (3.0, 2.0):
        assert doorjamb.evaluate(BANDIT_MODEL, env=env, out="out").model.clean_score.mean == 10 * env.reward
