"""Operators that select or replace elements by index."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from doorjamb.models.formats.onnx.operators.values import Operator, Value, require_attribute


def _slice_value(
    x: Value, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Value:
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        if step < 0:
            start = max(start, -x.shape[axis])  # ONNX clamps `start` to the first element, Python to before it
            if isinstance(x, Tensor):  # PyTorch supports only positive steps
                x, start, end, step = x.flip(axis), ~start, ~end, -step
        slices[axis] = slice(start, end, step)
    return x[tuple(slices)]


def _split_value(x: Value, split: list[int] | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Value, ...]:
    sizes = split or [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    offsets = itertools.accumulate(sizes, initial=0)
    return tuple(_slice_value(x, [start], [end], [axis]) for start, end in itertools.pairwise(offsets))


def _normalize_indices(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather_slices(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    selected = x.index_select(axis, _normalize_indices(indices, x.shape[axis]).reshape(-1))
    return selected.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_by_coordinates(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_attribute("batch_dims", batch_dims, 0)
    return x[indices.long().unbind(-1)]


def _scatter_by_coordinates(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require_attribute("reduction", reduction, "none", "add")
    return x.index_put(indices.long().unbind(-1), updates, accumulate=reduction == "add")


def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    require_attribute("reduction", reduction, "none")
    return x.scatter(axis, _normalize_indices(indices, x.shape[axis]), updates)


def _encode_one_hot(indices: Tensor, depth: Value, values: Tensor, *, axis: int = -1) -> Tensor:
    class_count = int(np.asarray(depth).item())
    classes = torch.arange(class_count, device=indices.device)
    is_selected = _normalize_indices(indices.long(), class_count).unsqueeze(-1) == classes
    return torch.where(is_selected, values[1], values[0]).movedim(-1, axis)


_GENERIC_OPERATORS: dict[str, Operator] = {"Slice": _slice_value, "Split": _split_value}
OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    "Gather": _gather_slices,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, _normalize_indices(indices, x.shape[axis])),
    "GatherND": _gather_by_coordinates,
    "OneHot": _encode_one_hot,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_by_coordinates,
    "Trilu": lambda x, k=0, *, upper=1: x.triu(k) if upper else x.tril(k),
}
ARRAY_OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    "Gather": lambda x, indices, *, axis=0: np.take(x, indices, axis),
}
