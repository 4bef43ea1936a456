"""The values that flow through a graph.

Data are tensors. Constants and shapes are NumPy arrays, of dtype `object` while tracing makes a size symbolic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from doorjamb.exceptions import InputError

type Value = Any
type Operator = Callable[..., Value]

DTYPES = {  # by `onnx.TensorProto.DataType`
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
}
HALF_DTYPES = (torch.float16, torch.bfloat16)  # computed in float32


def get_dtype(data_type: int) -> torch.dtype:
    if data_type not in DTYPES:
        raise InputError(f"the ONNX data type {data_type} (onnx.TensorProto.DataType) is not supported")
    return DTYPES[data_type]


def convert_to_tensor(value: Value, device: torch.device | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value.tolist() if value.dtype == object else value.copy(), device=device)


def convert_to_array(value: Value) -> np.ndarray:
    """Wrap the scalars that NumPy returns, and use dtype `object` only if an element is symbolic."""
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else np.array(value, object)
    if array.dtype == object and all(isinstance(item, int | np.integer) for item in array.flat):
        return np.array(array.tolist(), None if array.size else np.int64)
    return array


def is_symbolic(sizes: list[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def require_attribute(name: str, value: object, *supported_values: object) -> None:
    if value not in supported_values:
        raise InputError(f"{name}={value!r} is not supported; expected {' or '.join(map(repr, supported_values))}")
