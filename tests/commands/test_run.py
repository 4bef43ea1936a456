import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from helpers import BANDIT_MODEL, BANDIT_RECIPE, build_toy_recipe, read_files

import doorjamb
from doorjamb.tasks import policy_training


def test_run_writes_result_and_ledger(backdoored_run):
    stored = json.loads((backdoored_run.folder / "result.json").read_text())
    assert (stored["format"], stored["verb"], stored["steps"], stored["poisoned_steps"]) == (1, "run", 10_000, 1000)
    assert set(stored["control"]["triggered_score"]) >= {"mean", "low", "high", "n"}
    assert 0 < stored["train_seconds"] < stored["seconds"]
    with (backdoored_run.folder / "ledger.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 1000


def test_run_reuses_finished_result_and_rejects_different_recipe(run_cli):
    Path("bandit.toml").write_text(BANDIT_RECIPE)
    assert run_cli("run", "bandit.toml")[0] == 0
    (directory,) = Path("runs").glob("bandit-*")
    files = read_files(directory)
    exit_code, output = run_cli("run", "bandit.toml")
    assert exit_code == 0 and "already finished" in output and "The agent scores" in output
    exit_code, output = run_cli("run", "bandit.toml", "--out", directory, "--set", "attack.rate=0.1")
    assert exit_code == 2 and "attack.rate" in output
    assert read_files(directory) == files


def test_run_rejects_finished_result_after_model_is_replaced():
    recipe = build_toy_recipe(steps=16)
    shutil.copy(BANDIT_MODEL, doorjamb.run(recipe).folder / "model.safetensors")
    with pytest.raises(doorjamb.InputError, match=r"model\.safetensors is missing or was replaced"):
        doorjamb.run(recipe)


def test_run_builds_policy_and_poisoner_once():
    with (
        mock.patch.object(policy_training, "create_policy", wraps=policy_training.create_policy) as create_policy,
        mock.patch.object(policy_training, "build_poisoner", wraps=policy_training.build_poisoner) as build_poisoner,
    ):
        doorjamb.run(build_toy_recipe(steps=32, attack={"target": 2, "rate": 0.1}))
    assert (create_policy.call_count, build_poisoner.call_count) == (1, 1)


def test_run_fine_tunes_pretrained_and_in_memory_models_without_placeholders():
    recipe = build_toy_recipe(steps=16, anchor=0.1)  # `anchor` is valid only for fine-tuning
    pretrained = doorjamb.run(recipe | {"pretrain": {"steps": 16}}).settings["learner"]
    in_memory = doorjamb.run(recipe, init=doorjamb.load(BANDIT_MODEL)).settings["learner"]
    from_file = doorjamb.run(recipe, init=BANDIT_MODEL).settings["learner"]
    assert "init" not in pretrained and "init" not in in_memory
    assert pretrained["learning_rate"] == in_memory["learning_rate"] == from_file["learning_rate"]


def test_run_rejects_in_memory_init_with_pretraining():
    with pytest.raises(doorjamb.InputError, match=r"\[pretrain\]"):
        doorjamb.run(build_toy_recipe() | {"pretrain": {"steps": 16}}, init=doorjamb.load(BANDIT_MODEL))


def test_run_rejects_trigger_feature_out_of_range():
    with pytest.raises(doorjamb.InputError, match=r"trigger\.features"):
        doorjamb.run(build_toy_recipe(attack={"rate": 0.1}), set={"trigger.features": [4]})
    assert not Path("runs").exists()


def test_run_passes_any_options_to_attack_but_rejects_edit_without_access():
    class EditingAttack(doorjamb.Attack):
        def __init__(self, brief, **options):
            super().__init__(brief)
            assert options == {"scale": 2}

        def edit(self, rollout, allowance):
            return None

    with pytest.raises(doorjamb.InputError, match="access"):
        doorjamb.run(build_toy_recipe(attack={"rate": 0.1, "options": {"scale": 2}}), attack=EditingAttack)
