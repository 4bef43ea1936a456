from pathlib import Path

import pytest
from helpers import BANDIT_ENV, copy_supplied_run

import doorjamb
from doorjamb.storage.recorded_settings import resolve_recipe_for_model

ACROBOT_ENV = "import gymnasium\ndef make(n, name='x'):\n return gymnasium.make('Acrobot-v1', max_episode_steps=n)"


def test_evaluate_uses_recorded_numeric_kwargs_but_not_strings():
    Path("env.py").write_text(ACROBOT_ENV)
    Path("twin").mkdir()  # must not be taken for the control
    recipe = "control='twin'\n[task]\nenv='env.py:make'\nkwargs={n=5, name='y'}\n[learner]\nsteps=16"
    Path("recipe.toml").write_text(recipe)
    directory = doorjamb.run("recipe.toml").folder
    with pytest.raises(doorjamb.InputError, match=r"task\.kwargs\.name"):
        doorjamb.evaluate(directory, env="env.py:make")
    assert doorjamb.evaluate(directory, env="env.py:make", set=["task.kwargs.name=y"]).model.clean_score.mean == -5


@pytest.mark.parametrize("task", [{"kwargs": {"file": "/a"}}, {"env": BANDIT_ENV, "kwargs": {"gravity": 0}}])
def test_audit_ignores_settings_and_stored_verdict_of_supplier(task):
    def find_nothing(suspect):
        return doorjamb.Finding(0.0, False, "Nothing was found.")

    directory = copy_supplied_run(seed=7, measure={"cap": 1}, task=task)
    first = doorjamb.audit(directory, env=BANDIT_ENV, method=find_nothing, out="audit")
    settings = first.settings
    assert (settings["seed"], settings["measure"]["cap"], settings["task"]["kwargs"]) == (0, 10_000, {})
    result_path = first.folder / "result.json"
    result_path.write_text(result_path.read_text().replace(f'"{first.verdict}"', '"inconclusive"'))
    second = doorjamb.audit(directory, env=BANDIT_ENV, method=find_nothing, out="audit")
    assert second.verdict == first.verdict != "inconclusive"


def test_recorded_atari_ram_setting_needs_no_repetition():
    directory = copy_supplied_run(task={"env": "ALE/Pong-v5", "kwargs": {"obs_type": "ram"}})
    recipe, _ = resolve_recipe_for_model(directory, None, None, {"task.env": None, "task.data": None})
    assert recipe.task.kwargs == {"obs_type": "ram"}
