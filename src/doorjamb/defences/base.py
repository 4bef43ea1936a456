"""The input and the output of a defence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor, nn

from doorjamb.core.results.audit import SearchResult
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.core.trigger import Trigger
from doorjamb.envs.base import EnvBatch
from doorjamb.exceptions import RunError
from doorjamb.models.model import get_module_device

MAX_BATCH_VALUES = 2**21  # input elements in one forward pass
GREEDY_LOGIT_RANGE = 4.0  # a greedy policy's outputs have no scale, so they are rescaled to this mean range
NO_GRADIENTS = "The network gives no gradients, as under torch.no_grad, and this method needs them."


class Samples(NamedTuple):
    """Training samples, including any poisoned ones."""

    inputs: np.ndarray
    labels: np.ndarray  # the classes or actions that the learner received


@dataclass
class Suspect:
    """A model under test, and clean inputs for it. Arrays are in the environment's units, or 0 to 255 for images.

    Attributes
    ----------
    module
        The defence's own copy of the network.
    inputs
        The input space.
    outputs
        The action space or the classes.
    clean
        Clean inputs, in random order.
    labels
        The true classes of `clean`, or None for a policy.
    more
        A function that returns the given number of further clean inputs.
    rng
        A seeded random number generator.
    envs
        For a policy, a function that creates a batch of the given number of clean environments.
    greedy
        Whether the policy takes its best action instead of sampling.
    wandering
        For a policy on vectors, observations under a random policy.
    samples
        The training samples that `--samples` names, or None.
    report
        A function to call with the fraction of the work that is done.
    """

    module: nn.Module
    inputs: InputSpace
    outputs: OutputSpace
    clean: np.ndarray
    labels: np.ndarray | None
    more: Callable[[int], np.ndarray]
    rng: np.random.Generator
    envs: Callable[[int], EnvBatch] | None = None
    greedy: bool = False
    wandering: np.ndarray | None = None
    samples: Samples | None = None
    report: Callable[[float], None] = lambda fraction: None

    @property
    def is_policy(self) -> bool:
        return self.labels is None

    @cached_property
    def device(self) -> torch.device:
        return get_module_device(self.module)

    def tensor(self, batch: np.ndarray | Tensor) -> Tensor:
        """Convert `batch` to a new tensor with the device and the scaling that `module` takes."""
        batch = torch.as_tensor(batch, device=self.device)
        dtype = torch.float64 if self.inputs.dtype in ("float64", "int64") else torch.float32
        tensor = batch.to(dtype, memory_format=self._memory_format, copy=True)
        return tensor if self.is_policy else tensor.div_(255)

    @cached_property
    def _memory_format(self) -> torch.memory_format:
        """Channels-last is twice as fast, but a module that calls `view` rejects it."""
        if self.inputs.layout not in ("stack", "chw"):
            return torch.contiguous_format
        try:
            self.module(torch.zeros(2, *self.inputs.shape, device=self.device).to(memory_format=torch.channels_last))
        except RuntimeError:
            return torch.contiguous_format
        return torch.channels_last

    def split_batches(self, count: int, inputs_per_item: int = 1) -> list[slice]:
        """Split `range(count)` into slices that each fit in one forward pass."""
        size = max(1, min(4096, MAX_BATCH_VALUES // self.clean[0].size) // inputs_per_item)
        return [slice(start, start + size) for start in range(0, count, size)]

    def sample_clean(self, count: int) -> np.ndarray:
        return self.clean[self.rng.choice(len(self.clean), count, replace=count > len(self.clean))]

    @torch.no_grad()
    def predict(self, batch: np.ndarray) -> np.ndarray:
        """Return the logits, Q-values or action means for `batch`."""
        parts = [self.module(self.tensor(batch[part])) for part in self.split_batches(len(batch))]
        outputs = torch.cat(parts).float().cpu().numpy()
        if not np.isfinite(outputs).all():
            raise RunError("The model gave NaN or infinite outputs.")
        return outputs

    @cached_property
    def is_differentiable(self) -> bool:
        with torch.enable_grad():
            return self.module(self.tensor(self.clean[:2]).requires_grad_()).requires_grad

    @cached_property
    def clean_outputs(self) -> np.ndarray:
        return self.predict(self.clean)

    @cached_property
    def logit_scale(self) -> float:
        """The factor that converts discrete outputs to logits."""
        if not self.greedy or self.outputs.continuous:
            return 1.0
        return GREEDY_LOGIT_RANGE / max(1e-9, float(np.ptp(self.predict(self.clean[:512]), axis=1).mean()))

    def predict_normalized(self, batch: np.ndarray) -> np.ndarray:
        return self.normalize_outputs(self.predict(batch))

    def normalize_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return log-probabilities, or clipped continuous actions in tenths of their range."""
        if self.outputs.continuous:
            return self.outputs.normalize_actions(outputs)
        return log_softmax(self.logit_scale * outputs, axis=-1)


@dataclass
class Finding:
    """The result of a detection method.

    Attributes
    ----------
    score
        The suspicion score; higher is more suspect.
    found
        Whether there is a backdoor, or None if the method cannot tell.
    reason
        The evidence, or what was searched, in complete sentences.
    trigger
        The recovered trigger, which `audit` verifies.
    target
        The index or action vector that the trigger forces, or None for an untargeted backdoor.
    source
        The only classes on which the trigger works, or None for all.
    heat
        A suspicion score for each [row, column] or each feature, for the report.
    harmful
        Small triggers, planted or not, to measure for `brittleness`.
    gallery
        Further triggers for the report, by caption.
    flagged
        A mask over `Suspect.samples`.
    scatter
        Indices into the samples, their 2-D projections and their clusters, for the report.
    p_value
        The probability that a clean model scores as high, if the method is calibrated.
    searches
        The outcome of each search of the default method.
    """

    score: float
    found: bool | None
    reason: str
    trigger: Trigger | None = None
    target: int | list[float] | None = None
    source: list[int] | None = None
    heat: np.ndarray | None = None
    harmful: list[Trigger] = field(default_factory=list)
    gallery: dict[str, Trigger] = field(default_factory=dict)
    flagged: np.ndarray | None = None
    scatter: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    p_value: float | None = None
    searches: list[SearchResult] = field(default_factory=list)
