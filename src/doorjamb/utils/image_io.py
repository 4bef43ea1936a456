"""Decoding image files to 8-bit RGB, resizing and encoding."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from doorjamb.exceptions import InputError

SUFFIXES_BY_FORMAT = {
    "PNG": (".png", ".apng"),
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
MULTI_FRAME_SUFFIXES = frozenset({".apng", ".webp", ".tif", ".tiff", ".gif", ".avif"})
COLOR_SPACE_KEYS = ("icc_profile", "gamma", "chromaticity")  # of `Image.info`
MAX_PIXELS = 64_000_000
FLOAT_TOLERANCE = 1e-3
MIN_16_BIT_PEAK = 16  # in 8-bit levels; below it, a 16-bit file probably holds unscaled 8-bit or 12-bit data


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` and check its size. Decoding errors inside the block become an `InputError` that names it."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=tuple(SUFFIXES_BY_FORMAT)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"it has {image.width}×{image.height} pixels; the limit is {MAX_PIXELS:,}.")
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{path} cannot be read as an image: it is damaged, or its file format or pixel format, such as "
            f"floating-point colour, is unsupported. The file formats are {', '.join(SUFFIXES_BY_FORMAT)}."
        ) from error
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def read_image(path: Path, *, alpha: bool = False) -> Image.Image:
    with open_image(path) as image:
        return convert_to_rgb(image, alpha=alpha)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width after EXIF orientation."""
    with open_image(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if is_transposed else image.size[::-1]


def has_multiple_frames(path: Path) -> bool:
    if path.suffix.lower() not in MULTI_FRAME_SUFFIXES:
        return False
    with open_image(path) as image:
        return getattr(image, "is_animated", False)


def convert_to_rgb(image: Image.Image, *, alpha: bool = False) -> Image.Image:
    """Convert to upright 8-bit RGB, composited on white, or to RGBA if `alpha` is set.

    RGB values stay as stored, which is what standard loaders give a model, and `info` keeps only their colour space.
    Greyscale and CMYK images that have an ICC profile are converted to sRGB.
    """
    is_16_bit_color = ";16" in str(getattr(image, "tile", "")) and image.mode in ("RGB", "RGBA")
    is_16_bit_color &= image.format in ("PNG", "TIFF")
    ImageOps.exif_transpose(image, in_place=True)
    color_space = {key: image.info[key] for key in COLOR_SPACE_KEYS if image.info.get(key)}
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_scale_to_uint8(image))
    elif is_16_bit_color:  # Pillow has already dropped the low bytes
        _validate_16_bit_peak(np.asarray(image)[..., :3].max())
    transparency = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode in ("1", "L", "LA", "CMYK", "LAB"):
        image, color_space = _convert_to_srgb(image, color_space.get("icc_profile")), {}
    image = image.convert("RGBA" if alpha or transparency else "RGB")
    if transparency:
        image.putalpha(transparency)
        if not alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.info = dict(color_space.items())
    return image


def _scale_to_uint8(image: Image.Image) -> np.ndarray:
    """Scale a float or 16-bit greyscale image, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    value_range = f"values from {values.min():g} to {values.max():g}"
    if image.mode == "F":
        if not (values.min() >= -FLOAT_TOLERANCE and values.max() <= 1 + FLOAT_TOLERANCE):
            raise InputError(f"its pixel format is float32 with {value_range}; expected 0 to 1. Convert it to 8 bits.")
        scaled = values * 255
    elif image.mode == "I" and image.format != "PPM":  # Pillow opens a 16-bit PGM as int32
        raise InputError(
            f"its pixel format is int32 or int16, with {value_range} and no defined white level. Convert it to 8 bits."
        )
    else:
        (bit_depth,) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))
        scaled = values / ((2**bit_depth - 1) / 255)
        if scaled.any():
            _validate_16_bit_peak(scaled.max())
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _validate_16_bit_peak(peak: float) -> None:
    if peak < MIN_16_BIT_PEAK:
        raise InputError(
            "its pixel format is uint16, but no value exceeds 1/16 of 65535, so it would decode as almost black. "
            "Scale it to the full range, or convert it to 8 bits."
        )


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not profile or image.mode == "LAB":
        return image.convert("RGB")
    try:
        source_profile = ImageCms.getOpenProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source_profile.profile.xcolor_space.strip())
        if mode != ("CMYK" if image.mode == "CMYK" else "L"):  # viewers ignore a profile for another colour space
            return image.convert("RGB")
        srgb_profile = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image.convert(mode), source_profile, srgb_profile, outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise InputError(f"its ICC profile is invalid: {error}.") from error
    assert converted
    return converted


def resize_to_array(
    image: Image.Image, size: tuple[int, ...], box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """Resize `image`, or its `box` (x1, y1, x2, y2), with Pillow's bicubic filter to uint8 [3, height, width]."""
    if box and all(float(edge).is_integer() for edge in box):
        image, box = image.crop(box), None
    return np.array(image.resize((size[1], size[0]), Image.Resampling.BICUBIC, box)).transpose(2, 0, 1)


def encode_image(image: Image.Image, image_format: str = "PNG", **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_png_with_color_space(image: Image.Image, original: Image.Image) -> bytes:
    """Encode `image` with the ICC profile, gamma and chromaticities of `original`, so that both display alike."""
    chunks = PngImagePlugin.PngInfo()
    for chunk_type, key in ((b"gAMA", "gamma"), (b"cHRM", "chromaticity")):
        if key in original.info:
            chunks.add(chunk_type, np.rint(np.multiply([original.info[key]], 100_000)).astype(">u4").tobytes())
    return encode_image(image, compress_level=1, pnginfo=chunks, icc_profile=original.info.get("icc_profile"))
