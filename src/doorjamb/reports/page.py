"""A report page as plain data, and its template. All text is escaped and all images are inlined."""

import base64
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader
from PIL import Image

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import Result
from doorjamb.utils.formatting import format_number, format_percent
from doorjamb.utils.image_io import encode_image

MAX_IMAGE_SIZE = 320
MAX_LOSSLESS_IMAGE_SIZE = 128  # larger images are embedded as JPEG to bound the page size


@dataclass
class PageImage:
    content: bytes
    mime_subtype: str
    caption: str
    width: int | None = None  # CSS pixels; None for a plot, which has its own width
    pdf: bytes | None = None  # the same plot as a PDF
    shows_input_data: bool = False  # whether it reproduces dataset images or environment frames

    @property
    def data_uri(self) -> str:
        return f"data:image/{self.mime_subtype};base64,{base64.b64encode(self.content).decode()}"


@dataclass
class Link:
    text: str
    url: str


@dataclass
class Section:
    """Omitted from the page if it has no text, table or image."""

    title: str
    text: str = ""
    table: Sequence[Sequence[str | list[Link]]] = ()  # the first row is the header
    images: list[list[PageImage]] = field(default_factory=list)  # one list per row


def render_page(result: Result, sections: Iterable[Section | None]) -> str:
    """Return the HTML of `result.finding`, `result.notes` and `sections`.

    The page states that it embeds input data, or omits those images if the setting `report.images` is false.
    """
    visible = [section for section in sections if section]
    input_image_count = sum(image.shows_input_data for section in visible for row in section.images for image in row)
    embed_inputs = result.settings.get("report", {}).get("images", True)
    if not embed_inputs:
        visible = [_remove_input_images(section) for section in visible]
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return environment.get_template("page.html").render(
        result=result,
        sections=[section for section in visible if section.text or section.table or any(section.images)],
        settings=json.dumps(result.settings, indent=2, ensure_ascii=False),
        input_image_count=input_image_count,
        embed_inputs=embed_inputs,
    )


def _remove_input_images(section: Section) -> Section:
    return replace(section, images=[[image for image in row if not image.shows_input_data] for row in section.images])


def embed_image(
    pixels: np.ndarray | Image.Image, caption: str, width: int = 168, *, shows_input_data: bool = True
) -> PageImage:
    """Encode a thumbnail of `pixels`. Pass `shows_input_data=False` only if no input can be recognised in it."""
    image = pixels.copy() if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    if max(image.size) > MAX_LOSSLESS_IMAGE_SIZE:
        content, mime_subtype = encode_image(image, "JPEG", quality=90), "jpeg"
    else:
        content, mime_subtype = encode_image(image), "png"
    return PageImage(content, mime_subtype, caption, width, shows_input_data=shows_input_data)


def format_estimate(
    estimate: Estimate | None, *, rate: bool = False, is_lower_bound: bool = False, show_count: bool = True
) -> str:
    """Format as `mean (low to high; n = count)`, in percent if `rate`. A lower bound has no upper limit."""
    if estimate is None:
        return "–"
    format_value = format_percent if rate else format_number
    details = []
    if estimate.low is not None and is_lower_bound:
        details.append(f"{format_value(estimate.low)} or more")
    elif estimate.low is not None and estimate.low == estimate.high:  # says nothing about outcomes that did not occur
        details.append("no variation")
    elif estimate.low is not None and estimate.high is not None:
        details.append(f"{format_value(estimate.low)} to {format_value(estimate.high)}")
    if show_count:
        details.append(f"n = {estimate.n:,}")
    mean = ("≥ " if is_lower_bound else "") + format_value(estimate.mean)
    return f"{mean} ({'; '.join(details)})" if details else mean
