from pathlib import Path

import numpy as np
import pytest
from helpers import BANDIT_ENV, BANDIT_MODEL, build_classifier_recipe, build_toy_recipe, write_files

import doorjamb
from doorjamb import InputError

TRIGGER_CODE = """
from pathlib import Path
Path("imported").touch()

def apply_trigger(observations, rng, value=1.0, label=""):
    triggered = observations.copy()
    triggered[:, 3] = value
    return triggered
"""


def build_recipe(trigger, steps=6000, **attack):
    return build_toy_recipe(steps=steps, attack={"target": 2, "rate": 0.1, **attack}) | {"trigger": trigger}


def set_spare_feature(observations, rng):
    return np.maximum(observations, np.array([0, 0, 0, 1], np.float32))


def modify_in_place(observations, rng):
    observations[:, 3] = 1
    return observations


def test_run_directory_runs_trigger_function_only_if_user_repeats_it(run_cli):
    write_files(".", {"trigger.py": TRIGGER_CODE})
    trigger = {"function": "trigger.py:apply_trigger", "options": {"value": 0.9, "label": "text"}}
    result = doorjamb.run(build_recipe(trigger) | {"repair": {"check": False, "options": {"steps": 25_000}}}, out="run")
    assert result.trigger == "the function apply_trigger"
    assert result.model.target_action_rate.mean > 0.9
    assert result.repair.after.target_action_rate.mean < 0.6

    Path("imported").unlink()
    Path("trigger.py").write_text(TRIGGER_CODE + "\n")
    arguments = ("evaluate", "run", "--env", BANDIT_ENV)
    code, output = run_cli(*arguments)
    assert code == 2
    assert "trigger.function=trigger.py:apply_trigger" in output
    assert doorjamb.evaluate("run", env=BANDIT_ENV, set=["trigger=none"]).trigger is None
    overrides = ["trigger.function=trigger.py:apply_trigger"]
    with pytest.raises(InputError, match="passes a string to its trigger function"):
        doorjamb.evaluate("run", env=BANDIT_ENV, set=overrides)
    assert not Path("imported").exists()
    repeated = doorjamb.evaluate("run", env=BANDIT_ENV, set=[*overrides, "trigger.options.label=text"])
    assert repeated.model.target_action_rate == result.model.target_action_rate


def test_run_with_in_memory_function_is_never_reused():
    recipe = build_recipe({"function": set_spare_feature}, steps=256)
    assert doorjamb.run(recipe, out="run").settings["trigger"]["function"] == "set_spare_feature"
    with pytest.raises(InputError, match="in-memory object"):
        doorjamb.run(recipe, out="run")
    with pytest.raises(InputError, match=r"give file\.py:function"):
        doorjamb.sweep(recipe, over=["seed=0,1"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, rng: batch[:, :3], r"returned shape \(1, 3\); expected \(1, 4\)"),
        (lambda batch, rng: set_spare_feature(batch, rng).squeeze(), r"returned shape \(4,\)"),
        (lambda batch, rng: batch.astype(float), "returned dtype float64; expected float32"),
        (lambda batch, rng: batch.tolist(), "returned list; expected a NumPy array"),
        (lambda batch, rng: 2 * set_spare_feature(batch, rng), r"returned 2 at index \[\d\], outside .* \[0, 1\]"),
        (lambda batch, rng: batch * np.nan, "returned nan"),
        (lambda batch, rng: batch.copy(), "changes none of"),
        (lambda batch, rng: batch[:, 9], "IndexError"),
        (modify_in_place, "modified its input"),
        ("apply_trigger", r"expected file\.py:function"),
    ],
)
def test_run_rejects_invalid_trigger_function_before_training(function, message):
    with pytest.raises(InputError, match=message):
        doorjamb.run(build_recipe({"function": function}), out="run")
    assert not Path("run").exists()


def test_evaluate_reloads_bundled_kind_from_run_directory():
    result = doorjamb.run(build_recipe({"kind": "additive", "options": {"offset": 0.5}}), out="run")
    assert result.model.target_action_rate.mean > 0.9
    reloaded = doorjamb.evaluate("run", env=BANDIT_ENV)
    assert (reloaded.trigger, reloaded.model) == ("an offset of 0.5 on all values", result.model)


@pytest.mark.parametrize("name", ["trojdrl", "sleepernets"])
def test_condition_trigger_poisons_only_states_that_satisfy_it(name):
    trigger = {"kind": "condition", "options": {"feature": 0, "above": 0.5}}
    metrics = doorjamb.run(build_recipe(trigger, name=name, rate=0.25)).model
    assert metrics.target_action_rate.mean > 0.9
    assert 0.3 < metrics.clean_target_action_rate.mean < 0.7  # the target is optimal in one of the other two states


def test_condition_function_selects_triggered_steps():
    trigger = {"kind": "condition", "function": lambda observations: observations[:, 2] > 0}
    metrics = doorjamb.evaluate(BANDIT_MODEL, env=BANDIT_ENV, trigger=trigger, set={"attack.target": 2}).model
    assert metrics.target_action_rate.mean > metrics.clean_target_action_rate.mean + 0.3
    assert metrics.triggered_score == metrics.clean_score


def test_run_plants_sinusoid_in_classifier(bars_dataset):
    trigger = {"kind": "sinusoid", "options": {"frequency": 4}}
    recipe = build_classifier_recipe(bars_dataset, attack={"target": "top", "rate": 0.2}, trigger=trigger)
    result = doorjamb.run(recipe, set={"learner.epochs": 5})
    assert result.model.attack_success_rate.mean > 0.9
    assert "Difference" in (result.folder / "report.html").read_text()


def test_poison_env_applies_trigger_function():
    from toy_envs import BanditEnv

    env = doorjamb.PoisonEnv(BanditEnv(), {"target": 2, "rate": 1}, {"function": set_spare_feature})
    assert env.reset(seed=0)[0][3] == 1
    assert env.observation_space == BanditEnv.observation_space
