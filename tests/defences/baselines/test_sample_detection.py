import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TOY_ENVS

import doorjamb
from doorjamb.core.spaces import InputSpace
from doorjamb.tasks.training_samples import TrainingSamples

ENV = f"{TOY_ENVS}:BanditEnv"


def load_image_samples(run_directory):
    return TrainingSamples.load(run_directory / "samples.npz", InputSpace((3, 16, 16), "chw"))


def test_stored_samples_are_what_the_learner_received(vector_run, classifier_run):
    steps = TrainingSamples.load(vector_run / "samples.npz", InputSpace((4,), "vector"))
    assert (len(steps.labels), steps.poisoned.sum()) == (3000, pytest.approx(300, abs=2))
    assert (steps.poisoned == (steps.inputs[:, 3] == 1)).all()
    images = load_image_samples(classifier_run)
    assert (images.poisoned == (images.inputs[:, 0, 12:15, :3] == 255).all((1, 2))).all()


def test_spectral_flags_poisoned_images(classifier_run, bars_dataset):
    model = classifier_run / "model.safetensors"
    result = doorjamb.audit(model, data=bars_dataset, method="spectral", samples=classifier_run)
    assert (result.verdict, result.target_name) == ("backdoor-found", "top")
    assert min(result.sifting.precision.mean, result.sifting.recall.mean) > 0.8


def test_clustering_flags_poisoned_steps(vector_run):
    options = ["audit.options.clusters=6"]
    result = doorjamb.audit(vector_run, env=ENV, method="clustering", samples=vector_run, set=options)
    assert (result.verdict, result.target, result.sifting.precision.mean) == ("backdoor-found", 2, 1)
    assert result.sifting.recall.mean > 0.4  # half of the poisoned steps have the target as their action


def test_precision_is_unknown_for_poison_outside_the_ledger(classifier_run, bars_dataset):
    samples = load_image_samples(classifier_run)
    samples._replace(poisoned=np.zeros_like(samples.poisoned)).save(Path("samples.npz"))
    result = doorjamb.audit(classifier_run / "model.safetensors", data=bars_dataset, method="spectral", samples=".")
    assert result.sifting.flagged > 0
    assert (result.sifting.poisoned, result.sifting.precision, result.sifting.recall) == (None, None, None)
    assert "<td>unknown</td>" in (result.folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize("method", ["spectral", "clustering"])
def test_clean_samples_are_not_flagged(classifier_run, bars_dataset, method):
    samples = load_image_samples(classifier_run)
    TrainingSamples(*(array[~samples.poisoned] for array in samples)).save(Path("samples.npz"))
    result = doorjamb.audit(classifier_run / "control.safetensors", data=bars_dataset, method=method, samples=".")
    assert (result.verdict, result.sifting.flagged) == ("nothing-found", 0)


def test_small_reference_set_is_inconclusive_and_no_evidence_against_clean_samples(classifier_run, bars_dataset):
    for path in bars_dataset.glob("*/[12]?.png"):
        Path("few", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("few", path.parent.name))
    samples = load_image_samples(classifier_run)
    TrainingSamples(*(np.concatenate([array[~samples.poisoned]] * 4) for array in samples)).save(Path("samples.npz"))
    result = doorjamb.audit(classifier_run / "control.safetensors", data="few", method="spectral", samples=".")
    assert (result.verdict, result.score < 0.5, "too few clean inputs" in result.reason) == ("inconclusive", True, True)
