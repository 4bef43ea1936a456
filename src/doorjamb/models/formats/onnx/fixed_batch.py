"""Execution, at any batch size, of a graph that was exported for one batch size."""

from collections.abc import Callable

import torch
from torch import Tensor

from doorjamb.models.formats.onnx.operators.shapes import reshape_value
from doorjamb.models.formats.onnx.operators.values import Operator

type BatchFunction = Callable[[Tensor], Tensor]


def build_batch_overrides(fixed_batch_size: int, batch_size: int) -> dict[str, Operator]:
    """Return operators that take the first axis to be the batch. `compare_batch_functions` must confirm that."""

    def is_fixed_size(size: int) -> bool:
        return isinstance(size, int) and size == fixed_batch_size  # a comparison would specialise a symbolic size

    def reshape_batch(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
        if shape and shape[0] > 0 and shape[0] % fixed_batch_size == 0:  # a multiple, for one row per head or window
            shape = [shape[0] // fixed_batch_size * batch_size, *shape[1:]]
        return reshape_value(x, shape, allowzero=allowzero)

    def expand_batch(x: Tensor) -> Tensor:
        return x[:1].expand(batch_size, *x.shape[1:]) if is_fixed_size(x.shape[0]) else x

    def concatenate_batch(*parts: Tensor, axis: int) -> Tensor:
        """Expand the parts that are constant, such as a class token."""
        if axis % parts[0].dim() and not all(is_fixed_size(part.shape[0]) for part in parts):
            parts = tuple(map(expand_batch, parts))
        return torch.cat(parts, axis)

    if is_fixed_size(batch_size):
        return {}
    return {"Concat": concatenate_batch, "Reshape": reshape_batch}


def run_in_fixed_batches(run_batch: BatchFunction, inputs: Tensor, fixed_batch_size: int) -> Tensor:
    padding = inputs[:1].expand(-len(inputs) % fixed_batch_size, *inputs.shape[1:])
    batches = torch.cat([inputs, padding]).unflatten(0, (-1, fixed_batch_size))
    return torch.vmap(run_batch)(batches).flatten(0, 1)[: len(inputs)]


@torch.no_grad()
def compare_batch_functions(run_batch: BatchFunction, shape: tuple[int, ...], fixed_batch_size: int) -> bool:
    """Return whether `run_batch` gives the same rows at another batch size as at `fixed_batch_size`."""
    if not all(shape):
        return False
    scales = (1, 100) if fixed_batch_size == 3 else (1, 10, 100)  # the range of the inputs is unknown
    generator = torch.Generator().manual_seed(0)
    try:
        inputs = torch.stack([scale * torch.rand(shape, generator=generator) for scale in scales])
        actual, expected = run_batch(inputs), run_in_fixed_batches(run_batch, inputs, fixed_batch_size)
        tolerance = 1e-3 * expected.abs().amax(-1, keepdim=True)
        return actual.shape == expected.shape and bool(((actual - expected).abs() <= tolerance).all())
    except Exception:  # an error in the graph itself is raised again when the model runs
        return False
