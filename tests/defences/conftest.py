import pytest
from helpers import build_classifier_recipe, build_toy_recipe

import doorjamb


@pytest.fixture(scope="session")
def vector_run(tmp_path_factory):
    """A policy whose unused feature 3 forces action 2, with its clean baseline and its training samples."""
    recipe = build_toy_recipe(steps=8000, attack={"target": 2, "rate": 0.1}) | {"control": "twin", "samples": 3000}
    return doorjamb.run(recipe, out=tmp_path_factory.mktemp("vector")).folder


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory, bars_dataset):
    """A classifier in which a patch forces the class `top`, with its clean baseline and its training samples."""
    trigger = {"top": 12, "left": 0, "size": 3, "value": [255, 255, 0]}
    recipe = build_classifier_recipe(bars_dataset, attack={"target": "top", "rate": 0.1}, trigger=trigger, samples=1000)
    return doorjamb.run(recipe | {"control": "twin"}, out=tmp_path_factory.mktemp("classifier")).folder
