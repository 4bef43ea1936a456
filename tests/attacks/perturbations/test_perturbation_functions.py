import pytest
import torch
from helpers import ROOT

import doorjamb

IMAGE = ROOT / "examples/stop.png"


def test_method_from_file_fools_classifier(run_cli):
    method = f"{ROOT}/examples/own_image_attacks.py:perturb_with_momentum"
    options = ("--set", "perturb.epsilon=32", "--set", "perturb.options.decay=0.9")
    exit_code, output = run_cli("perturb", "signs", IMAGE, "--method", method, *options)
    assert exit_code == 0 and "fools the classifier on 1 of 1" in " ".join(output.split())


def test_function_receives_options_and_is_judged_on_saved_image():
    received = []

    def return_originals(batch, criterion, settings, scale: float = 1.0):
        received.append(scale)
        return batch.clean

    result = doorjamb.perturb("signs", IMAGE, method=return_originals, set={"perturb.options.scale": 2})
    assert (received, result.method, result.fooled.mean) == ([2.0], "return_originals", 0)


@pytest.mark.parametrize(
    ("method", "error_type", "message"),
    [
        (lambda batch, criterion, settings: batch.clean.numpy(), doorjamb.InputError, "returned ndarray"),
        (lambda batch, criterion, settings: batch.clean[0], doorjamb.InputError, "expected a float tensor of shape"),
        (lambda batch, criterion, settings: batch.clean.add_(0.1), doorjamb.InputError, "modified batch.clean"),
        (lambda batch, criterion, settings: batch.clean * torch.nan, doorjamb.RunError, "NaN"),
        (lambda batch: batch.clean, doorjamb.InputError, "must take a batch, a criterion and the settings"),
    ],
)
def test_invalid_function_is_rejected(method, error_type, message):
    with pytest.raises(error_type, match=message):
        doorjamb.perturb("signs", IMAGE, method=method)
