"""The input images of `perturb`, and the file names of its outputs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from doorjamb.core.similarity import SSIM_WINDOW_SIZE
from doorjamb.datasets.file_scan import DirectoryScan, describe_multi_frame_files
from doorjamb.exceptions import InputError
from doorjamb.utils.files import JOB_FILE, expand_user_path, validate_utf8
from doorjamb.utils.image_io import convert_to_rgb, read_image, read_image_size

ImageSource = str | Path | Image.Image | np.ndarray | Tensor


@dataclass(frozen=True)
class InputImage:
    name: str
    source: Path | Image.Image
    size: tuple[int, ...]  # height, width
    output_name: str

    def load_image(self) -> Image.Image:
        image = read_image(self.source) if isinstance(self.source, Path) else self.source
        minima, maxima = zip(*image.getextrema(), strict=True)
        if min(minima) == max(maxima):
            raise InputError(f"{self.name} has one constant pixel value, so its correlation is undefined.")
        return image

    def compute_identifier(self) -> str:
        """Return the path of a file, or a hash of an in-memory image."""
        return self.name if isinstance(self.source, Path) else hashlib.sha256(self.source.tobytes()).hexdigest()


def collect_input_images(sources: Sequence[ImageSource | Sequence[ImageSource]]) -> tuple[list[InputImage], list[str]]:
    """Return each distinct image of `sources`, and notes on the files that were skipped."""
    notes: list[str] = []
    distinct: dict[object, Path | Image.Image] = {}
    for source in _expand_sources(sources, notes):
        distinct.setdefault(source.resolve() if isinstance(source, Path) else len(distinct), source)
    if not distinct:
        raise InputError("images: expected at least one image or a directory of images.")
    names = [
        validate_utf8(str(source)) if isinstance(source, Path) else f"image-{index}"
        for index, source in enumerate(distinct.values())
    ]
    images = []
    for name, source, output_name in zip(names, distinct.values(), _choose_output_names(names), strict=True):
        height, width = read_image_size(source) if isinstance(source, Path) else source.size[::-1]
        if min(height, width) < SSIM_WINDOW_SIZE:
            raise InputError(
                f"{name} is {width}×{height}, smaller than SSIM's {SSIM_WINDOW_SIZE}×{SSIM_WINDOW_SIZE} window."
            )
        images.append(InputImage(name, source, (height, width), output_name))
    notes += describe_multi_frame_files(source for source in distinct.values() if isinstance(source, Path))
    return images, notes


def _choose_output_names(input_names: list[str]) -> Iterator[str]:
    """Yield `<stem>.png`. A repeated stem gets a numeric suffix that is not another input's stem."""
    stems = [Path(name).stem for name in input_names]
    input_keys = {stem.casefold() for stem in stems}
    use_counts: dict[str, int] = {}
    for stem in stems:
        name = stem
        while name.casefold() in use_counts or (name != stem and name.casefold() in input_keys):
            use_counts[stem.casefold()] += 1
            name = f"{stem}-{use_counts[stem.casefold()]}"
        use_counts[name.casefold()] = 1
        yield f"{name}.png"


def _expand_sources(sources: Sequence, notes: list[str]) -> Iterator[Path | Image.Image]:
    """Flatten lists, batches and directories. Skipped files are described in `notes`."""
    for source in sources:
        if isinstance(source, list | tuple):
            yield from _expand_sources(source, notes)
        elif isinstance(source, Image.Image):
            yield convert_to_rgb(source.copy())
        elif isinstance(source, np.ndarray | Tensor):
            yield from _convert_array(source.numpy(force=True) if isinstance(source, Tensor) else source)
        elif (path := expand_user_path(source)).is_dir():
            scan = DirectoryScan(path)
            outputs = {file for file in scan.paths if file.parent != path and (file.parent / JOB_FILE).exists()}
            scan.record_skipped("image(s) in doorjamb's output directories", sorted(outputs))
            if len(outputs) == len(scan.paths):
                raise InputError(f"{path} contains no images. {' '.join(scan.describe_skipped())}")
            notes += scan.describe_skipped()
            yield from (file for file in scan.paths if file not in outputs)
        else:
            yield path


def _convert_array(array: np.ndarray) -> Iterator[Image.Image]:
    """Convert one image or a batch, with three channels first or last, of uint8 or of floats in [0, 1]."""
    batch = array[None] if array.ndim == 3 else array
    if batch.ndim != 4 or 3 not in (batch.shape[1], batch.shape[3]):
        raise InputError(f"images: an array of shape {array.shape} is not an RGB image or a batch of RGB images.")
    if batch.dtype != np.uint8:
        if not (batch.min() >= 0 and batch.max() <= 1):
            raise InputError(
                f"images: values range from {batch.min():g} to {batch.max():g}; expected floats in [0, 1] or uint8."
            )
        batch = np.rint(batch * 255).astype(np.uint8)
    return map(Image.fromarray, batch.transpose(0, 2, 3, 1) if batch.shape[1] == 3 else batch)
