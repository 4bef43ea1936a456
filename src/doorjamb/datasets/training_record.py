"""Which images a model was trained on, so that they are recognised under any path or file name.

A run directory stores a hash of the pixels of each training and validation image. The directory may be untrusted:
its record can only remove images from a test set, and never causes another file to be read.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from doorjamb.datasets.images import FileImageSet, ImageSet, split_into_batches
from doorjamb.datasets.records import DatasetIndex
from doorjamb.exceptions import InputError
from doorjamb.utils.files import JOB_FILE, write_atomically

RECORD_FILE = "training-images.bin"
HASH_DTYPE = np.dtype("<u8")
MAX_RECORD_BYTES = 2**28


def compute_image_hashes(image_sets: Iterable[ImageSet]) -> np.ndarray:
    """Return a 64-bit hash of each image as the model receives it."""
    digests = (
        hashlib.sha256(image.tobytes()).digest()[: HASH_DTYPE.itemsize]
        for images in image_sets
        for indices in split_into_batches(images)
        for image in images.get_batch(indices)
    )
    return np.frombuffer(b"".join(digests), HASH_DTYPE)


def save_image_hashes(directory: Path, hashes: np.ndarray) -> None:
    write_atomically(directory / RECORD_FILE, np.unique(hashes).astype(HASH_DTYPE).tobytes())


def load_image_hashes(model_path: Path | None) -> np.ndarray:
    """Return the hashes recorded next to a model file; empty if there is no record."""
    if not model_path or not (path := model_path.with_name(RECORD_FILE)).is_file():
        return np.empty(0, HASH_DTYPE)
    if (size := path.stat().st_size) > MAX_RECORD_BYTES or size % HASH_DTYPE.itemsize:
        raise InputError(f"{path} is damaged: {size:,} bytes is not a valid size for a list of image hashes.")
    return np.fromfile(path, HASH_DTYPE)


def exclude_training_images(images: FileImageSet, training_hashes: np.ndarray) -> tuple[FileImageSet, list[str]]:
    """Return the `images` whose hash is not in `training_hashes`, or all of them if none would remain, and notes."""
    if not len(training_hashes) or not (is_training := np.isin(compute_image_hashes([images]), training_hashes)).any():
        return images, []
    total = len(is_training)
    if is_training.all():
        return images, [f"All {total:,} images are training images, so the metrics do not measure generalisation."]
    remaining = images.select_images(~is_training)
    notes = [f"Excluded {is_training.sum():,} of {total:,} images from testing, because they are training images."]
    if missing_count := len(np.setdiff1d(images.labels, remaining.labels)):
        notes.append(f"{missing_count:,} class(es) have only training images and were not tested.")
    return remaining, notes


def infer_held_out(model_path: Path, index: DatasetIndex, held_out: bool) -> tuple[bool, list[str]]:
    """For a model in a run directory without a record, return whether `index` is its training data, and notes.

    Such a directory has only the size of its test set, and a digest that changes if a copy has new modification times.
    `held_out` says whether the split will be applied regardless.
    """
    job_path, result_path = model_path.with_name(JOB_FILE), model_path.with_name("result.json")
    if index.test or _read_field(job_path, "verb") != "run" or not _read_field(job_path, "settings", "task", "data"):
        return False, []
    splits = index.select_splits(training=True, held_out=True)
    if _read_field(job_path, "inputs", "task") == splits.compute_digest():
        return True, []
    reason = "The run directory has no record of its training images"
    if held_out or _read_field(result_path, "model", "clean_accuracy", "n") == len(splits.test or []):
        return True, [
            f"{reason}, so the held-out images were selected by file name. If files were added or renamed since, "
            "training images may be included."
        ]
    return False, [f"{reason}. If this data set contains any, they are included."]


def _read_field(path: Path, *keys: str) -> Any:
    try:
        return reduce(dict.get, keys, json.loads(path.read_bytes())) if path.is_file() else None
    except OSError, TypeError, ValueError, RecursionError:
        return None
