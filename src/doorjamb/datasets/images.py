"""Labelled images, in memory or decoded from their files on first use."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from doorjamb.datasets.records import ImageRecord
from doorjamb.exceptions import InputError
from doorjamb.utils.image_io import read_image, resize_to_array

MAX_CACHE_BYTES = 2**29  # a larger set is streamed from disk


class ImageSet(Protocol):
    labels: np.ndarray

    def get_batch(self, indices: np.ndarray) -> np.ndarray:
        """Return a new uint8 array of shape [len(indices), 3, height, width]."""


@dataclass
class InMemoryImageSet:
    pixels: np.ndarray
    labels: np.ndarray

    def get_batch(self, indices: np.ndarray) -> np.ndarray:
        return self.pixels[indices]


class FileImageSet:
    """The images of `records`, resized to `size`. `label_map` converts the records' labels to the model's."""

    def __init__(self, records: Sequence[ImageRecord], size: tuple[int, ...], label_map: np.ndarray) -> None:
        self.records, self.size = records, size
        self.labels = label_map[np.array([record.label for record in records], int)]
        fits_cache = len(records) * 3 * size[0] * size[1] <= MAX_CACHE_BYTES
        self._cache = np.empty((len(records), 3, *size), np.uint8) if fits_cache else None
        self._is_cached = np.zeros(len(records), bool)

    def get_batch(self, indices: np.ndarray) -> np.ndarray:
        if self._cache is None:
            return np.array([self._decode_image(index) for index in indices], np.uint8).reshape(-1, 3, *self.size)
        for index in indices[~self._is_cached[indices]]:
            self._cache[index], self._is_cached[index] = self._decode_image(index), True
        return self._cache[indices]

    def select_images(self, mask: np.ndarray) -> Self:
        """Return the subset where `mask` is true, with the images that are already decoded."""
        subset = copy.copy(self)
        subset.records, subset.labels = list(itertools.compress(self.records, mask)), self.labels[mask]
        subset._cache, subset._is_cached = None if self._cache is None else self._cache[mask], self._is_cached[mask]
        return subset

    def _decode_image(self, index: int) -> np.ndarray:
        path, _, _, box = self.records[index]
        image = read_image(path)
        if box:
            if box[2] > image.width + 1 or box[3] > image.height + 1:
                raise InputError(f"{path}: the ROI {box} is outside the {image.width}×{image.height} image.")
            box = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
        return resize_to_array(image, self.size, box)


def split_into_batches(images: ImageSet, values_per_batch: int = 2**20) -> list[np.ndarray]:
    """Return all indices of `images`, in batches of about `values_per_batch` pixel values."""
    count = len(images.labels)
    batch_size = max(1, values_per_batch // images.get_batch(np.arange(1))[0].size) if count else 1
    return [np.arange(start, min(count, start + batch_size)) for start in range(0, count, batch_size)]
