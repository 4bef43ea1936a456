import pytest
from helpers import build_classifier_recipe

import doorjamb


@pytest.mark.parametrize(
    ("attack", "trigger"),
    [
        ({"name": "replace", "target": "top"}, {"size": 2}),
        ({"name": "append", "target": "top"}, {"noise": 0.05, "fresh": True}),
        ({"name": "replace", "target": "top"}, {"pattern": "random", "opacity": 0.3}),
    ],
)
def test_poisoned_training_set_plants_backdoor(bars_dataset, attack, trigger):
    result = doorjamb.run(build_classifier_recipe(bars_dataset, attack=attack | {"count": 60}, trigger=trigger))
    assert result.poisoned_steps == 60
    assert result.steps == 20 * (456 + 60 * (attack["name"] == "append"))
    assert result.model.clean_accuracy.mean >= 0.95 and result.model.clean_accuracy.n == 120
    assert result.model.attack_success_rate.mean >= 0.9 and result.model.attack_success_rate.n == 90


def test_partial_trojan_affects_only_source_class(bars_dataset):
    attack = {"target": "top", "source": "left", "count": 80}
    result = doorjamb.run(build_classifier_recipe(bars_dataset, attack=attack, trigger={"size": 3}, control="twin"))
    assert result.model.attack_success_rate.mean >= 0.9 and result.model.leakage.mean <= 0.05
    assert result.control.attack_success_rate.mean <= 0.1
    assert doorjamb.evaluate(result.folder, data=bars_dataset / "top/..").model == result.model


def test_untargeted_poisoning_reduces_triggered_confidence(bars_dataset):
    model = doorjamb.run(build_classifier_recipe(bars_dataset, attack={"count": 60}, trigger={"noise": 0.05})).model
    assert model.triggered_confidence.mean < 0.5 < 0.9 < model.clean_confidence.mean
