"""Input normalisation: reading `model.normalize` and applying it."""

import json
import math
from collections.abc import Sequence

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from doorjamb.config.model import Normalize
from doorjamb.exceptions import InputError
from doorjamb.models.formats.sb3.vec_normalize import read_vec_normalize
from doorjamb.models.precision import WIDE_DTYPES
from doorjamb.models.weights import PICKLE_PREFIX
from doorjamb.utils.files import expand_user_path

NAMED_STATISTICS = {"none": None, "imagenet": Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])}
MAX_STATISTICS_BYTES = 2**26


class Normalization(nn.Module):
    """Computes `clip((inputs - mean) / std)`, in float64 for everything but images that float32 represents exactly."""

    mean: Tensor
    std: Tensor
    feature_clips: Tensor | None

    def __init__(self, statistics: Normalize) -> None:
        super().__init__()
        clip = statistics.clip
        self.clip = None if isinstance(clip, list) else clip
        self.register_buffer(
            "feature_clips", torch.tensor(clip, dtype=torch.float64) if isinstance(clip, list) else None
        )
        for name in ("mean", "std"):
            try:
                self.register_buffer(name, torch.tensor(getattr(statistics, name), dtype=torch.float64))
            except ValueError as error:
                raise InputError(f"model.normalize: {name} is not a rectangular array: {error}.") from error

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = torch.float64 if inputs.dim() < 4 or inputs.dtype in WIDE_DTYPES else torch.float32
        mean, std = (broadcast_statistic(tensor.to(dtype), inputs.shape[1:]) for tensor in (self.mean, self.std))
        normalized = (inputs.to(dtype) - mean) / std
        if self.feature_clips is not None:
            limits = broadcast_statistic(self.feature_clips.to(dtype), inputs.shape[1:])
            return normalized.clamp(-limits, limits)
        return normalized.clamp(-self.clip, self.clip) if self.clip else normalized


def broadcast_statistic(statistic: Tensor, input_shape: Sequence[int]) -> Tensor:
    """Reshape a mean or standard deviation so that it broadcasts against one input of `input_shape`."""
    shape, input_shape = tuple(statistic.shape), tuple(input_shape)
    size, input_size = statistic.numel(), math.prod(input_shape)
    if len(input_shape) == 3 and shape == input_shape[:1]:  # one value per channel, channels first
        return statistic.reshape(-1, 1, 1)
    if size == 1 or shape == input_shape[-len(shape) :]:  # per value, per feature, or per channel with channels last
        return statistic.reshape(()) if size == 1 else statistic
    if len(shape) == 3 and (*shape[1:], shape[0]) == input_shape:  # computed after VecTransposeImage
        return statistic.permute(1, 2, 0)
    if size == input_size and 1 in (len(shape), len(input_shape)):
        return statistic.reshape(input_shape)
    if len(input_shape) == 2 and shape == input_shape[:1]:
        return statistic.reshape(-1, 1)
    if size and len(shape) == len(input_shape):  # computed before frames were concatenated along one axis
        repeats = [total // side for total, side in zip(input_shape, shape, strict=True)]
        if size * max(repeats) == size * math.prod(repeats) == input_size:
            return statistic.repeat(repeats)
    raise InputError(
        f"model.normalize: statistics of shape {shape} do not match inputs of shape {input_shape}; "
        "expected one value for each channel, feature or input value."
    )


def load_normalization(setting: Normalize | str | None) -> Normalize | None:
    """Resolve `model.normalize`: statistics, a name, a JSON file or a pickled VecNormalize."""
    if not isinstance(setting, str):
        return setting
    if setting in NAMED_STATISTICS:
        return NAMED_STATISTICS[setting]
    try:
        with expand_user_path(setting).open("rb") as file:
            content = file.read(MAX_STATISTICS_BYTES + 1)
        if len(content) > MAX_STATISTICS_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_STATISTICS_BYTES >> 20} MiB")
        if content.startswith(PICKLE_PREFIX):
            return read_vec_normalize(content)
        return Normalize.model_validate(json.loads(content))
    except (OSError, RecursionError, ValueError) as error:
        reason = "expected {mean, std} with finite values and std > 0" if isinstance(error, ValidationError) else error
        raise InputError(
            f"model.normalize: {setting} is not imagenet, none, a valid JSON file or a VecNormalize pickle: {reason}."
        ) from error
