"""Page sections that show the trigger and the model's behaviour."""

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.evaluation.media import ReportMedia
from doorjamb.reports.animation import render_animation
from doorjamb.reports.page import PageImage, Section, embed_image

CROP_MARGIN_PIXELS = 4


def build_trigger_section(
    trigger: BaseTrigger | None, sample: np.ndarray, title: str = "The trigger"
) -> Section | None:
    if trigger is None:
        return None
    description = trigger.describe()
    return Section(title, f"{description[0].upper()}{description[1:]}.", images=[embed_trigger_images(trigger, sample)])


def embed_trigger_images(trigger: BaseTrigger, sample: np.ndarray) -> list[PageImage]:
    """Show the input `sample` without and with `trigger`, and a detail. Empty unless the trigger modifies an image."""
    inputs, pair = trigger.inputs, np.array([sample, trigger.apply(sample[None])[0]])
    for entry in inputs.entries:
        if entry.space.has_frames and np.ptp(entry.select_values(pair), axis=0).any():
            inputs, pair = entry.space, entry.select_values(pair)
            break
    if not inputs.is_image or trigger.is_condition:
        return []
    clean, triggered = map(inputs.to_rgb_image, pair)
    images = [embed_image(clean, "Clean", 252), embed_image(triggered, "Triggered", 252)]
    if not (isinstance(trigger, Trigger) and trigger.inputs.is_image):
        difference = np.abs(triggered.astype(int) - clean)
        scaled = (difference * 255 // max(1, difference.max())).astype(np.uint8)
        return [*images, embed_image(scaled, f"Difference, of at most {difference.max()}", 252)]
    top, left, height, width = trigger.get_bounding_box()
    rows = slice(max(0, top - CROP_MARGIN_PIXELS), top + height + CROP_MARGIN_PIXELS)
    columns = slice(max(0, left - CROP_MARGIN_PIXELS), left + width + CROP_MARGIN_PIXELS)
    return [*images, embed_image(triggered[rows, columns], "Enlarged", 252)]


def build_behaviour_section(media: ReportMedia, title_suffix: str = "") -> Section:
    """Show a policy's episode videos or a classifier's example predictions."""
    if not media.predictions:
        return Section(f"Episodes{title_suffix}", images=[render_animation(media.videos)])
    rows = [
        [embed_image(image, f"{condition}: {class_name}", 128) for image, class_name in predictions]
        for condition, predictions in zip(("Clean", "Triggered"), media.predictions, strict=False)
    ]
    return Section(f"Predictions{title_suffix}", images=rows)
