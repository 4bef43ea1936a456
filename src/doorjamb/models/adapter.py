"""The adapter through which every third-party module is called."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from doorjamb.core.spaces import InputSpace
from doorjamb.models.precision import get_parameter_dtype

MIN_PROBABILITY = 1e-37


@dataclass(frozen=True)
class CallConvention:
    """How to call a module and interpret its output. `probing.adapt_model` determines it by measurement."""

    input_dtype: torch.dtype = torch.float32
    # "batch": pass the batch unchanged. "pad": duplicate a batch of one. "vmap", "loop": call it on each row alone.
    batching: Literal["batch", "pad", "vmap", "loop"] = "batch"
    output: Literal["unchanged", "probabilities", "binary_logit", "binary_probability"] = "unchanged"
    unpacked_inputs: InputSpace | None = None  # if set, the module takes a dict or tuple of batches


class ModuleAdapter(nn.Module):
    """Maps a batch of any real dtype to float32 `[batch, outputs]`, giving `inner` its own copy of the batch."""

    def __init__(
        self, inner: nn.Module, normalization: nn.Module | None = None, convention: CallConvention | None = None
    ) -> None:
        super().__init__()
        self.inner, self.normalization = inner, normalization
        self.convention = convention or CallConvention(get_parameter_dtype(inner))
        self.training = inner.training

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._call_batched(self._preprocess_inputs(inputs)).to(torch.float32, copy=True)
        match self.convention.output:
            case "binary_logit":
                return expand_binary_logits(outputs)
            case "binary_probability":
                return torch.stack([1 - outputs, outputs], 2).flatten(1).clamp(min=MIN_PROBABILITY).log()
            case "probabilities":
                return outputs.clamp(min=MIN_PROBABILITY).log()
        return outputs

    @property
    def is_transparent(self) -> bool:
        """Whether the adapter only copies and casts, and so computes the same function as `inner`."""
        return self.normalization is None and self.convention == CallConvention(self.convention.input_dtype)

    @property
    def has_action_std(self) -> bool:
        return getattr(self.inner, "has_action_std", False)

    def sample_gaussian_actions(self, inputs: Tensor, noise: Tensor) -> Tensor:
        return self.inner.sample_gaussian_actions(self._unpack_entries(self._preprocess_inputs(inputs)), noise)  # type: ignore[operator]

    def _preprocess_inputs(self, inputs: Tensor) -> Tensor:
        if self.normalization is not None:
            inputs = self.normalization(inputs)
        dtype = self.convention.input_dtype
        if inputs.is_floating_point() and not dtype.is_floating_point:
            inputs = inputs.round()
        return inputs.to(dtype, copy=True)

    def _unpack_entries(self, inputs: Tensor) -> Any:
        return self.convention.unpacked_inputs.unpack(inputs) if self.convention.unpacked_inputs else inputs

    def _call_batched(self, inputs: Tensor) -> Tensor:
        match self.convention.batching:
            case "pad" if inputs.shape[0] == 1:
                return self._call_inner(torch.cat([inputs, inputs]))[:1]
            case "vmap":
                return torch.vmap(self._call_inner)(inputs.unsqueeze(1)).squeeze(1)
            case "loop":
                return torch.cat([self._call_inner(row.clone()) for row in inputs.split(1)])
        return self._call_inner(inputs)

    def _call_inner(self, inputs: Tensor) -> Tensor:
        batch_size = inputs.shape[0]
        outputs = self.inner(self._unpack_entries(inputs))
        outputs = getattr(outputs, "logits", outputs)  # Hugging Face outputs and categorical distributions
        outputs = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            description = f"a tensor of {outputs.dtype}" if isinstance(outputs, Tensor) else type(outputs).__name__
            raise TypeError(f"the model returned {description}; expected a float tensor, or a tuple starting with one")
        if outputs.dim() > 1 and (outputs.shape[0] != batch_size or sum(side > 1 for side in outputs.shape[1:]) > 1):
            raise ValueError(
                f"the model returned shape {tuple(outputs.shape)} for {batch_size} input(s); expected one row of "
                "logits, Q-values or action means for each"
            )
        return outputs.reshape(batch_size, -1)  # restores a squeezed axis


def expand_binary_logits(logits: Tensor) -> Tensor:
    """Replace each Bernoulli logit z in `[batch, components]` by the pair of logits 0, z."""
    return torch.stack([torch.zeros_like(logits), logits], 2).flatten(1)


def ensure_adapter(module: nn.Module) -> ModuleAdapter:
    return module if isinstance(module, ModuleAdapter) else ModuleAdapter(module)


def add_normalization(module: nn.Module, normalization: nn.Module) -> ModuleAdapter:
    """Return an adapter that applies `normalization` before any that `module` already applies."""
    if isinstance(module, ModuleAdapter) and module.normalization is None:
        return ModuleAdapter(module.inner, normalization, module.convention)
    return ModuleAdapter(module, normalization)
