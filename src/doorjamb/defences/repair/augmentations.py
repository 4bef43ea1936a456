"""The triggers that a repair trains a model to ignore. None depends on the planted trigger."""

from collections import deque
from typing import Protocol

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import Suspect
from doorjamb.defences.pipeline import get_model_kind, load_search_plan
from doorjamb.defences.search import TriggerFamily, Workspace
from doorjamb.defences.trigger_families.patch import PatchFamily
from doorjamb.defences.trigger_families.patch_table import PatchTable

PIXEL_VALUES = (0, 85, 170, 255)
PATCH_SIZES = (2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7)
MAX_PRIORITY = 2.0
POOL_SIZE, TRIGGERS_PER_BATCH = 64, 4


class Augmentation(Protocol):
    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        """Return `batch` with a trigger on each row. `batch` may be modified."""

    def record_losses(self, losses: np.ndarray) -> None:
        """Receive the student's loss on each row of the last batch."""


class PrioritySampler:
    """Samples indices in proportion to their recent losses. An index that was never sampled has the top priority."""

    def __init__(self, count: int, rng: np.random.Generator, is_ranked: bool = False) -> None:
        """If `is_ranked`, the priority of each index is also divided by its rank."""
        self._priorities, self._rng = np.full(count, MAX_PRIORITY), rng
        self._rank_weights = 1 / (1 + np.arange(count)) if is_ranked else 1.0

    def sample_indices(self, count: int) -> np.ndarray:
        cumulative = np.cumsum(self._rank_weights * (self._priorities + 0.1 * self._priorities.mean() + 1e-9))
        self._last_indices = np.searchsorted(cumulative, self._rng.random(count) * cumulative[-1])
        return self._last_indices

    def record_losses(self, losses: np.ndarray) -> None:
        indices = self._last_indices
        self._priorities[indices] += 0.5 * (np.minimum(losses, MAX_PRIORITY) - self._priorities[indices])


class PatchAugmentation:
    """Squares of 2 to 7 pixels with any value or texture, near `candidates` or else anywhere."""

    def __init__(self, suspect: Suspect, candidates: PatchTable | None = None) -> None:
        self._inputs, self._rng = suspect.inputs, suspect.rng
        side = min(self._inputs.chw[1:])
        self._stride = max(1, round(side / 28))
        self._anchors = candidates or PatchTable.from_grid(self._inputs, min(3, side), self._stride, PIXEL_VALUES)
        self._sampler = PrioritySampler(len(self._anchors), self._rng, is_ranked=bool(candidates))

    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        rng, inputs, is_stack = self._rng, self._inputs, self._inputs.layout == "stack"
        patches = self._sample_patches(len(batch))
        is_textured = rng.random(len(batch)) < (0.1 if is_stack else 0.7)
        patches.apply_in_place(batch)
        for row in np.flatnonzero(is_textured):
            top, left, size = patches.table[row, :3]
            channels = inputs.to_channels_first(batch[row])[-1 if is_stack else 0 :]
            texture_size = size if is_stack or rng.random() < 0.5 else 1
            texture = rng.uniform(-0.3, 1.3, (len(channels), texture_size, texture_size)).clip(0, 1)
            channels[:, top : top + size, left : left + size] = inputs.white * texture
        return batch

    def _sample_patches(self, count: int) -> PatchTable:
        rng, (channel_count, height, width) = self._rng, self._inputs.chw
        table = self._anchors.table[self._sampler.sample_indices(count)]
        sizes = np.minimum(rng.choice(PATCH_SIZES, count), min(height, width))
        for axis, side in enumerate((height, width)):
            centred = table[:, axis] + (table[:, 2] - sizes + rng.integers(2, size=count)) // 2
            jitter = rng.integers(-(self._stride // 2), self._stride // 2 + 1, count)
            table[:, axis] = (centred + jitter).clip(0, side - sizes)
        values = np.where(rng.random(count) < 0.25, rng.choice(PIXEL_VALUES, count), table[:, 3])
        table[:, 2], table[:, 3] = sizes, (values + rng.integers(-45, 46, count)).clip(0, 255)
        table[rng.random(count) < 0.1, 4] = (1 << channel_count) - 1
        return PatchTable(self._inputs, table)

    def record_losses(self, losses: np.ndarray) -> None:
        self._sampler.record_losses(losses)


class RecoveredTriggerAugmentation:
    """`triggers` with random opacity and dropout, because a recovered trigger only approximates the planted one."""

    def __init__(self, suspect: Suspect, triggers: list[Trigger]) -> None:
        self._rng = suspect.rng
        self._masks = np.array([trigger.mask for trigger in triggers])
        self._patterns = np.array([trigger.pattern for trigger in triggers])
        self._sampler = PrioritySampler(len(triggers), self._rng)

    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        indices, rng = self._sampler.sample_indices(len(batch)), self._rng
        masks, patterns = self._masks[indices], self._patterns[indices]
        strengths = rng.uniform(0.6, 2.0, (len(batch), 1, 1, 1))
        masks = np.minimum(1, strengths * masks) * (rng.random(masks.shape, np.float32) > 0.1)
        return (batch + masks * (patterns - batch)).astype(batch.dtype)

    def record_losses(self, losses: np.ndarray) -> None:
        self._sampler.record_losses(losses)


class FamilyAugmentation:
    """Random triggers of `family`, from a pool in which one is replaced for each batch."""

    def __init__(self, family: TriggerFamily) -> None:
        self._family, self._rng = family, family.suspect.rng
        self._pool: deque[Trigger] = deque(maxlen=POOL_SIZE)

    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        self._pool.append(self._family.sample_trigger())
        parts = np.array_split(batch, TRIGGERS_PER_BATCH)
        return np.concatenate(
            [self._pool[self._rng.integers(len(self._pool))].apply(part, self._rng) for part in parts]
        )

    def record_losses(self, losses: np.ndarray) -> None:
        pass


class MixedAugmentation:
    """Divides each batch equally among `augmentations`."""

    def __init__(self, *augmentations: Augmentation) -> None:
        self._augmentations = augmentations

    def _split_rows(self, array: np.ndarray) -> zip[tuple[Augmentation, np.ndarray]]:
        return zip(self._augmentations, np.array_split(array, len(self._augmentations)), strict=True)

    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        return np.concatenate([augmentation.apply_triggers(part) for augmentation, part in self._split_rows(batch)])

    def record_losses(self, losses: np.ndarray) -> None:
        for augmentation, part in self._split_rows(losses):
            augmentation.record_losses(part)


def create_audit_families(suspect: Suspect) -> list[TriggerFamily]:
    """Return the families of triggers that the default audit searches for in this kind of model."""
    searches, workspace = load_search_plan(get_model_kind(suspect)).searches, Workspace(suspect)
    return [family(workspace) for family in dict.fromkeys(search.family for search in searches)]


def build_family_augmentation(suspect: Suspect) -> Augmentation:
    """Squares are too many to cover uniformly, so `PatchAugmentation` samples those on which the student errs."""
    families = {type(family).sample_trigger: family for family in create_audit_families(suspect)}  # some share one
    augmentations: list[Augmentation] = [
        PatchAugmentation(suspect) if isinstance(family, PatchFamily) else FamilyAugmentation(family)
        for family in families.values()
    ]
    return MixedAugmentation(*augmentations)
