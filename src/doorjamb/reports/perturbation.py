"""The summary, terminal output and page of `perturb`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from doorjamb.core.results.perturb import PerturbedImage, PerturbResult
from doorjamb.reports.page import MAX_IMAGE_SIZE, PageImage, Section, embed_image, format_estimate, render_page
from doorjamb.reports.plots import create_plot
from doorjamb.reports.text_tables import align_columns
from doorjamb.utils.formatting import format_percent

MAX_SHOWN_IMAGES, MAX_PAGE_ROWS, MAX_TERMINAL_ROWS = 8, 500, 10
IMAGE_WIDTH = 192


def summarize_perturbation(result: PerturbResult) -> str:
    total = result.fooled.n
    fooled, imperceptible = (round(rate.mean * total) for rate in (result.fooled, result.fooled_imperceptibly))
    skipped = len(result.images) - total
    return (
        f"{result.method} fools the classifier on {fooled:,} of {total:,} image(s), {imperceptible:,} of them "
        f"imperceptibly; the median SSIM is {np.median([image.ssim for image in result.images]):.4f}"
        + (f" ({skipped:,} more already met the criterion)." if skipped else ".")
    )


def format_perturbation_lines(result: PerturbResult) -> list[str]:
    return align_columns(_build_image_table(result, MAX_TERMINAL_ROWS))


def render_perturbation_page(result: PerturbResult, pairs: Iterable[tuple[Image.Image, Image.Image]]) -> str:
    """Return the HTML page. `pairs` has the original and the perturbed image of the first entries of `result`."""
    settings = result.settings["perturb"]
    text = (
        f"Fooled: {format_estimate(result.fooled, rate=True)}. "
        f"Fooled with correlation ≥ {settings['min_correlation']} and "
        f"SSIM ≥ {settings['min_ssim']}: {format_estimate(result.fooled_imperceptibly, rate=True)}. "
        "Both are judged on the saved PNG."
        + (f" The first {MAX_PAGE_ROWS} are listed; result.json has all." if len(result.images) > MAX_PAGE_ROWS else "")
    )
    rows = [_embed_comparison(image, *pair, result.classes) for image, pair in zip(result.images, pairs, strict=False)]
    traced = next(
        (image for image in result.images if image.trace and image.label != image.predicted), result.images[0]
    )
    sections = [
        Section("Images", images=rows),
        Section("Iterations", images=[_plot_trace(traced, result.classes, settings)]) if traced.trace else None,
        Section("Results", text, _build_image_table(result, MAX_PAGE_ROWS)),
    ]
    return render_page(result, sections)


def _build_image_table(result: PerturbResult, max_rows: int) -> list[list[str]]:
    header = ["Image", "Before", "After", "Fooled", "Imperceptible", "SSIM", "Correlation"]
    return [header] + [
        [
            Path(image.output).name,
            result.classes[image.label],
            f"{result.classes[image.predicted]} ({format_percent(image.confidence)})",
            ("yes" if image.fooled else "no")
            + (f" ({format_percent(image.success_rate.mean)} of calls)" if image.success_rate else ""),
            "yes" if image.imperceptible else "no",
            f"{image.ssim:.4f}",
            f"{image.correlation:.4f}",
        ]
        for image in result.images[:max_rows]
    ]


def _embed_comparison(
    image: PerturbedImage, original: Image.Image, perturbed: Image.Image, classes: list[str]
) -> list[PageImage]:
    """Return thumbnails of the original, the perturbed image and their amplified difference."""
    for thumbnail in (original := original.copy(), perturbed := perturbed.copy()):
        thumbnail.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    difference = np.asarray(perturbed, float) - np.asarray(original, float)
    scale = max(2, int(127 / max(1, np.percentile(np.abs(difference), 99.5))))
    amplified = (128 + scale * difference).clip(0, 255).astype(np.uint8)
    caption = f"Result: {classes[image.predicted]}, {format_percent(image.confidence)}; SSIM {image.ssim:.4f}"
    return [
        embed_image(original, f"{Path(image.input).name}: {classes[image.label]}", IMAGE_WIDTH),
        embed_image(perturbed, caption, IMAGE_WIDTH),
        embed_image(amplified, f"Difference, amplified {scale} times", IMAGE_WIDTH),
    ]


def _plot_trace(image: PerturbedImage, classes: list[str], settings: dict) -> list[PageImage]:
    plots: list[PageImage] = []
    top_classes = [dict(iteration.top5) for iteration in image.trace]
    caption = f"{Path(image.input).name} at each iteration; dotted lines are the imperceptibility bounds"
    with create_plot(plots, caption, 3, left=0.06, right=0.99, bottom=0.16, top=0.9) as (left, middle, right):
        for index in list(dict.fromkeys([image.label, *top_classes[-1]]))[:5]:
            left.plot([top.get(index, np.nan) for top in top_classes], label=f"{index}: {classes[index]:.32}")
        left.set(title="Top five classes", xlabel="Iteration", ylabel="Probability", ylim=(0, 1.45), yticks=(0, 0.5, 1))
        left.legend(loc="upper right", fontsize=7)
        middle.plot([iteration.cost for iteration in image.trace])
        middle.set(title="Cost", xlabel="Iteration")
        for name, key in (("Correlation", "correlation"), ("SSIM", "ssim")):
            (line,) = right.plot([getattr(iteration, key) for iteration in image.trace], label=name)
            right.axhline(settings[f"min_{key}"], color=line.get_color(), linestyle=":")
        right.set(title="Similarity to the original", xlabel="Iteration")
        right.legend(loc="best", fontsize=7)
    return plots
