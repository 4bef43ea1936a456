"""Operators that read, change or create shapes."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.models.formats.onnx.operators.values import (
    Operator,
    Value,
    convert_to_tensor,
    is_symbolic,
    require_attribute,
)

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def flatten_axes(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def reshape_value(x: Value, shape: list[int], *, allowzero: int = 0) -> Value:
    is_copied = [isinstance(size, int) and size == 0 and not allowzero for size in shape]
    return x.reshape([x.shape[axis] if is_copied[axis] else size for axis, size in enumerate(shape)])


def pad_tensor(
    x: Tensor, pads: list[int], value: Value = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    require_attribute("mode", mode, "constant", *_PAD_MODES)
    torch_pads = [0] * (2 * x.dim())  # (before, after) pairs, from the last axis to the first
    for index, axis in enumerate(axes or range(x.dim())):
        offset = 2 * (~axis % x.dim())
        torch_pads[offset : offset + 2] = pads[index :: len(pads) // 2]
    while torch_pads and not any(torch_pads[-2:]):
        del torch_pads[-2:]
    if not torch_pads:
        return x
    if mode == "constant":
        return functional.pad(x, torch_pads, value=np.asarray(value or 0).item())
    # PyTorch requires one or two unpadded leading axes in the other modes.
    padded_rank = len(torch_pads) // 2
    padded = functional.pad(x.reshape(-1, *x.shape[-padded_rank:]), torch_pads, _PAD_MODES[mode])
    return padded.reshape(*x.shape[:-padded_rank], *padded.shape[1:])


def _unsqueeze_tensor(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.dim() + len(axes)) for axis in axes), x)


def _expand_tensor(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def _expand_array(x: np.ndarray, shape: list[int]) -> Value:
    if is_symbolic(shape):
        return _expand_tensor(convert_to_tensor(x), shape)
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def _build_constant(shape: list[int], *, value: np.ndarray | None = None) -> Value:
    return _expand_array(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _build_range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    bounds = start.item(), limit.item(), delta.item()
    if isinstance(start, Tensor):
        return torch.arange(*bounds, dtype=start.dtype)
    return torch.arange(*bounds) if is_symbolic(list(bounds)) else np.arange(*bounds).astype(start.dtype)


def _tile_array(x: np.ndarray, repeats: list[int]) -> Value:
    return convert_to_tensor(x).repeat(repeats) if is_symbolic(repeats) else np.tile(x, repeats)


def _move_depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_attribute("mode", mode, "DCR", "CRD")
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _move_space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_attribute("mode", mode, "DCR", "CRD")
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


_GENERIC_OPERATORS: dict[str, Operator] = {
    "ConstantOfShape": _build_constant,
    "Flatten": flatten_axes,
    "Range": _build_range,
    "Reshape": reshape_value,
    "Shape": lambda x, *, start=0, end=None: np.fromiter(x.shape[start:end], object),
    "Size": lambda x: math.prod(x.shape),
    "Squeeze": lambda x, axes=None: x.squeeze(tuple(axes)) if axes else x.squeeze(),
}
OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "DepthToSpace": _move_depth_to_space,
    "Expand": _expand_tensor,
    "Pad": pad_tensor,
    "SpaceToDepth": _move_space_to_depth,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Unsqueeze": _unsqueeze_tensor,
}
ARRAY_OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": _expand_array,
    "Tile": _tile_array,
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, axes),
}
