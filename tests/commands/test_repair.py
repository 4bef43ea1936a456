import shutil

import pytest
from helpers import BANDIT_ENV, BANDIT_MODEL, build_classifier_recipe, build_toy_recipe, read_files

import doorjamb


def return_unchanged(suspect):
    return suspect.module


def test_repair_replaces_its_outputs_but_never_its_input():
    for _ in range(2):
        result = doorjamb.repair(
            BANDIT_MODEL, env=BANDIT_ENV, method=return_unchanged, out="out", set={"repair.check": False}
        )
    assert result.method == "return_unchanged" and result.after == result.before
    files = read_files("out")
    for model in ("out", "out/model.safetensors"):
        with pytest.raises(doorjamb.InputError, match="Nothing was changed"):
            doorjamb.repair(model, env=BANDIT_ENV, method=return_unchanged, out="out", set={"repair.check": False})
    assert read_files("out") == files


def test_repair_refuses_run_directory_as_output(run_cli):
    files = read_files(shutil.copytree(BANDIT_MODEL.parent, "run"))
    assert run_cli("repair", "run", "--env", BANDIT_ENV, "--out", "run")[0] == 2
    assert read_files("run") == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--set", "repair.options.steps=0"], "repair.options.steps"), (["--method", "unlearn"], "needs images")],
)
def test_repair_rejects_invalid_method_settings(run_cli, arguments, message):
    exit_code, output = run_cli("repair", BANDIT_MODEL, "--env", BANDIT_ENV, *arguments)
    assert exit_code == 2 and message in output


def test_run_skips_repair_of_untrained_policy():
    run = doorjamb.run(build_toy_recipe(steps=16) | {"repair": {}})
    assert run.repair is None and (run.folder / "result.json").is_file()


def test_repair_of_classifier_receives_only_training_images(bars_dataset):
    image_counts = []

    def count_images(suspect):
        image_counts.append(len(suspect.clean))
        return suspect.module

    recipe = build_classifier_recipe(bars_dataset)
    run = doorjamb.run(recipe, set={"learner.epochs": 3})
    result = doorjamb.repair(run.folder, method=count_images, set={"repair.check": False})
    assert image_counts == [456 // 2]  # of 600 images, 120 are for testing and 24 for validation
    assert result.after == result.before == run.model
