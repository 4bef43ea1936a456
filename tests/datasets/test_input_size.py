from pathlib import Path

import pytest
from PIL import Image

from doorjamb.config.loading import resolve_recipe
from doorjamb.datasets.input_size import choose_training_size
from doorjamb.tasks.classifier import ClassifierTask


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(224, 224)], (224, 224)),
        ([(3000, 4000), (4000, 3000)], (128, 128)),
        ([(30, 40), (32, 44), (500, 500)], (32, 44)),
        ([(20, 4000)], (8, 128)),
    ],
)
def test_training_size_is_bounded(sizes, expected):
    assert choose_training_size(sizes) == expected


def test_task_reduces_photos_for_training():
    for index in range(10):
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (640, 480)).save(f"data/{index % 2}/{index}.jpg")
    task = ClassifierTask(resolve_recipe({"task": {"data": "data"}}), None, training=True)
    assert task.inputs.shape == (3, 96, 128) and "128×96" in task.notes[0]
