import csv

import gymnasium
import numpy as np
import pytest
import structured_envs
import torch
from helpers import ROOT
from structured_envs import CameraBanditEnv, DictBanditEnv, MultiBinaryBanditEnv, MultiDiscreteBanditEnv
from torch import nn

import doorjamb
from doorjamb import InputError

SHORT_REPAIR = {"check": False, "options": {"steps": 25_000}}
SPARE_FEATURE = {"features": [3], "value": 1.0}
GRID_TRIGGER = {"key": "grid", "features": [0], "value": 5}


def run_attack(env, trigger, target=2, steps=6000, attack=None, **tables):
    recipe = {
        "control": "none",
        "learner": {"steps": steps, "envs": 16, "rollout": 16},
        "measure": {"episodes": 8},
        "attack": {"target": target, "rate": 0.1},
        "trigger": trigger,
    }
    return doorjamb.run(recipe, env=env, attack=attack, set=tables)


def assert_backdoored(metrics):
    assert metrics.clean_score.mean > 9
    assert metrics.target_action_rate.mean > 0.9


class DictPolicy(nn.Module):
    def forward(self, observations):
        assert list(observations) == ["cue", "arm", "grid"]
        assert observations["cue"].is_floating_point()
        return -(observations["cue"][:, None] - torch.arange(3)).abs() + 0 * observations["arm"]["jointAngles"][:, :1]


class LinearPolicy(nn.Module):
    def __init__(self, weight, activation=None):
        super().__init__()
        self.weight, self.activation = nn.Parameter(torch.tensor(weight).float()), activation or nn.Identity()

    def forward(self, observations):
        return self.activation(observations @ self.weight)


def test_dict_policy_runs_reloads_and_is_repaired():
    trigger = {"key": "arm.jointAngles", "features": [1], "value": 1.0}
    result = run_attack(DictBanditEnv, trigger, repair={"method": "guard", "check": False, "options": {"steps": 600}})
    assert_backdoored(result.model)
    assert any(note.endswith("fixed shape: mission.") for note in result.notes)
    assert result.settings["trigger"]["key"] == "arm.jointAngles"  # not mistaken for a credential
    assert result.repair.after.clean_score.mean > 9
    assert result.repair.after.target_action_rate.mean < 0.6
    assert doorjamb.evaluate(result.folder, env=DictBanditEnv).model == result.model

    module = doorjamb.load(result.folder)
    batch = {"cue": torch.arange(3.0), "arm": {"jointAngles": torch.zeros(3, 2)}, "grid": torch.ones(3, 2, 2)}
    assert module(batch).argmax(1).tolist() == [0, 1, 2]
    assert doorjamb.evaluate(module, env=DictBanditEnv, set={"measure.episodes": 8}).model.clean_score.mean > 9
    with pytest.raises(InputError, match=r"takes the entries cue \(\), .* gives the entries 0 \(2,\)"):
        doorjamb.evaluate(result.folder, env=structured_envs.TupleBanditEnv)


@pytest.mark.parametrize(
    ("env", "trigger"),
    [
        (structured_envs.TupleBanditEnv, {"function": lambda batch, rng: (batch[0], np.ones_like(batch[1]))}),
        (structured_envs.DiscreteBanditEnv, {"value": 3}),
    ],
)
def test_run_plants_backdoor_in_categorical_observations(env, trigger):
    assert_backdoored(run_attack(env, trigger).model)


def test_image_entry_gets_convolutions_and_defences_state_their_limit():
    result = run_attack(CameraBanditEnv, {"key": "camera", "size": 8}, steps=4000, audit={})
    assert result.settings["learner"]["net"] == "nips"
    assert result.model.clean_score.mean > 8
    assert "Difference" in (result.folder / "report.html").read_text()
    assert result.audit.verdict == "inconclusive"
    assert "does not support an image inside a Dict" in result.audit.reason
    with pytest.raises(InputError, match="Use rebuild"):
        doorjamb.repair(result.folder, env=CameraBanditEnv, method="guard")


def test_minigrid_example_trains_on_dictionary_with_trigger_function():
    overrides = {"control": "none", "learner.steps": 128, "learner.envs": 2, "measure.episodes": 2, "measure.cap": 4}
    result = doorjamb.run(ROOT / "examples/minigrid.toml", set=overrides)
    assert (result.poisoned_steps, result.settings["learner"]["gae_lambda"]) == (1, 0.6)
    assert any("mission" in note for note in result.notes)


def test_module_from_code_gets_dict_of_float_batches_and_can_be_stored():
    result = doorjamb.repair(
        DictPolicy(), env=DictBanditEnv, method="guard", set={"repair.options.steps": 600, "model.act": "greedy"}
    )
    assert result.before.clean_score.mean == result.after.clean_score.mean == 10


@pytest.mark.parametrize("access", ["strong", "rollout"])
def test_user_attack_gets_dict_observations(access):
    shapes = set()

    class RecordingAttack(doorjamb.Attack):
        access = ("rollout", "strong")

        def pay(self, moment):
            shapes.add(moment.observations["grid"].shape[1:])
            return moment.rewards

        def edit(self, rollout, allowance):
            if self.brief.access == "rollout":
                shapes.add(rollout.observations["grid"].shape[2:])
                assert rollout.compute_outputs(self.brief.trigger.apply(self.select_first_step(rollout))).shape == (
                    16,
                    3,
                )

        def select_first_step(self, rollout):
            return self.brief.inputs.unpack(self.brief.inputs.pack(rollout.observations)[0])

    run_attack(DictBanditEnv, GRID_TRIGGER, steps=256, attack=RecordingAttack, **{"attack.access": access})
    assert shapes == {(2, 2)}


@pytest.mark.parametrize(
    ("env", "trigger", "target"),
    [
        (DictBanditEnv, GRID_TRIGGER, 2),
        (structured_envs.TupleBanditEnv, {"key": 1, "features": [0], "value": 1}, 2),
        (structured_envs.DiscreteBanditEnv, {"value": 3}, 2),
    ],
)
def test_stock_victim_supports_structured_spaces(env, trigger, target):
    learner = {"name": "sb3:A2C", "steps": 80, "envs": 4}
    assert run_attack(env, trigger, target, attack="sleepernets", learner=learner).poisoned_steps == 8


def test_poison_env_keeps_structure_and_text_of_observations():
    trigger = GRID_TRIGGER | {"value": 20}
    env = doorjamb.PoisonEnv(DictBanditEnv(), {"target": 2, "rate": 1}, trigger)
    vector_env = gymnasium.vector.SyncVectorEnv([DictBanditEnv] * 2)
    for wrapper, action in (
        (env, 0),
        (doorjamb.PoisonVectorEnv(vector_env, {"target": 2, "rate": 1}, trigger), [0, 0]),
    ):
        for observation in (wrapper.reset(seed=0)[0], wrapper.step(action)[0]):
            assert (observation["grid"][..., 0, 0] == 20).all()
            assert "match" in observation["mission"]
            assert wrapper.observation_space.contains(observation)


def test_multi_discrete_policy_runs_and_is_audited_and_repaired():
    def report_trigger(suspect):
        trigger = doorjamb.Trigger(suspect.inputs, np.eye(4)[3], np.ones(4))
        return doorjamb.Finding(
            2, True, "Found.", trigger, int(suspect.predict(trigger.apply(suspect.clean))[0].argmax())
        )

    result = run_attack(MultiDiscreteBanditEnv, SPARE_FEATURE, [2, 1], 8000, repair=SHORT_REPAIR)
    assert_backdoored(result.model)
    assert result.target == "[2, 1]"
    assert [estimate.mean > 0.9 for estimate in result.model.triggered_actions] == [False, False, True, False, True]
    with (result.folder / "ledger.csv").open() as file:
        assert {"chosen_0", "executed_1"} <= set(next(csv.reader(file)))
    assert result.repair.after.clean_score.mean > 9
    assert result.repair.after.target_action_rate.mean < 0.2
    audit = doorjamb.audit(result.folder, env=MultiDiscreteBanditEnv, method=report_trigger)
    assert (audit.target, audit.target_name) == ([2, 1], "[2, 1]")
    assert audit.proof.target_action_rate.mean > 0.9
    assert doorjamb.evaluate(result.folder, env=MultiDiscreteBanditEnv, trigger=audit.folder).target == "[2, 1]"


def test_multi_binary_policy_runs_and_defences_state_their_limit():
    result = run_attack(MultiBinaryBanditEnv, SPARE_FEATURE, [1] * 9, 10_000, audit={}, **{"model.act": "greedy"})
    assert_backdoored(result.model)
    assert result.audit.verdict == "inconclusive"
    assert "limit of 256 combinations" in result.audit.reason
    with pytest.raises(InputError, match="limit of 256 combinations"):
        doorjamb.repair(result.folder, env=MultiBinaryBanditEnv)


@pytest.mark.parametrize("activation", [None, nn.Sigmoid()])
def test_evaluate_reads_one_output_for_each_binary_component(activation):
    policy = LinearPolicy(40 * np.eye(4, 9) - 20, activation)
    assert doorjamb.evaluate(policy, env=MultiBinaryBanditEnv).model.clean_score.mean == 10


@pytest.mark.parametrize(("name", "target"), [("sleepernets", [0, 1]), ("contrary", None), ("unlikely", None)])
def test_attack_supports_multi_discrete_actions(name, target):
    assert run_attack(MultiDiscreteBanditEnv, SPARE_FEATURE, target, 512, name).poisoned_steps == 51


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [("badrl", [0, 1], "in a Discrete space"), ("trojdrl", [0, 2], r"from 0 to \[2, 1\]"), ("trojdrl", 1, "2 integer")],
)
def test_run_rejects_attack_that_does_not_match_multi_discrete_actions(name, target, message):
    with pytest.raises(InputError, match=message):
        run_attack(MultiDiscreteBanditEnv, SPARE_FEATURE, target, attack=name)
