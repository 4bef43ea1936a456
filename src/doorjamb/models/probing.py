"""Measuring how a module must be called, so that each row of a batch gets the output that it would get alone."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from doorjamb.config.model import Normalize
from doorjamb.exceptions import InputError
from doorjamb.models.adapter import ModuleAdapter, add_normalization, ensure_adapter
from doorjamb.models.model import Model
from doorjamb.models.normalization import Normalization
from doorjamb.models.precision import HALF_DTYPES, WIDE_DTYPES, convert_tensors, get_parameter_dtype
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.memory import limit_memory
from doorjamb.utils.user_code import translate_user_errors

ACTIVATIONS_PER_INPUT = 1024  # ResNet-50 has about 220
TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2  # relative to the largest output
_RESHAPING_OPERATIONS = ("ToCopy", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Clone", "Cat")


def adapt_model(
    model: Model, examples: np.ndarray, *, is_categorical: bool, sizes: tuple[int, ...] | None = None
) -> tuple[Model, int]:
    """Return `model` on the CPU, with an adapter configured from `examples`, and its number of outputs.

    If `is_categorical`, probabilities are converted to logits, and a single output to two classes. The same
    holds for each component of an action with `sizes`.
    """
    model.module.cpu()
    batch = torch.tensor(examples)
    with use_torch_seed(0):
        if not model.spec.net:
            model = _select_input_dtype(dataclasses.replace(model, module=ensure_adapter(model.module)), batch)
            model = _detect_randomness(model, batch)
            model = _select_batching(model, batch)
            model = _restore_uint8_scaling(model, batch)
            if is_categorical:
                model = _select_output_conversion(model, batch, sizes)
        return model, _compute_outputs(model, batch).shape[1]


def _compute_outputs(model: Model, batch: Tensor) -> Tensor:
    """Run a small batch, and raise `InputError` if the model fails."""
    memory_limit = ACTIVATIONS_PER_INPUT * 4 * batch.numel()
    with (
        limit_memory(memory_limit, model.name) if model.is_untrusted else nullcontext(),
        translate_user_errors(
            f"{model.name} does not take inputs of shape {tuple(batch.shape[1:])} in a batch of {len(batch)}"
        ),
        torch.set_grad_enabled(batch.requires_grad),
    ):
        outputs = model.module(batch)
    if not outputs.isfinite().all():
        raise InputError(f"{model.name} returns NaN or infinite outputs.")
    return outputs


def _try_compute_outputs(model: Model, batch: Tensor) -> Tensor | None:
    with suppress(InputError):
        return _compute_outputs(model, batch)
    return None


def copy_with_convention(model: Model, **changes: Any) -> Model:
    adapter = ensure_adapter(model.module)
    convention = dataclasses.replace(adapter.convention, **changes)
    return dataclasses.replace(model, module=ModuleAdapter(adapter.inner, adapter.normalization, convention))


def _are_close(model: Model, actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None or actual.shape != expected.shape:
        return False
    is_half = ensure_adapter(model.module).convention.input_dtype in HALF_DTYPES
    return bool((actual - expected).abs().max() <= (HALF_TOLERANCE if is_half else TOLERANCE) * expected.abs().max())


def _select_input_dtype(model: Model, batch: Tensor) -> Model:
    """Select the most precise dtype that the module accepts, in a batch or as a single row."""
    for candidate in _iterate_dtype_candidates(model, batch):
        for rows, batching in ((batch, "batch"), (batch[:1], "loop")):
            if _try_compute_outputs(candidate := copy_with_convention(candidate, batching=batching), rows) is not None:
                return candidate
    _compute_outputs(model, batch)  # raises the error for the default dtype
    return model


def _iterate_dtype_candidates(model: Model, batch: Tensor) -> Iterator[Model]:
    adapter = ensure_adapter(model.module)
    dtypes = [torch.float64] if batch.dtype in WIDE_DTYPES else []
    dtypes += [get_parameter_dtype(adapter.inner), torch.float32, torch.float64]
    if not batch.is_floating_point() and adapter.normalization is None:
        dtypes += [batch.dtype, torch.int64]
    for dtype in dict.fromkeys(dtypes):
        yield copy_with_convention(model, input_dtype=dtype)
    if model.half_dtypes:  # `forward` may cast to the half precision in which the weights were loaded
        model = dataclasses.replace(model, module=copy.deepcopy(adapter))
        convert_tensors(ensure_adapter(model.module).inner, model.half_dtypes)
        for dtype in (*dict.fromkeys(model.half_dtypes.values()), torch.float32):
            yield copy_with_convention(model, input_dtype=dtype)


def _detect_randomness(model: Model, batch: Tensor) -> Model:
    """Set `is_stochastic` if equal inputs give different outputs, and refuse a model that depends on earlier inputs."""
    other_batch = batch[-1:].expand_as(batch)
    first, _, *repeats = (_compute_outputs(model, rows) for rows in (batch, other_batch, batch, batch))
    if all(_are_close(model, outputs, first) for outputs in repeats):
        return model
    expected, replayed, altered = (_replay_after(model, rows, batch) for rows in (batch, batch, other_batch))
    if _are_close(model, replayed, expected) and not _are_close(model, altered, expected):
        raise InputError(f"{model.name} is stateful: its output depends on earlier inputs, which is not supported.")
    note = "The model is stochastic: equal inputs give different outputs."
    return dataclasses.replace(model, is_stochastic=True).copy_with_note(note)


def _replay_after(model: Model, earlier_batch: Tensor, batch: Tensor) -> Tensor:
    """Return the outputs for `batch` of a seeded copy of `model` that has just processed `earlier_batch`."""
    with suppress(Exception):  # a module that cannot be copied is called directly
        model = dataclasses.replace(model, module=copy.deepcopy(model.module))
    with use_torch_seed(0):
        _compute_outputs(model, earlier_batch)
        return _compute_outputs(model, batch)


def _select_batching(model: Model, batch: Tensor) -> Model:
    """Select the fastest way of calling the module that gives each row the output that it has alone."""
    accepts_single_row = _try_compute_outputs(model, batch[:1]) is not None
    model = model if accepts_single_row else copy_with_convention(model, batching="pad")
    expected = torch.cat([_compute_outputs(model, row) for row in batch.split(1)])
    if ensure_adapter(model.module).convention.batching != "loop":
        actual = _compute_outputs(model, batch)
        if (model.is_stochastic and actual.shape == expected.shape) or _are_close(model, actual, expected):
            return model
    if not accepts_single_row:
        raise InputError(
            f"{model.name} fails on a batch of one, and its output for a row depends on the other rows of the batch."
        )
    vectorized = copy_with_convention(model, batching="vmap")
    if not _are_close(model, _try_compute_outputs(vectorized, batch), expected):
        vectorized = copy_with_convention(model, batching="loop")
    return vectorized.copy_with_note(
        "The model is called on one input at a time, because in a batch it fails or gives different outputs."
    )


def _restore_uint8_scaling(model: Model, batch: Tensor) -> Model:
    """Divide by 255 for a module that does so only for uint8 inputs. Unlike a cast to uint8, that keeps gradients."""
    adapter = ensure_adapter(model.module)
    if (
        batch.dtype != torch.uint8
        or model.is_stochastic
        or adapter.normalization is not None
        or adapter.convention.unpacked_inputs
    ):
        return model
    expected = _try_compute_outputs(copy_with_convention(model, input_dtype=torch.uint8), batch)
    if expected is None or _are_close(model, _compute_outputs(model, batch), expected):
        return model
    scaled = dataclasses.replace(
        model, module=add_normalization(model.module, Normalization(Normalize(mean=[0], std=[255])))
    )
    return scaled if _are_close(model, _try_compute_outputs(scaled, batch), expected) else model


def _select_output_conversion(model: Model, batch: Tensor, sizes: tuple[int, ...] | None) -> Model:
    outputs = _compute_outputs(model, batch)
    component_count = len(sizes) if sizes else 1
    if outputs.shape[1] != component_count or set(sizes or [2]) != {2}:
        totals = torch.full((len(outputs),), float(component_count))
        is_distribution = outputs.min() >= 0 and _are_close(model, outputs.sum(1), totals)
        return copy_with_convention(model, output="probabilities") if is_distribution else model
    subject = "Each output" if sizes else "The model's single output"
    if outputs.min() >= 0 and outputs.max() <= 1 and _ends_in_sigmoid(model, batch):
        note = f"{subject} p is read as the class probabilities [1 - p, p]."
        return copy_with_convention(model, output="binary_probability").copy_with_note(note)
    note = f"{subject} z is read as the logits [0, z]."
    return copy_with_convention(model, output="binary_logit").copy_with_note(note)


def _ends_in_sigmoid(model: Model, batch: Tensor) -> bool:
    """Inspect the autograd graph, because the range of a few outputs cannot tell a small logit from a probability."""
    outputs = _try_compute_outputs(model, batch.double().requires_grad_())
    node = None if outputs is None else outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPING_OPERATIONS):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
