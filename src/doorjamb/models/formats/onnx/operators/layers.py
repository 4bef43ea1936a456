"""Dense, normalisation and attention layers.

`stash_type` and `softmax_precision` select the precision of intermediate values, which is at least float32 here.
"""

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.models.formats.onnx.operators.values import Operator, require_attribute


def _apply_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = x.transpose(-2, -1) if transA else x, weight if transB else weight.t()
    if alpha == beta == 1.0:
        return functional.linear(x, weight, bias)
    return alpha * functional.linear(x, weight) + (0 if bias is None else beta * bias)


def _normalize_batch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # affects only the outputs after the first
    spatial: int = 1,
    training_mode: int = 0,  # weight standardisation is exported with 1
) -> Tensor:
    require_attribute("spatial", spatial, 1)
    if training_mode:
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=epsilon)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def _normalize_groups(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(weight) != x.shape[1]:  # before opset 21, `weight` and `bias` have one element per group
        weight, bias = (each[:, None].expand(-1, x.shape[1] // num_groups).flatten() for each in (weight, bias))
    return functional.group_norm(x, num_groups, weight, bias, epsilon)


def _normalize_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    if weight.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, weight, bias, epsilon)
    return functional.layer_norm(x, shape, eps=epsilon) * weight + (0 if bias is None else bias)


def _normalize_rms(x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * weight


def _normalize_lp(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return x / torch.linalg.vector_norm(x, p, axis, True).clamp(min=torch.finfo(x.dtype).tiny)


def _normalize_local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = functional.pad((x * x).flatten(2), (0, 0, (size - 1) // 2, size // 2))
    means = functional.avg_pool2d(squares.unsqueeze(1), (size, 1), 1).reshape(x.shape)
    return x / (bias + alpha * means) ** beta


def _apply_attention(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,  # affects only the outputs after the first
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Tensor:
    """Attend over [batch, heads, sequence, features] or [batch, sequence, heads * features], without a cache."""
    has_head_axis = query.dim() == 4
    if not has_head_axis:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, values = (each.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for each in (key, values))
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, values = (each.unsqueeze(2).expand(-1, -1, group_size, -1, -1).flatten(1, 2) for each in (key, values))
    scores = query @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if mask is None:
        probabilities = scores.softmax(3)
    else:
        require_attribute("attn_mask.shape[-1]", mask.shape[-1], scores.shape[3])
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        is_masked_row = scores.amax(3, True) == -torch.inf
        probabilities = scores.masked_fill(is_masked_row, 0).softmax(3).masked_fill(is_masked_row, 0)
    outputs = probabilities @ values
    return outputs if has_head_axis else outputs.transpose(1, 2).flatten(2)


OPERATORS: dict[str, Operator] = {
    "Attention": _apply_attention,
    "BatchNormalization": _normalize_batch,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Gemm": _apply_gemm,
    "GroupNormalization": _normalize_groups,
    "InstanceNormalization": lambda x, weight, bias, *, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], weight, bias, epsilon
    ),
    "LayerNormalization": _normalize_layer,
    "LpNormalization": _normalize_lp,
    "LRN": _normalize_local_response,
    "MatMul": lambda left, right: torch.matmul(left, right),
    "RMSNormalization": _normalize_rms,
}
