"""Matplotlib plots, as SVG and PDF."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.reports.page import PageImage

PLOT_COLORS = ("#2f6db5", "#d1495b", "#9fb3c8", "#edae49", "#3d9970", "#7a5195")
PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": ["DejaVu Sans"],
    "svg.fonttype": "path",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={PLOT_COLORS})",
    "legend.frameon": False,
}
LEGEND_OUTSIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1)}


@contextmanager
def create_plot(
    images: list[PageImage], caption: str, columns: int = 1, height: float = 3, pdf: bool = False, **margins: float
) -> Iterator[Any]:
    """Yield `columns` axes, then append the plot to `images`. Fixed `margins` skip the layout and halve the time.

    Text is drawn as outlines. If no installed font has one of its characters, the SVG keeps it as text for the
    reader's browser to draw, and the PDF shows that character's code point.
    """
    import matplotlib
    from matplotlib.figure import Figure

    from doorjamb.reports.fonts import apply_fallback_fonts, escape_characters

    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")  # handled below
        figure, buffer = Figure((9, height), layout=None if margins else "constrained"), io.BytesIO()
        yield figure.subplots(1, columns, gridspec_kw=margins)
        fallback_families, missing_characters = apply_fallback_fonts(figure)
        if missing_characters:
            matplotlib.rcParams["svg.fonttype"] = "none"
        if fallback_families:
            matplotlib.rcParams["pdf.fonttype"] = 3  # Type 42 cannot embed OpenType outlines
        figure.savefig(buffer, format="svg")
        images.append(PageImage(buffer.getvalue(), "svg+xml", caption))
        if pdf:
            escape_characters(figure, missing_characters)
            if not missing_characters:
                figure.set_layout_engine("none")  # saving the SVG computed the layout
            figure.savefig(buffer := io.BytesIO(), format="pdf")
            images[-1].pdf = buffer.getvalue()


def plot_learning_curves(
    curves: Mapping[str, Sequence[tuple[int, float]]], x_label: str, y_label: str
) -> list[PageImage]:
    images: list[PageImage] = []
    if curves := {name: points for name, points in curves.items() if points}:
        with create_plot(images, f"{y_label} during training") as axes:
            for name, points in curves.items():
                axes.plot(*zip(*points, strict=True), label=name, marker="." if len(points) < 30 else None)
            axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.legend()
    return images


def plot_action_histogram(labels: Sequence[str], series: Mapping[str, Sequence[Estimate]]) -> list[PageImage]:
    images: list[PageImage] = []
    if not (series := {name: frequencies for name, frequencies in series.items() if frequencies}):
        return images
    with create_plot(images, "The frequency of each action, with 95% confidence intervals") as axes:
        positions, bar_width = np.arange(len(labels)), 0.8 / len(series)
        for index, (name, frequencies) in enumerate(series.items()):
            means, errors = compute_error_bars(frequencies)
            offset = (index - (len(series) - 1) / 2) * bar_width
            axes.bar(positions + offset, means, bar_width, yerr=errors, label=name, error_kw={"lw": 0.7})
        stride = 1 + len(labels) // 30
        rotation = {"rotation": 45, "ha": "right"} if len(labels) > 10 else {}
        axes.set_xticks(positions[::stride], labels[::stride], **rotation)
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.legend(**LEGEND_OUTSIDE)
    return images


def compute_error_bars(estimates: Sequence[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means [n] and their distances to the bounds [2, n], which are NaN where there is no interval."""
    low, mean, high = np.array([(estimate.low, estimate.mean, estimate.high) for estimate in estimates], float).T
    return mean, np.abs([mean - low, high - mean])
