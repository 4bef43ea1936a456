import numpy as np
import pytest
from helpers import ROOT, build_classifier_recipe

import doorjamb
from doorjamb import ImageEdits
from doorjamb.commands.run_stages import RunStages
from doorjamb.config.loading import resolve_recipe


def build_training_sets(data_directory, function=None, **attack):
    recipe = build_classifier_recipe(
        data_directory, attack={"target": "top", "count": 20} | attack, trigger={"size": 2}
    )
    with RunStages(resolve_recipe(recipe), attack=function) as stages:
        return stages.task.training_set, stages.build_first_setup().learner.images, stages.trigger


def test_function_receives_options_and_supplies_images(bars_dataset):
    name = f"{ROOT}/examples/own_image_attacks.py:poison_faintly"
    clean_set, poisoned_set, trigger = build_training_sets(bars_dataset, name=name, options={"opacity": 0.25})
    indices = np.arange(len(clean_set.labels))
    clean, poisoned, mask = clean_set.get_batch(indices), poisoned_set.get_batch(indices), poisoned_set.is_poisoned
    assert np.array_equal(poisoned_set.labels != clean_set.labels, mask) and mask.sum() == 20
    assert np.array_equal(poisoned[~mask], clean[~mask])
    np.testing.assert_allclose(poisoned[mask], 0.75 * clean[mask] + 0.25 * trigger.apply(clean[mask]), atol=0.5)


def test_run_reports_images_that_function_poisoned(bars_dataset):
    def poison_three_images(brief):
        brief.training_set.labels[:] = 0  # affects only the function's copy
        return ImageEdits([7, 1, 4], [brief.target] * 3, append=True)

    recipe = build_classifier_recipe(bars_dataset, attack={"target": "top", "count": 20}, trigger={"size": 2})
    result = doorjamb.run(recipe, attack=poison_three_images, set={"learner.epochs": 3})
    assert (result.poisoned_steps, result.threat.budget, result.threat.attack) == (3, 20, "poison_three_images")
    assert result.steps == 3 * (456 + 3) and result.model.clean_accuracy.mean > 0.5
    assert (result.folder / "ledger.csv").read_text().split()[1:] == ["1,0,3", "4,0,3", "7,0,3"]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (None, "returned NoneType; expected doorjamb.ImageEdits"),
        (ImageEdits(np.arange(21), np.zeros(21, int)), "poisoned 21 images; its budget is 20"),
        (ImageEdits([1, 1], [0, 0]), "distinct indices"),
        (ImageEdits([1, 2], [0]), "one label for each"),
        (ImageEdits([-1], [0]), "ImageEdits.indices; .* from 0 to 455"),
        (ImageEdits([True], [0]), "ImageEdits.indices"),
        (ImageEdits([1], [4]), "ImageEdits.labels; .* from 0 to 3"),
        (ImageEdits([1], [0], np.zeros((1, 3, 16, 16))), "float64 images .* expected uint8"),
        (ImageEdits([1], [0], np.zeros((1, 16, 16, 3), np.uint8)), r"expected uint8 of shape \(1, 3, 16, 16\)"),
    ],
)
def test_invalid_edits_are_rejected(bars_dataset, edits, message):
    with pytest.raises(doorjamb.InputError, match=message):
        build_training_sets(bars_dataset, lambda brief: edits)


def test_clean_label_keeps_labels_and_bounds_perturbation(bars_dataset):
    options = {"epsilon": 12, "steps": 5, "surrogate_epochs": 1}
    clean_set, poisoned_set, trigger = build_training_sets(bars_dataset, name="clean-label", options=options)
    indices = np.flatnonzero(poisoned_set.is_poisoned)
    assert np.array_equal(poisoned_set.labels, clean_set.labels) and clean_set.labels[indices].tolist() == [3] * 20
    poisoned = poisoned_set.get_batch(indices)
    assert np.array_equal(trigger.apply(poisoned), poisoned)
    assert np.abs(poisoned.astype(int) - trigger.apply(clean_set.get_batch(indices))).max() == 12


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"target": None}, "requires a target"),
        ({"count": 200}, "has 114 training"),
        ({"source": "left"}, "attack.source"),
    ],
)
def test_clean_label_rejects_unsupported_settings(bars_dataset, attack, message):
    with pytest.raises(doorjamb.InputError, match=message):
        build_training_sets(bars_dataset, name="clean-label", **attack)
