"""A training set with an attack's edits applied, after they are validated against its budget."""

import copy
import dataclasses
from functools import cached_property
from pathlib import Path

import numpy as np

from doorjamb.attacks.dataset_base import DatasetAttack, DatasetBrief, ImageEdits
from doorjamb.config.attack import AttackSettings
from doorjamb.exceptions import InputError
from doorjamb.utils.files import write_atomically
from doorjamb.utils.process_state import use_global_seed
from doorjamb.utils.registry import Registry
from doorjamb.utils.user_code import get_callable_name, normalize_method_name, translate_user_errors, validate_options

DATASET_ATTACKS = Registry[DatasetAttack](
    "attack.name",
    "doorjamb.attacks",
    {
        "replace": "mislabeling:replace_images",
        "append": "mislabeling:append_images",
        "clean-label": "clean_label:poison_target_class",
    },
)
DEFAULT_DATASET_ATTACK = "replace"


class PoisonedImageSet:
    """`brief.training_set` as edited by `attack`, or else by the attack that `settings` names."""

    def __init__(
        self, brief: DatasetBrief, settings: AttackSettings, seed: int, attack: DatasetAttack | None = None
    ) -> None:
        name = get_callable_name(attack) if attack else settings.name or DEFAULT_DATASET_ATTACK
        self.name = normalize_method_name(name) if name in DATASET_ATTACKS else name
        self.budget, self._brief, self._seed = brief.budget, brief, seed
        self._edits = edits = self._request_edits(attack or DATASET_ATTACKS.resolve_name(name), settings)
        clean_count, edit_count = len(brief.training_set.labels), len(edits.indices)
        self._clean_indices, poisoned_indices = np.arange(clean_count), edits.indices
        if edits.append:
            self._clean_indices = np.concatenate([self._clean_indices, edits.indices])
            poisoned_indices = clean_count + np.arange(edit_count)
        self.labels = brief.training_set.labels[self._clean_indices]
        self._edit_rows = np.full(len(self.labels), -1)
        self.labels[poisoned_indices], self._edit_rows[poisoned_indices] = edits.labels, np.arange(edit_count)
        self.is_poisoned = self._edit_rows >= 0
        if not callable(edits.images):
            _ = self._edited_images

    def _request_edits(self, attack: DatasetAttack, settings: AttackSettings) -> ImageEdits:
        for key in ("access", "burst", "reward_range", "tolerance"):
            if getattr(settings, key):
                raise InputError(f"attack.{key} is for policies, not for images.")
        brief, training_set = self._brief, copy.copy(self._brief.training_set)
        training_set.labels = training_set.labels.copy()  # the clean baseline trains on the original labels
        with use_global_seed(self._seed), translate_user_errors(f"attack.name {self.name}"):
            options = validate_options(attack, settings.options, "attack")
            edits = attack(dataclasses.replace(brief, training_set=training_set), **options)
        if not isinstance(edits, ImageEdits):
            raise InputError(f"attack.name: {self.name} returned {type(edits).__name__}; expected doorjamb.ImageEdits.")
        indices = self._validate_integers("indices", edits.indices, len(brief.training_set.labels))
        labels = self._validate_integers("labels", edits.labels, len(brief.outputs))
        if not len(np.unique(indices)) == len(indices) == len(labels):
            raise InputError(f"attack.name: {self.name} must return distinct indices, and one label for each of them.")
        if len(indices) > self.budget:
            raise InputError(
                f"attack.name: {self.name} poisoned {len(indices):,} images; its budget is {self.budget:,}."
            )
        return edits._replace(indices=indices, labels=labels)

    def _validate_integers(self, field: str, values: np.ndarray, limit: int) -> np.ndarray:
        array = np.asarray(values)
        if array.ndim != 1 or (
            array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= limit)
        ):
            raise InputError(
                f"attack.name: {self.name} returned invalid ImageEdits.{field}; "
                f"expected a one-dimensional array of integers from 0 to {limit - 1}."
            )
        return array.astype(int)

    @cached_property
    def _edited_images(self) -> np.ndarray | None:
        with use_global_seed(self._seed), translate_user_errors(f"attack.name {self.name}"):
            images = self._edits.images() if callable(self._edits.images) else self._edits.images
        if self._edits.images is None:
            return None
        images, expected_shape = np.asarray(images), (len(self._edits.indices), *self._brief.trigger.inputs.shape)
        if images.dtype != np.uint8 or images.shape != expected_shape:
            raise InputError(
                f"attack.name: {self.name} returned {images.dtype} images of shape {images.shape}; "
                f"expected uint8 of shape {expected_shape}."
            )
        return images

    def get_batch(self, indices: np.ndarray) -> np.ndarray:
        images, trigger = self._brief.training_set.get_batch(self._clean_indices[indices]), self._brief.trigger
        for row in np.flatnonzero(self.is_poisoned[indices]):
            if self._edited_images is not None:
                images[row] = self._edited_images[self._edit_rows[indices[row]]]
            else:  # a random trigger varies by image, not by epoch
                images[row] = trigger.apply(images[row, None], np.random.default_rng([self._seed, indices[row]]))[0]
        return images

    def save_ledger(self, path: Path) -> None:
        indices = self._edits.indices
        rows = sorted(zip(indices, self._brief.training_set.labels[indices], self._edits.labels, strict=True))
        write_atomically(path, "".join(",".join(map(str, row)) + "\n" for row in [("image", "label", "given"), *rows]))
