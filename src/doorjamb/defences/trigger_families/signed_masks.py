"""Differentiable triggers for classifiers. Each value blends a pixel with white if positive, or with black."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import Suspect
from doorjamb.defences.search import Candidate
from doorjamb.evaluation.attack_criterion import compute_log_odds
from doorjamb.utils.devices import enable_autocast

ALL_CLASSES = -1  # as a source: every class except the target
SUFFICIENT_LOG_ODDS = 3.0  # an image above this value contributes little gradient
MAX_BATCH_VALUES = 2**18  # input elements in one pass; larger batches do not fit in a CPU's cache


@dataclass(frozen=True)
class SignedMasks:
    """A batch of triggers, each of which should send the images of its source class to its target."""

    suspect: Suspect
    values: Tensor  # [masks, channels, height, width], from -1 to 1
    targets: np.ndarray
    sources: np.ndarray

    @classmethod
    def from_targets(cls, suspect: Suspect, targets: np.ndarray) -> Self:
        """Return masks of zeros for all classes."""
        values = torch.zeros(len(targets), *suspect.inputs.shape, device=suspect.device)
        return cls(suspect, values, targets, np.full(len(targets), ALL_CLASSES))

    @classmethod
    def from_candidates(cls, suspect: Suspect, candidates: list[Candidate]) -> Self:
        """Invert `build_candidates`."""
        values = np.stack([each.trigger.mask * np.where(each.trigger.pattern > 0, 1, -1) for each in candidates])
        targets = np.array([each.target for each in candidates])
        sources = np.array([each.source[0] if each.source else ALL_CLASSES for each in candidates])
        return cls(suspect, torch.from_numpy(values).float().to(suspect.device), targets, sources)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> SignedMasks:
        return SignedMasks(self.suspect, self.values[rows], self.targets[rows], self.sources[rows])

    def replace_values(self, values: Tensor) -> SignedMasks:
        return replace(self, values=values)

    def build_candidates(self) -> list[Candidate]:
        return [
            Candidate(
                Trigger(self.suspect.inputs, np.abs(values), np.float32(255) * (values > 0)),
                int(target),
                None if source == ALL_CLASSES else [int(source)],
            )
            for values, target, source in zip(self.values.cpu().numpy(), self.targets, self.sources, strict=True)
        ]

    def sample_indices(self, count: int) -> np.ndarray:
        """Return, for each mask, `count` indices into `suspect.clean` of images of its source."""
        labels, rng = self.suspect.labels, self.suspect.rng
        is_source = [
            labels != target if source == ALL_CLASSES else labels == source
            for target, source in zip(self.targets, self.sources, strict=True)
        ]
        return np.array([np.resize(rng.permutation(np.flatnonzero(row)), count) for row in is_source])

    @torch.no_grad()
    def compute_log_odds(self, indices: np.ndarray) -> Tensor:
        """Return the log-odds [masks, images] of each mask's target on its row of `indices`."""
        return torch.cat([self[part]._run_model(indices[part]) for part in self.split_batches(indices)])

    def compute_gradients(self, image_count: int) -> tuple[Tensor, Tensor]:
        """Return each mask's ascent direction with an RMS of 1, and its success rate, on `image_count` images."""
        indices, log_odds = self.sample_indices(image_count), []
        parts: list[Tensor] = []
        for part in self.split_batches(indices):
            values = self.values[part].clone().requires_grad_()
            log_odds.append(self[part].replace_values(values)._run_model(indices[part]))
            parts += torch.autograd.grad(-functional.softplus(SUFFICIENT_LOG_ODDS - log_odds[-1], 0.5).sum(), values)
        gradients = torch.cat(parts)
        return gradients / compute_rms(gradients), (torch.cat(log_odds) > 0).float().mean(1)

    def compute_log_odds_gradients(self, visibility: Tensor) -> Tensor:
        """Return the gradient of the summed log-odds. Image i shows only the pixels of a mask in `visibility[i]`."""
        indices = self.sample_indices(len(visibility))
        parts: list[Tensor] = []
        for part in self.split_batches(indices):
            values = self.values[part].clone().requires_grad_()
            log_odds = self[part].replace_values(values)._run_model(indices[part], visibility)
            parts += torch.autograd.grad(log_odds.sum(), values)
        return torch.cat(parts)

    def select_log_odds(self, logits: Tensor) -> Tensor:
        return compute_log_odds(logits, torch.as_tensor(self.targets, device=logits.device)[:, None])

    def _run_model(self, indices: np.ndarray, visibility: Tensor | float = 1.0) -> Tensor:
        clean = torch.from_numpy(self.suspect.clean[indices]).to(self.values)
        images = apply_signed_masks(clean, self.values[:, None] * visibility)
        with enable_autocast(self.suspect.device):
            logits = self.suspect.module(self.suspect.tensor(images.flatten(0, 1)))
        return self.select_log_odds(logits.float().unflatten(0, indices.shape))

    def split_batches(self, indices: np.ndarray) -> list[slice]:
        size = max(1, MAX_BATCH_VALUES // self.suspect.clean[0].size // indices.shape[1])
        return [slice(start, start + size) for start in range(0, len(indices), size)]


def apply_signed_masks(images: Tensor, values: Tensor) -> Tensor:
    return images + values * torch.where(values > 0, 255 - images, images)


def compute_rms(values: Tensor) -> Tensor:
    """Return the root mean square of each mask, as [masks, 1, 1, 1]."""
    return values.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-12
