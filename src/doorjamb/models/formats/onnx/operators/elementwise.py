"""Arithmetic, comparison, logical and activation operators, and casts."""

import functools
import operator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.models.formats.onnx.operators.values import (
    HALF_DTYPES,
    Operator,
    Value,
    convert_to_tensor,
    get_dtype,
    require_attribute,
)


def _wrap_unary(function: Operator) -> Operator:
    return lambda x: function(x)


def _wrap_binary(function: Operator) -> Operator:
    return lambda left, right: function(left, right)


def _wrap_variadic(function: Operator) -> Operator:
    return lambda *operands: functools.reduce(function, operands)


def _divide_tensors(left: Tensor, right: Tensor) -> Tensor:
    return left / right if left.is_floating_point() else torch.div(left, right, rounding_mode="trunc")


def _divide_arrays(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype.kind == "f":
        return left / right
    quotient = np.frompyfunc(lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b), 2, 1)(left, right)
    return np.array(quotient, np.result_type(left, right))


def _cast_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float() if dtype in HALF_DTYPES else x.to(dtype)


def _cast_array(x: np.ndarray, *, to: int, **_: object) -> Value:
    dtype = get_dtype(to)
    if x.dtype == object and dtype in (torch.int32, torch.int64):
        return x
    if x.dtype == object or dtype in HALF_DTYPES:
        return _cast_tensor(convert_to_tensor(x), dtype)
    return x.astype(str(dtype).removeprefix("torch."))


def _clip_array(x: np.ndarray, min: Value = None, max: Value = None) -> np.ndarray:
    return np.clip(x, min, max)


def _apply_dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0) -> Tensor:
    if training_mode and ratio:
        raise ValueError("training_mode=True makes the output random; call eval() on the module before exporting it")
    return x


def _apply_gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_attribute("approximate", approximate, "none", "tanh")
    return functional.gelu(x, approximate=approximate)


def _find_infinities(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == torch.inf) & bool(detect_positive)) | ((x == -torch.inf) & bool(detect_negative))


_GENERIC_OPERATORS: dict[str, Operator] = {
    "Abs": _wrap_unary(abs),
    "Add": _wrap_binary(operator.add),
    "And": _wrap_binary(operator.and_),
    "BitwiseAnd": _wrap_binary(operator.and_),
    "BitwiseNot": _wrap_unary(operator.invert),
    "BitwiseOr": _wrap_binary(operator.or_),
    "BitwiseXor": _wrap_binary(operator.xor),
    "Equal": _wrap_binary(operator.eq),
    "Greater": _wrap_binary(operator.gt),
    "GreaterOrEqual": _wrap_binary(operator.ge),
    "Identity": lambda x: x,
    "If": lambda predicate, then_value, else_value: then_value if np.all(predicate) else else_value,
    "Less": _wrap_binary(operator.lt),
    "LessOrEqual": _wrap_binary(operator.le),
    "Mul": _wrap_binary(operator.mul),
    "Neg": _wrap_unary(operator.neg),
    "Not": _wrap_unary(operator.invert),
    "Or": _wrap_binary(operator.or_),
    "Sub": _wrap_binary(operator.sub),
    "Sum": _wrap_variadic(operator.add),
    "Xor": _wrap_binary(operator.xor),
}
_TORCH_FUNCTION_NAMES = """
    Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Reciprocal Relu Round Sigmoid
    Sign Sin Sinh Sqrt Tan Tanh
""".split()  # noqa: SIM905

OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    **{name: _wrap_unary(getattr(torch, name.lower())) for name in _TORCH_FUNCTION_NAMES},
    # `saturate` and `round_mode` apply only to 8-bit floats, which `get_dtype` refuses.
    "Cast": lambda x, *, to, saturate=1, round_mode="up": _cast_tensor(x, get_dtype(to)),
    "CastLike": lambda x, target, *, saturate=1, round_mode="up": x.to(target.dtype),
    "Celu": lambda x, *, alpha=1.0: alpha * functional.elu(x / alpha),
    "Clip": lambda x, min=None, max=None: x if min is max is None else x.clamp(min, max),
    "Div": _divide_tensors,
    "Dropout": _apply_dropout,
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Gelu": _apply_gelu,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _wrap_unary(functional.hardswish),
    "IsInf": _find_infinities,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Max": _wrap_variadic(torch.maximum),
    "Mean": lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    "Min": _wrap_variadic(torch.minimum),
    "Mish": _wrap_unary(functional.mish),
    "Mod": lambda left, right, *, fmod=0: torch.fmod(left, right) if fmod else torch.remainder(left, right),
    "Pow": lambda base, exponent: (base**exponent).to(base.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Softplus": _wrap_unary(functional.softplus),
    "Softsign": lambda x: x / (1 + x.abs()),
    "Swish": lambda x, *, alpha=1.0: x * torch.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: torch.where(x > alpha, x, torch.zeros_like(x)),
    "Where": lambda condition, left, right: torch.where(condition, left, right),
}
ARRAY_OPERATORS: dict[str, Operator] = {
    **_GENERIC_OPERATORS,
    "Cast": _cast_array,
    "Ceil": np.ceil,
    "Clip": _clip_array,
    "Div": _divide_arrays,
    "Floor": np.floor,
    "Max": _wrap_variadic(np.maximum),
    "Min": _wrap_variadic(np.minimum),
    "Mod": lambda left, right, *, fmod=0: np.fmod(left, right) if fmod else left % right,
    "Sqrt": np.sqrt,
    "Where": np.where,
}
