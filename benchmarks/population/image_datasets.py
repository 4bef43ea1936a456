"""Data sets for the population of classifiers: traffic signs, and three that are generated from installed packages."""

import functools
import string
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits, load_sample_images

from doorjamb.datasets.indexing import index_dataset

PHOTO_NAMES = "astronaut chelsea coffee rocket retina immunohistochemistry hubble_deep_field brick grass gravel coins"
FONT_NAMES = "DejaVuSans DejaVuSans-Bold DejaVuSerif DejaVuSerif-BoldItalic DejaVuSansMono STIXGeneralBol"
TRAINING_IMAGES_PER_CLASS, TEST_IMAGES_PER_CLASS = 150, 40


class LabelledImages(NamedTuple):
    images: np.ndarray  # uint8 [count, 3, side, side]
    labels: np.ndarray


@functools.cache
def load_photos():
    arrays = [getattr(skimage.data, name)() for name in PHOTO_NAMES.split()] + load_sample_images().images
    return [Image.fromarray(array).convert("RGB").resize((256, 256)) for array in arrays]


@functools.cache
def index_signs(gtsrb):
    """Return the paths of GTSRB's images by (is_test, label)."""
    index, paths = index_dataset(gtsrb), {}
    for is_test, records in enumerate((index.train, index.test)):
        for record in records:
            paths.setdefault((is_test, record.label), []).append(record.path)
    return paths


@functools.cache
def render_letter_masks(label):
    masks = []
    for name in FONT_NAMES.split():
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf"), 34)
        masks.append(Image.new("L", (48, 48)))
        ImageDraw.Draw(masks[-1]).text((24, 24), string.ascii_uppercase[label], 255, font, anchor="mm")
    return masks


def crop_photo(index, side, rng):
    extent = int(rng.integers(40, 110))
    left, top = rng.integers(256 - extent, size=2).tolist()
    return load_photos()[index].resize((side, side), Image.BILINEAR, (left, top, left + extent, top + extent))


def jitter_mask(mask, side, rng):
    shift = (rng.uniform(-0.07, 0.07, 2) * side).tolist()
    return mask.resize((side, side), Image.BILINEAR).rotate(rng.uniform(-12, 12), Image.BILINEAR, translate=shift)


def sample_signs(label, is_test, count, side, rng, gtsrb):
    for path in rng.choice(index_signs(gtsrb)[is_test, label], count, replace=False):
        with Image.open(path) as image:
            yield image.resize((side, side), Image.BILINEAR)


def sample_photos(label, is_test, count, side, rng, gtsrb):
    """The class is the photograph from which a crop comes, so no position is more informative than another."""
    return (crop_photo(label, side, rng) for _ in range(count))


def sample_letters(label, is_test, count, side, rng, gtsrb):
    """A light letter on a darkened photograph."""
    masks = render_letter_masks(label)
    for _ in range(count):
        background = np.asarray(crop_photo(rng.integers(len(load_photos())), side, rng)) * rng.uniform(0.3, 0.7)
        image = Image.fromarray(background.astype(np.uint8))
        color = tuple(rng.integers(130, 256, 3).tolist())
        image.paste(color, mask=jitter_mask(masks[rng.integers(len(masks))], side, rng))
        yield image


def sample_digits(label, is_test, count, side, rng, gtsrb):
    """A handwritten digit on a black background, as in MNIST."""
    digits = load_digits()
    arrays = digits.images[digits.target == label]
    for array in rng.choice(arrays[:40] if is_test else arrays[40:], count):
        yield jitter_mask(Image.fromarray(np.pad(array * 15.9, 1).astype(np.uint8)), side, rng).convert("RGB")


SAMPLERS = {"signs": sample_signs, "photos": sample_photos, "letters": sample_letters, "digits": sample_digits}
CLASS_COUNTS = {"signs": 43, "photos": 13, "letters": 26, "digits": 10}


@functools.lru_cache(1)
def build_dataset(source, class_count, side, seed, gtsrb):
    """Return training and test images of a random subset of the classes of `source`."""
    rng = np.random.default_rng(seed)
    classes, splits = np.sort(rng.choice(CLASS_COUNTS[source], class_count, replace=False)), []
    for is_test, count in enumerate((TRAINING_IMAGES_PER_CLASS, TEST_IMAGES_PER_CLASS)):
        images = [each for label in classes for each in SAMPLERS[source](label, is_test, count, side, rng, gtsrb)]
        splits.append(LabelledImages(np.stack(images).transpose(0, 3, 1, 2), np.arange(class_count).repeat(count)))
    return splits


def save_dataset(dataset, directory):
    """Write a directory for each class."""
    for index, (image, label) in enumerate(zip(*dataset, strict=True)):
        (directory / f"{label:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(directory / f"{label:02}" / f"{index}.png", compress_level=1)
