"""Sliding-window operators: convolution and pooling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.models.formats.onnx.operators.shapes import pad_tensor
from doorjamb.models.formats.onnx.operators.values import Operator, require_attribute

type Sizes = list[int] | None


@dataclass(frozen=True)
class _Window:
    """Window geometry, with one element per spatial axis in each field."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads_before: list[int]
    pads_after: list[int]

    def pad_input(self, x: Tensor, fill_value: float = 0) -> Tensor:
        return pad_tensor(x, [0, 0, *self.pads_before, 0, 0, *self.pads_after], fill_value)


def _build_window(
    x: Tensor, kernel_shape: list[int], auto_pad: str, dilations: Sizes, pads: Sizes, strides: Sizes
) -> _Window:
    require_attribute("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(kernel_shape)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * (2 * rank)
    if auto_pad.startswith("SAME"):
        totals = [
            max(0, (kernel_size - 1) * dilation - (input_size - 1) % stride)
            for input_size, kernel_size, stride, dilation in zip(
                x.shape[2:], kernel_shape, strides, dilations, strict=True
            )
        ]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller
    return _Window(kernel_shape, strides, dilations, pads[:rank], pads[rank:])


def _apply_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,  # repeats the shape of `weight`
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _build_window(x, list(weight.shape[2:]), auto_pad, dilations, pads, strides)
    convolve = getattr(functional, f"conv{x.dim() - 2}d")
    if window.pads_before == window.pads_after:  # avoids a padded copy of `x`
        return convolve(x, weight, bias, window.strides, window.pads_before, window.dilations, group)
    return convolve(window.pad_input(x), weight, bias, window.strides, 0, window.dilations, group)


def _apply_transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    require_attribute("auto_pad", auto_pad, "NOTSET", "VALID")
    window = _build_window(x, list(weight.shape[2:]), auto_pad, dilations, pads, strides)
    convolve = getattr(functional, f"conv_transpose{x.dim() - 2}d")
    outputs = convolve(x, weight, bias, window.strides, 0, output_padding or 0, group, window.dilations)
    return pad_tensor(outputs, [-size for size in (0, 0, *window.pads_before, 0, 0, *window.pads_after)])


def _pool_windows(kind: str, x: Tensor, window: _Window, fill_value: float, ceil_mode: int, **options: Any) -> Tensor:
    pool = getattr(functional, f"{kind}_pool{len(window.kernel_shape)}d")
    padded = window.pad_input(x, fill_value)
    pooled = pool(padded, window.kernel_shape, window.strides, ceil_mode=bool(ceil_mode), **options)
    if not ceil_mode:
        return pooled
    axes = zip(x.shape[2:], window.pads_before, window.strides, strict=True)
    # Drop the windows that start in the trailing padding.
    return pooled[(..., *(slice(math.ceil((size + pad) / stride)) for size, pad, stride in axes))]


def _apply_average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _build_window(x, kernel_shape, auto_pad, dilations, pads, strides)
    require_attribute("dilations", window.dilations, [1] * len(kernel_shape))
    means = _pool_windows("avg", x, window, 0, ceil_mode)
    if count_include_pad or not any(window.pads_before + window.pads_after):
        return means
    return means / _pool_windows("avg", torch.ones_like(x[:, :1]), window, 0, ceil_mode)


def _apply_max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,  # affects only the second output
    strides: Sizes = None,
) -> Tensor:
    window = _build_window(x, kernel_shape, auto_pad, dilations, pads, strides)
    return _pool_windows("max", x, window, -math.inf, ceil_mode, dilation=window.dilations)


OPERATORS: dict[str, Operator] = {
    "AveragePool": _apply_average_pool,
    "Conv": _apply_convolution,
    "ConvTranspose": _apply_transposed_convolution,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.dim())), keepdim=True),
    "MaxPool": _apply_max_pool,
}
