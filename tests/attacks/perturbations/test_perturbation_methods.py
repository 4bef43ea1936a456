from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import doorjamb
from doorjamb import InputError
from doorjamb.attacks.perturbations.batch import compute_dot_product
from doorjamb.attacks.perturbations.lbfgs import minimize_lbfgs
from doorjamb.attacks.perturbations.registry import PERTURBATIONS

IMAGE = np.random.default_rng(0).integers(100, 156, (16, 16, 3), np.uint8)
WEIGHTS = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)) / 4


class LinearClassifier(nn.Module):
    """Class 0 leads by one logit on `IMAGE`. The inputs pass through `preprocess`, the logits `postprocess`."""

    def __init__(self, preprocess=torch.clone, postprocess=torch.clone):
        super().__init__()
        self.register_buffer("weights", WEIGHTS.clone())
        self.preprocess, self.postprocess = preprocess, postprocess

    def forward(self, images):
        score = ((self.preprocess(images) - torch.tensor(IMAGE).permute(2, 0, 1) / 255) * self.weights).sum((1, 2, 3))
        return self.postprocess(torch.stack([torch.ones_like(score), score], 1))


def run_method(method, model=None, **settings):
    """Return the result and the saved perturbation."""
    overrides = {f"perturb.{key}": value for key, value in settings.items()}
    result = doorjamb.perturb(model or LinearClassifier(), IMAGE, method=method, set=overrides)
    return result, (np.array(Image.open(result.images[0].output), float) - IMAGE).transpose(2, 0, 1)


def test_methods_find_optimum_of_linear_model():
    weights = WEIGHTS.numpy()
    assert (run_method("fgsm", epsilon=4)[1] == 4 * np.sign(weights)).all()
    result, delta = run_method("pgd", epsilon=4, target=1)
    assert result.images[0].fooled and np.abs(delta).max() == 4
    result, delta = run_method("jsma", target=1)
    assert result.images[0].fooled
    assert set(np.flatnonzero(delta)) == set(np.argsort(-weights.ravel())[: np.count_nonzero(delta)])
    result, delta = run_method("lbfgs", target=1)
    assert result.images[0].fooled
    assert np.linalg.norm(delta / 255) == pytest.approx(1 / np.linalg.norm(weights), rel=0.15)
    assert run_method("isa", target=1)[0].images[0].ssim >= result.images[0].ssim


def test_perturb_calls_user_method():
    Path("My_Method.py").write_text("def brighten(batch, criterion, settings):\n    return batch.clean + 2 / 255\n")
    assert (run_method("My_Method.py:brighten")[1] == 2).all()


def test_batched_lbfgs_solves_bounded_quadratic():
    center, scales = torch.linspace(-0.5, 1.5, 24).view(2, 3, 2, 2), torch.logspace(0, 1.5, 24).view(2, 3, 2, 2)
    solution = minimize_lbfgs(
        lambda x: compute_dot_product(scales * (x - center), x - center), torch.full_like(center, 0.5), 60
    )
    torch.testing.assert_close(solution, center.clamp(0, 1), atol=5e-3, rtol=0)


def test_failed_attack_is_reported_with_note():
    result, _ = run_method("fgsm", epsilon=1)
    (image,) = result.images
    assert not image.fooled and image.imperceptible and image.predicted == image.label
    assert "not that the model is robust" in result.notes[-1]


def test_training_mode_and_softmax_do_not_change_perturbation():
    _, expected = run_method("isa")
    for model in (nn.Sequential(nn.Dropout(), LinearClassifier()), nn.Sequential(LinearClassifier(), nn.Softmax(1))):
        result, delta = run_method("isa", model.train())
        assert result.images[0].fooled and np.abs(delta - expected).mean() < 0.1


GRADIENT_MASKS = {
    "large-logits": {"postprocess": lambda logits: 300 * logits},
    "saturated-softmax": {"postprocess": lambda logits: (300 * logits).softmax(1)},
    "saturated-sigmoid": {"postprocess": lambda logits: (-300 * logits.diff()).sigmoid()},
    "round": {"preprocess": lambda images: (images * 255).round() / 255},
    "round-in-place": {"preprocess": lambda images: images.mul(255).round_().div_(255)},
    "uint8-cast": {"preprocess": lambda images: (images * 255 + 0.5).to(torch.uint8).float() / 255},
    "floor-division": {"preprocess": lambda images: (images * 510 + 1) // 2 / 255},
}


@pytest.mark.parametrize("mask", GRADIENT_MASKS)
def test_fgsm_recovers_masked_gradient(mask):
    result, delta = run_method("fgsm", LinearClassifier(**GRADIENT_MASKS[mask]), epsilon=4)
    assert result.images[0].fooled and (delta == 4 * np.sign(WEIGHTS.numpy())).all()


@pytest.mark.parametrize("method", list(PERTURBATIONS))
def test_every_method_fools_rounding_overconfident_model(method):
    model = LinearClassifier(**GRADIENT_MASKS["round"], **GRADIENT_MASKS["saturated-softmax"])
    result, _ = run_method(method, model, target=1)
    assert result.images[0].fooled and "straight-through" in result.notes[0]


@pytest.mark.parametrize("preprocess", [torch.detach, torch.sign, lambda images: (images > 0.5).float()])
def test_perturb_rejects_unrecoverable_zero_gradient(preprocess):
    with pytest.raises(InputError, match="zero gradient"):
        run_method("isa", LinearClassifier(preprocess))


@pytest.mark.parametrize(("method", "expected"), [("isa", True), ("fgsm", False)])
def test_stochastic_model_is_judged_over_many_calls(method, expected):
    model = LinearClassifier(lambda images: images + 0.05 * torch.randn_like(images))
    result, delta = run_method(method, model, epsilon=1)
    (image,) = result.images
    torch.manual_seed(1)
    inputs = torch.tensor(IMAGE.transpose(2, 0, 1) + delta).float().expand(500, -1, -1, -1) / 255
    actual_rate = model(inputs).argmax(1).float().mean().item()
    assert image.fooled == expected == (actual_rate > 0.85)
    assert image.success_rate.n == 200 and image.success_rate.mean == pytest.approx(actual_rate, abs=0.1)


def test_perturb_rejects_invalid_input_before_writing():
    nan_model = LinearClassifier()
    nan_model.weights[0, 0, 0] = float("nan")
    cases = [
        (nan_model, IMAGE, {}, "NaN weights"),
        (LinearClassifier(), IMAGE.astype(float), {}, r"floats in \[0, 1\]"),
        (LinearClassifier(), IMAGE, {"target": 0}, "already predicts"),
        (LinearClassifier(), IMAGE, {"method": "pdg"}, r"perturb\.method.*pgd"),
        (LinearClassifier(), IMAGE * 0, {}, "constant"),
        (LinearClassifier(), IMAGE[:8, :8], {}, "smaller than SSIM"),
        (LinearClassifier(), [IMAGE, IMAGE[:12]], {}, r"model\.size"),
        ("pong", IMAGE, {}, "policy"),
    ]
    for model, image, options, message in cases:
        with pytest.raises(InputError, match=message):
            doorjamb.perturb(model, image, **options)
    assert not Path("runs").exists()
