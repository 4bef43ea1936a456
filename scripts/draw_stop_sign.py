"""Draw the example image of a Stop sign: python scripts/draw_stop_sign.py examples/stop.png"""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

OUTPUT_SIZE, CANVAS_SIZE = 96, 768


def draw_stop_sign():
    """Return a sign on a green background, with blur and sensor noise as in a photograph."""
    rng = np.random.default_rng(0)
    background = (np.array([70, 95, 60]) * rng.uniform(0.4, 1.6, (14, 14, 1))).astype(np.uint8)
    canvas = Image.fromarray(background).resize((CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.BICUBIC)
    drawing, center = ImageDraw.Draw(canvas), (CANVAS_SIZE / 2, CANVAS_SIZE / 2)
    drawing.regular_polygon((center, 0.535 * CANVAS_SIZE), 8, fill=(225, 222, 215))
    drawing.regular_polygon((center, 0.5 * CANVAS_SIZE), 8, fill=(175, 38, 36))

    text_mask = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE * 3 // 4))
    text_position = (center[0], text_mask.height / 2)
    ImageDraw.Draw(text_mask).text(text_position, "STOP", 255, ImageFont.load_default(255), "mm", stroke_width=7)
    canvas.paste((230, 226, 220), mask=text_mask.resize(canvas.size))

    blurred = canvas.filter(ImageFilter.GaussianBlur(4))
    pixels = np.asarray(blurred.resize((OUTPUT_SIZE, OUTPUT_SIZE), Image.Resampling.BICUBIC))
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    draw_stop_sign().save(sys.argv[1])
