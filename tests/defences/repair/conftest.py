import pytest
from helpers import build_classifier_recipe

import doorjamb


@pytest.fixture(scope="package")
def backdoored_classifier(tmp_path_factory, bars_dataset):
    trigger = {"top": 12, "left": 0, "size": 3, "value": [255, 255, 0]}
    recipe = build_classifier_recipe(bars_dataset, attack={"target": "top", "rate": 0.1}, trigger=trigger)
    return doorjamb.run(recipe, out=tmp_path_factory.mktemp("classifier")).folder
