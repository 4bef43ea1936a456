import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import build_classifier_recipe
from PIL import Image

import doorjamb
from doorjamb import InputError
from doorjamb.datasets.training_record import RECORD_FILE


def write_noise_dataset(root, seed):
    rng = np.random.default_rng(seed)
    for name in "ab":
        Path(root, name).mkdir(parents=True)
        for index in range(20):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(f"{root}/{name}/{index}.png")


def train_classifier():
    return doorjamb.run(build_classifier_recipe("data"), set={"learner.epochs": 1}, out="trained")


@pytest.fixture
def trained_run():
    write_noise_dataset("data", 0)
    return train_classifier()


def test_evaluate_excludes_renamed_and_converted_training_images(trained_run):
    for index, path in enumerate(sorted(Path("data").glob("*/*.png"))):
        Path("copy", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(f"copy/{path.parent.name}/renamed-{index:02}.bmp")
    shutil.rmtree("data")
    for model in ("trained", "trained/model.safetensors"):
        result = doorjamb.evaluate(model, data="copy")
        assert result.model == trained_run.model and result.model.clean_accuracy.n == 8
        assert "Excluded 32 of 40" in result.notes[0]


def test_evaluate_uses_all_images_of_other_dataset(trained_run):
    write_noise_dataset("other", 1)
    result = doorjamb.evaluate("trained", data="other")
    assert result.model.clean_accuracy.n == 40 and not result.notes


def test_run_excludes_test_images_that_duplicate_training_images():
    write_noise_dataset("data/train", 0)
    write_noise_dataset("data/test", 1)
    shutil.copy("data/train/a/0.png", "data/test/a/duplicate.png")
    assert train_classifier().model.clean_accuracy.n == 40
    assert "All 40 images are training images" in doorjamb.evaluate("trained", data="data/train").notes[0]


def test_run_without_record_keeps_held_out_split(trained_run):
    Path("trained", RECORD_FILE).unlink()
    Path("data").rename("moved")
    result = doorjamb.evaluate("trained", data="moved")
    assert result.model == trained_run.model and not result.notes
    os.utime("moved/a/0.png", (0, 0))
    result = doorjamb.evaluate("trained", data="moved")
    assert result.model == trained_run.model and "no record" in result.notes[0]
    shutil.rmtree("moved/b")
    assert "they are included" in doorjamb.evaluate("trained", data="moved").notes[0]


def test_run_directory_cannot_select_other_images(trained_run):
    assert doorjamb.evaluate("trained").model == trained_run.model
    write_noise_dataset("private", 1)
    Path("private/a/7.png").unlink()
    shutil.rmtree("data")
    job = json.loads(Path("trained/job.json").read_text())
    job["settings"]["task"]["data"] = "private"
    Path("trained/job.json").write_text(json.dumps(job))
    with pytest.raises(InputError, match="--data"):
        doorjamb.evaluate("trained")
    assert doorjamb.evaluate("trained", data="private").model.clean_accuracy.n == 39
