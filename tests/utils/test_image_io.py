import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from doorjamb import InputError
from doorjamb.utils.image_io import encode_png_with_color_space, read_image

GREY = np.add.outer(np.arange(30) * 4, np.arange(40) * 3).astype(np.uint8)


def test_read_image_decodes_pixel_formats():
    upright = Image.fromarray(GREY).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("rotated.JPG", exif=exif, quality=100)
    upright.convert("CMYK").save("cmyk.jpg", quality=100)
    for suffix in ("ppm", "webp", "avif", "jp2"):
        upright.save(f"rgb.{suffix}", lossless=True, quality=100)
    for mode in ("L", "LA", "RGBA"):
        upright.convert(mode).save(f"{mode}.png")
    upright.convert("L").convert("P").save("palette.png")
    for suffix in ("png", "tif", "pgm"):
        Image.fromarray(GREY.astype(np.uint16) * 257).save(f"uint16.{suffix}")
    Image.fromarray(GREY.astype(np.float32) / 255).save("float32.tif")
    for path in Path().iterdir():
        assert np.abs(np.array(read_image(path), int) - np.array(upright)).max() <= 2, path


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint16"])
def test_read_image_rejects_undefined_value_range(dtype):
    Image.fromarray(GREY.astype(dtype)).save("image.tif")
    with pytest.raises(InputError, match=rf"image\.tif.*pixel format is {dtype}"):
        read_image(Path("image.tif"))


def test_read_image_scales_or_rejects_deep_color():
    rgb = np.dstack([GREY] * 3)
    tifffile.imwrite("scaled.tif", rgb.astype(np.uint16) * 257)
    assert (np.array(read_image(Path("scaled.tif"))) == rgb).all()
    for dtype in ("uint16", "float32"):
        tifffile.imwrite("unscaled.tif", rgb.astype(dtype), photometric="rgb")
        with pytest.raises(InputError, match="pixel format"):
            read_image(Path("unscaled.tif"))


def test_read_image_composites_transparency_on_white():
    Image.new("LA", (2, 2), (0, 51)).save("image.png")
    assert read_image(Path("image.png")).getpixel((0, 0)) == (204, 204, 204)
    assert read_image(Path("image.png"), alpha=True).getpixel((0, 0)) == (0, 0, 0, 51)


def test_read_image_applies_greyscale_profile():
    # A linear greyscale profile: the header and white point of sRGB, and an empty tone curve, which is the identity.
    header = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[:128])
    header[:4], header[16:20] = (156).to_bytes(4), b"GRAY"
    profile = bytes(header) + (1).to_bytes(4) + b"kTRC" + (144).to_bytes(4) + (12).to_bytes(4) + b"curv" + bytes(8)
    Image.new("L", (2, 2), 128).save("linear.png", icc_profile=profile)
    image = read_image(Path("linear.png"))
    assert image.getpixel((0, 0)) == pytest.approx((188, 188, 188), abs=1) and not image.info


def test_encode_png_keeps_gamma_and_chromaticities():
    original = Image.new("RGB", (2, 2))
    original.info = {"gamma": 1.0, "chromaticity": (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)}
    assert Image.open(io.BytesIO(encode_png_with_color_space(Image.new("RGB", (2, 2)), original))).info == original.info
