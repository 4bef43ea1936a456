"""Judging saved adversarial images."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from doorjamb.config.perturb import PerturbSettings
from doorjamb.core.confidence_intervals import estimate_proportion
from doorjamb.core.similarity import compute_correlation, compute_ssim
from doorjamb.evaluation.attack_criterion import AttackCriterion
from doorjamb.exceptions import InputError
from doorjamb.models.classifier import to_float_tensor
from doorjamb.models.model import Model, get_module_device
from doorjamb.utils.image_io import encode_image, resize_to_array

JPEG_QUALITY = 90
STOCHASTIC_CALL_COUNT = 200
STOCHASTIC_NOTE = (
    f"Each image was judged over {STOCHASTIC_CALL_COUNT} calls, and counts as fooled if the 95% interval of its "
    "success rate lies above 50%."
)


def preprocess_images(images: Sequence[Image.Image], size: tuple[int, ...], jpeg: bool = False) -> np.ndarray:
    """Return model inputs [versions, N, 3, height, width]: the images, and if `jpeg` is set their JPEG versions."""
    versions = [images]
    if jpeg:
        versions.append([Image.open(io.BytesIO(encode_image(image, "JPEG", quality=JPEG_QUALITY))) for image in images])
    return np.array([[resize_to_array(image, size) for image in version] for version in versions])


@torch.no_grad()
def sample_logits(model: Model, inputs: np.ndarray) -> Tensor:
    """Return logits [calls, N, classes] from one call, or from many if the model is stochastic."""
    batch = to_float_tensor(inputs, get_module_device(model.module))
    logits = torch.stack([model.module(batch) for _ in range(STOCHASTIC_CALL_COUNT if model.is_stochastic else 1)])
    if not logits.isfinite().all():
        raise InputError(f"{model.name} returns NaN or infinite outputs for these images.")
    return logits


def evaluate_perturbations(
    model: Model,
    originals: Sequence[Image.Image],
    saved_images: Sequence[Image.Image],
    criterion: AttackCriterion,
    settings: PerturbSettings,
) -> Iterator[dict[str, Any]]:
    """Yield, for each image, the fields of `PerturbedImage` that are measured on the saved file."""
    assert model.spec.inputs
    versions = preprocess_images(saved_images, model.spec.inputs.shape[1:], settings.survive == "jpeg")
    logits = torch.stack([sample_logits(model, version) for version in versions])
    is_met = torch.stack([torch.stack([criterion.is_met(call) for call in version]) for version in logits]).all(0)
    confidences, predictions = logits[0].softmax(2).mean(0).max(1)
    for row, pair in enumerate(zip(originals, saved_images, strict=True)):
        original, saved = (np.asarray(image).transpose(2, 0, 1) for image in pair)
        ssim, correlation = compute_ssim(original, saved), compute_correlation(original, saved)
        success_rate = estimate_proportion(is_met[:, row].tolist()) if model.is_stochastic else None
        yield {
            "fooled": (success_rate.low or 0) > 0.5 if success_rate else bool(is_met[0, row]),
            "success_rate": success_rate,
            "imperceptible": correlation >= settings.min_correlation and ssim >= settings.min_ssim,
            "ssim": ssim,
            "correlation": correlation,
            "target": int(criterion.classes[row]) if criterion.targeted else None,
            "predicted": int(predictions[row]),
            "confidence": float(confidences[row]),
        }
