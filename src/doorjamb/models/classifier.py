"""Running a classifier, and validating it against its images and classes."""

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.config.types import MAX_IMAGE_SIDE
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.adaptation import adapt_onnx_classifier
from doorjamb.models.model import Model, get_module_device
from doorjamb.models.probing import adapt_model

PROBE_BRIGHTNESS = (1.0, 0.6, 0.2)  # unequal, so that any use of batch statistics changes the outputs


def to_float_tensor(images: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(images).to(device).float() / 255


def compute_logits(module: nn.Module, images: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return module(to_float_tensor(images, get_module_device(module))).cpu().numpy()


def get_declared_image_size(model: Model | None, setting: int | tuple[int, int] | None) -> tuple[int, ...] | None:
    """Return the height and width from `setting`, or else from the model's file, or None."""
    if model and model.spec.kind == "policy":
        raise InputError(f"{model.name} is a policy, not a classifier of images.")
    size = (setting, setting) if isinstance(setting, int) else setting
    if size or not (model and model.spec.inputs):
        return size
    shape = model.spec.inputs.shape
    if len(shape) != 3 or shape[0] != 3 or not all(0 < side <= MAX_IMAGE_SIDE for side in shape):
        raise InputError(
            f"{model.name} takes inputs of shape {shape}. A classifier must take RGB images with the channels first, "
            f"of at most {MAX_IMAGE_SIDE} pixels a side."
        )
    return shape[1:]


def prepare_classifier(
    model: Model, size: tuple[int, ...], names: tuple[str, ...] | None, device: torch.device
) -> Model:
    """Return `model` on `device`, verified to map images of `size` to one logit for each class in `names`."""
    inputs = InputSpace((3, *size), "chw")
    get_declared_image_size(model, None)
    if model.spec.inputs and model.spec.inputs.shape != inputs.shape:
        raise InputError(
            f"model.size: {model.name} takes inputs of shape {model.spec.inputs.shape}, not {inputs.shape}."
        )
    rng = np.random.default_rng(0)
    examples = np.stack([brightness * rng.random(inputs.shape, np.float32) for brightness in PROBE_BRIGHTNESS])
    model, class_count = adapt_model(adapt_onnx_classifier(model), examples, is_categorical=True)
    names = names or (model.spec.outputs.names if model.spec.outputs else None)
    if names and len(names) != class_count:
        raise InputError(
            f"model.classes: {model.name} has {class_count} output(s), not {len(names)}. "
            "A class file has one class on each line."
        )
    model.module.to(device)
    outputs = OutputSpace(names) if names else OutputSpace.from_count(class_count)
    return model.copy_with_spec(kind="classifier", inputs=inputs, outputs=outputs)
