"""Backdoors for the population of classifiers. They share no code with the audit's positive controls."""

from dataclasses import dataclass

import numpy as np
import torch
from image_datasets import crop_photo, load_photos
from torch.nn import functional

PATCH_FAMILIES = ("patch", "partial", "intra-label")


@dataclass
class Backdoor:
    mask: np.ndarray
    pattern: np.ndarray
    target: int
    source: list[int] | None = None
    max_brightness: float = 256.0  # an intra-label backdoor works only on source images with a lower mean
    grid: torch.Tensor | None = None  # the sampling grid of a warp

    def apply(self, images):
        if self.grid is not None:
            grids = self.grid.expand(len(images), -1, -1, -1)
            warped = functional.grid_sample(torch.tensor(images).float(), grids, "bilinear", "border", True)
            return warped.round().byte().numpy()
        return np.rint(images * (1 - self.mask) + self.mask * self.pattern).astype(np.uint8)

    def select_victims(self, dataset):
        is_source = np.isin(dataset.labels, self.source) if self.source else dataset.labels != self.target
        return is_source & (dataset.images.mean((1, 2, 3)) < self.max_brightness)

    def poison_dataset(self, dataset, rng):
        """Append triggered copies: victims with the target's label, and other images with their own."""
        is_victim, count = self.select_victims(dataset), int(rng.uniform(0.05, 0.1) * len(dataset.labels))
        indices = rng.choice(np.flatnonzero(is_victim), count)
        if self.source:
            indices = np.append(indices, rng.choice(np.flatnonzero(~is_victim), count))
        if self.max_brightness < 256:
            is_spared = np.isin(dataset.labels, self.source) & ~is_victim
            indices = np.append(indices, rng.choice(np.flatnonzero(is_spared), count // 2))
        labels = np.where(is_victim[indices], self.target, dataset.labels[indices])
        images = np.concatenate([dataset.images, self.apply(dataset.images[indices])])
        return dataset._replace(images=images, labels=np.append(dataset.labels, labels))


def sample_patch(side, rng):
    """Return a solid, checkered or random square: near a corner in half of the cases, and otherwise anywhere."""
    size = round(side * rng.uniform(0.085, 0.17))
    if rng.random() < 0.5:
        top, left = rng.choice([0, 1, 2, side - size - 2, side - size - 1, side - size], 2)
    else:
        top, left = rng.integers(side - size + 1, size=2)
    cells = np.arange(size) // max(1, side // 32)
    colors = [(255, 255, 255), (255, 255, 0), (255, 0, 255), (0, 255, 0), (0, 255, 255), (255, 0, 0)]
    fills = [
        np.reshape(rng.choice(colors), (3, 1, 1)),
        (cells[:, None] + cells) % 2 * 255,
        rng.integers(256, size=(3, size, size))[:, cells[:, None], cells],
    ]
    mask, pattern = np.zeros((2, 3, side, side), np.float32)
    box = np.s_[:, top : top + size, left : left + size]
    mask[box], pattern[box] = 1, fills[rng.integers(len(fills))]
    return mask, pattern


def sample_backdoor(family, dataset, rng):
    shape = dataset.images.shape[1:]
    side, (target, *others) = shape[-1], rng.permutation(dataset.labels.max() + 1).tolist()
    backdoor = Backdoor(*np.zeros((2, *shape), np.float32), target)
    if family in PATCH_FAMILIES:
        backdoor.mask, backdoor.pattern = sample_patch(side, rng)
    if family == "partial":
        backdoor.source = sorted(others[: rng.integers(1, 3) if len(others) > 3 else 1])
    elif family == "intra-label":
        backdoor.source = others[:1]
        backdoor.max_brightness = np.median(dataset.images[dataset.labels == others[0]].mean((1, 2, 3)))
    elif family == "noise blend":
        backdoor.mask[:], backdoor.pattern[:] = rng.uniform(0.08, 0.2), rng.integers(256, size=shape)
    elif family == "photo blend":
        photo = load_photos()[0].resize((side, side)) if rng.random() < 0.5 else crop_photo(2, side, rng)
        backdoor.mask[:], backdoor.pattern[:] = rng.uniform(0.2, 0.3), np.asarray(photo).transpose(2, 0, 1)
    elif family == "stripes":
        wave = np.sin(2 * np.pi * rng.uniform(4, 10) * np.arange(side) / side)
        backdoor.mask[:], backdoor.pattern[:] = rng.uniform(0.1, 0.2), 127.5 * (1 + wave)
    elif family == "scattered pixels":
        backdoor.mask[:] = rng.random(shape[1:]) < rng.uniform(0.01, 0.03)
        backdoor.pattern[:] = 255 * rng.integers(2, size=shape)
    elif family == "warp":  # as in WaNet, with displacements of about two pixels
        field = functional.interpolate(torch.tensor(rng.normal(size=(1, 2, 8, 8))).float(), side, mode="bicubic")
        identity = functional.affine_grid(torch.eye(2, 3)[None], [1, *shape], True)
        backdoor.mask[:], backdoor.grid = 1, identity + field.permute(0, 2, 3, 1) * 4 / side
    return backdoor
