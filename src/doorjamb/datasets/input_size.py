"""Choosing a classifier's input size from its images, when neither the model nor the recipe gives one."""

import math
import statistics
from collections.abc import Iterable, Sequence

from doorjamb.exceptions import InputError

MAX_NATIVE_PIXELS = 224 * 224  # training `vgg` at this size with the default batch takes about 3 GB
REDUCED_SIDE, MIN_SIDE = 128, 8


def get_common_size(named_sizes: Iterable[tuple[object, tuple[int, ...]]]) -> tuple[int, ...]:
    """Return the height and width that all the named images have."""
    remaining = iter(named_sizes)
    first_name, common_size = next(remaining)
    if other_name := next((name for name, size in remaining if size != common_size), None):
        raise InputError(
            f"model.size: the model does not declare its input size, and {first_name} and {other_name} differ in "
            "size. Set it, for example with --set model.size=224."
        )
    return common_size


def choose_training_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """Return the images' common size if it is small, or else their median size reduced to `REDUCED_SIDE`."""
    if len(set(sizes)) == 1 and math.prod(sizes[0]) <= MAX_NATIVE_PIXELS:
        return sizes[0]
    median_size = [statistics.median(sides) for sides in zip(*sizes, strict=True)]
    scale = min(1, REDUCED_SIDE / max(median_size))
    return tuple(max(MIN_SIDE, round(scale * side)) for side in median_size)
