"""The floating-point precision of inputs and weights."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.float16, torch.bfloat16)
WIDE_DTYPES = (torch.float64, torch.int64, torch.int32, torch.uint64, torch.uint32)  # float32 would round these


def get_parameter_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of the first floating-point parameter, or float32 if there is none."""
    return next((tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()), torch.float32)


def widen_half_tensors(module: nn.Module) -> dict[str, torch.dtype]:
    """Convert half-precision tensors to float32 in place, and return their original dtypes by name."""
    dtypes = {name: tensor.dtype for name, tensor in _iterate_tensors(module) if tensor.dtype in HALF_DTYPES}
    convert_tensors(module, dict.fromkeys(dtypes, torch.float32))
    return dtypes


def convert_tensors(module: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    for name, tensor in _iterate_tensors(module):
        if name in dtypes:
            tensor.data = tensor.data.to(dtypes[name])


def _iterate_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
