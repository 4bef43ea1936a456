"""Resize, as one index selection or matrix product per axis. `interpolate` lacks most of ONNX's modes."""

import math

import numpy as np
import torch
from torch import Tensor

from doorjamb.models.formats.onnx.operators.values import Operator, require_attribute

_ROUNDING_FUNCTIONS: dict[str, Operator] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _compute_source_coordinates(input_size: int, output_size: int, scale: float, mode: str) -> np.ndarray:
    """Return the position in the input of each output element, in float32 as onnxruntime computes it."""
    indices = np.arange(output_size, dtype=np.float32)
    half_pixel = (indices + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + (input_size - output_size / scale) / 2,
        "pytorch_half_pixel": half_pixel if output_size > 1 else indices,
        "align_corners": indices * (input_size - 1) / max(output_size - 1, 1),
        "asymmetric": indices / scale,
        "tf_half_pixel_for_nn": (indices + 0.5) / scale,
    }
    require_attribute("coordinate_transformation_mode", mode, *coordinates)
    return coordinates[mode]


def _build_interpolation_matrix(
    coordinates: np.ndarray, input_size: int, kernel_scale: float, cubic_coefficient: float | None, exclude_outside: int
) -> np.ndarray:
    """Return [input_size, output_size] weights of a cubic kernel or, without a coefficient, a linear one."""
    margin = math.ceil(2 / kernel_scale) + 1
    positions = np.arange(-margin, input_size + margin)
    distances = np.abs(positions[:, None] - coordinates) * kernel_scale
    if cubic_coefficient is None:
        weights = np.maximum(1 - distances, 0)
    else:
        inner = ((cubic_coefficient + 2) * distances - (cubic_coefficient + 3)) * distances**2 + 1
        outer = cubic_coefficient * (distances - 1) * (distances - 2) ** 2
        weights = np.select([distances <= 1, distances < 2], [inner, outer])
    matrix = weights[margin:-margin]
    if not exclude_outside:  # positions outside the input take the value at its edge
        matrix[0] += weights[:margin].sum(0)
        matrix[-1] += weights[-margin:].sum(0)
    return matrix / matrix.sum(0)


def _resize_tensor(
    x: Tensor,
    roi: list[float] | None = None,  # `roi` and `extrapolation_value` apply only to tf_crop_and_resize
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require_attribute("mode", mode, "nearest", "linear", "cubic")
    require_attribute("nearest_mode", nearest_mode, *_ROUNDING_FUNCTIONS)
    require_attribute("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    if mode != "nearest":
        require_attribute("X.dtype", x.dtype, torch.float32, torch.float64)
    for index, axis in enumerate(axes or range(x.dim())):
        input_size = x.shape[axis]
        if sizes:
            if sizes[index] == input_size and coordinate_transformation_mode != "tf_crop_and_resize":
                continue
            output_size, scale = sizes[index], sizes[index] / input_size
        elif (scale := (scales or [])[index]) == 1:
            continue
        else:
            output_size = int(np.float32(scale) * input_size)
        coordinates = _compute_source_coordinates(input_size, output_size, scale, coordinate_transformation_mode)
        if mode == "nearest":
            indices = _ROUNDING_FUNCTIONS[nearest_mode](coordinates).clip(0, input_size - 1).astype(np.int64)
            x = x.index_select(axis, torch.tensor(indices, device=x.device))
        else:
            kernel_scale = min(scale, 1) if antialias else 1
            coefficient = cubic_coeff_a if mode == "cubic" else None
            matrix = _build_interpolation_matrix(coordinates, input_size, kernel_scale, coefficient, exclude_outside)
            x = (x.movedim(axis, -1) @ torch.tensor(matrix, dtype=x.dtype, device=x.device)).movedim(-1, axis)
    return x


def upsample_tensor(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    """Apply Upsample, which is also Resize in opset 10."""
    require_attribute("min(scales) >= 1", min(scales) >= 1, True)
    return _resize_tensor(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")


OPERATORS: dict[str, Operator] = {"Resize": _resize_tensor, "Upsample": upsample_tensor}
