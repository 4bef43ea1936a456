"""Episode videos side by side, as one animated GIF."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from doorjamb.evaluation.video import Video
from doorjamb.reports.page import PageImage
from doorjamb.utils.image_io import encode_image

GAP_PIXELS, HEADER_PIXELS, MIN_FRAME_PIXELS = 8, 18, 168
FRAME_MILLISECONDS, LAST_FRAME_MILLISECONDS = 40, 1500


def render_animation(videos: Sequence[Video]) -> list[PageImage]:
    """Combine the clean and the triggered video, if they have frames. The shorter one repeats its last frame."""
    if not videos or not all(video.frames for video in videos):
        return []
    first_frame = videos[0].frames[0]
    scale = max(1, MIN_FRAME_PIXELS // max(first_frame.size))
    width, height = first_frame.width * scale, first_frame.height * scale
    is_grayscale = first_frame.convert("L").convert("RGB") == first_frame
    canvas_size = (len(videos) * (width + GAP_PIXELS) - GAP_PIXELS, height + HEADER_PIXELS)
    font, frames = ImageFont.load_default(12), []
    for step in range(max(len(video.frames) for video in videos)):
        canvas = Image.new("L" if is_grayscale else "RGB", canvas_size, "black")
        for column, (video, title) in enumerate(zip(videos, ("clean", "triggered"), strict=False)):
            index, left = min(step, len(video.frames) - 1), column * (width + GAP_PIXELS)
            canvas.paste(video.frames[index].resize((width, height), Image.Resampling.NEAREST), (left, HEADER_PIXELS))
            ImageDraw.Draw(canvas).text((left + 2, 2), f"{title}, score {video.returns[index]:.0f}", "white", font)
        frames.append(canvas if is_grayscale else canvas.quantize(64, Image.Quantize.FASTOCTREE))
    durations = [FRAME_MILLISECONDS] * (len(frames) - 1) + [LAST_FRAME_MILLISECONDS]
    gif = encode_image(
        frames[0], "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=False
    )
    caption = "The start of one episode" + (", without and with the trigger" if len(videos) > 1 else "")
    return [PageImage(gif, "gif", caption, frames[0].width * (2 if width <= 200 else 1), shows_input_data=True)]
