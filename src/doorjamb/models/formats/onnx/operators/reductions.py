"""Operators that reduce, rank or accumulate along axes."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from doorjamb.models.formats.onnx.operators.values import Operator, Value


def _wrap_reduction(reduce: Callable[[Value, tuple[int, ...], bool], Value]) -> Operator:
    def apply_reduction(
        x: Value, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        if not axes and (noop_with_empty_axes or x.ndim == 0):
            return reduce(x[None], (0,), False)
        return reduce(x, tuple(axes or range(x.ndim)), bool(keepdims))

    return apply_reduction


def _compute_sum(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims, dtype=x.dtype)


def _compute_product(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    product = functools.reduce(lambda result, axis: result.prod(axis, True, dtype=x.dtype), axes, x)
    return product if keepdims else product.squeeze(axes)


def _wrap_index_search(search: Callable[..., Tensor]) -> Operator:
    def find_index(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - search(x.flip(axis), axis, bool(keepdims))
        return search(x, axis, bool(keepdims))

    return find_index


def _find_top_k(
    x: Tensor, k: list[int] | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    """Use a stable sort: ONNX orders equal elements by index, and `torch.topk` does not."""
    count = k[0] if isinstance(k, list) else k
    return tuple(part.narrow(axis, 0, count) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


def _compute_cumulative_sum(x: Tensor, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = np.asarray(axis).item()
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


OPERATORS: dict[str, Operator] = {
    "ArgMax": _wrap_index_search(torch.argmax),
    "ArgMin": _wrap_index_search(torch.argmin),
    "CumSum": _compute_cumulative_sum,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "ReduceL1": _wrap_reduction(lambda x, axes, keepdims: _compute_sum(x.abs(), axes, keepdims)),
    "ReduceL2": _wrap_reduction(lambda x, axes, keepdims: torch.linalg.vector_norm(x, 2, axes, keepdims)),
    "ReduceLogSum": _wrap_reduction(lambda x, axes, keepdims: x.sum(axes, keepdims).log()),
    "ReduceLogSumExp": _wrap_reduction(torch.logsumexp),
    "ReduceMax": _wrap_reduction(torch.amax),
    "ReduceMean": _wrap_reduction(torch.mean),
    "ReduceMin": _wrap_reduction(torch.amin),
    "ReduceProd": _wrap_reduction(_compute_product),
    "ReduceSum": _wrap_reduction(_compute_sum),
    "ReduceSumSquare": _wrap_reduction(lambda x, axes, keepdims: _compute_sum(x * x, axes, keepdims)),
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "TopK": _find_top_k,
}
ARRAY_OPERATORS: dict[str, Operator] = {
    "ReduceProd": _wrap_reduction(lambda x, axes, keepdims: x.prod(axes, x.dtype, keepdims=keepdims)),
}
