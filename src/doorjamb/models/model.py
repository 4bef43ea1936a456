"""A module together with its metadata."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.env_wrappers import EnvWrappers


@dataclass(frozen=True)
class ModelSpec:
    """The metadata in a model header. A field is None if the model's format does not record it."""

    kind: Literal["policy", "classifier"] | None = None
    net: str | None = None  # the name of a bundled architecture
    inputs: InputSpace | None = None
    outputs: OutputSpace | None = None
    act: Literal["sample", "greedy"] | None = None
    env: str | None = None  # the training environment; displayed, but never created
    wrappers: EnvWrappers | None = None


@dataclass(frozen=True)
class RecordedObservations:
    """What a model file records about its training observations, for comparison with an environment."""

    space: Box
    has_exact_bounds: bool = True  # False for Gym, many of whose environments declared no bounds
    last_pair: tuple[np.ndarray, np.ndarray] | None = None  # see `Sb3Archive.read_last_observations`
    last_episodes: tuple[tuple[float, int], ...] = ()  # the returns and lengths of the last training episodes


@dataclass(frozen=True)
class Model:
    module: nn.Module  # in evaluation mode; takes any real dtype, never modifies its input, and returns float32
    spec: ModelSpec
    name: str
    sha256: str = ""
    path: Path | None = None  # the file that was loaded, unless the model came from code
    is_untrusted: bool = False  # defined by a file alone, so its memory use is limited
    notes: tuple[str, ...] = ()  # copied to `Result.notes`
    is_stochastic: bool = False  # equal inputs give different outputs; set by `adapt_model`
    can_sample: bool = True  # False if the outputs define no action distribution, as with Q-values
    has_custom_scaling: bool = False  # `model.normalize` is set, so recorded input ranges do not apply
    recorded_observations: RecordedObservations | None = None
    half_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # see `widen_half_tensors`

    def copy_with_spec(self, **changes: Any) -> Model:
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    def copy_with_note(self, note: str) -> Model:
        return self if note in self.notes else dataclasses.replace(self, notes=(*self.notes, note))


def get_module_device(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in module.state_dict().values()), torch.device("cpu"))


def compute_module_digest(module: nn.Module) -> str:
    digest = hashlib.sha256(repr(module).encode())
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
