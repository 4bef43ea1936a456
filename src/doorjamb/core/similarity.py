"""Correlation and SSIM, the two measures of imperceptibility.

SSIM is the mean of the full map, borders included, over the RGB channels, with a Gaussian window of σ 1.5.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

SIGMA, RADIUS = 1.5, 5
SSIM_WINDOW_SIZE = 2 * RADIUS + 1
C1, C2 = 0.01**2, 0.03**2
TILE_SIZE = 128


@lru_cache(maxsize=512)
def build_window_matrix(side: int) -> Tensor:
    """Return the Gaussian window along one axis, with mirrored borders, as a symmetric [side, side] matrix."""
    taps = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
    sources = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(side), RADIUS, "symmetric"), SSIM_WINDOW_SIZE)
    matrix = np.zeros((side, side))
    np.add.at(matrix, (np.arange(side)[:, None], sources), taps / taps.sum())
    return torch.from_numpy(matrix)


class SeparableFilter:
    """A linear map of images that acts on rows and on columns. The matrices may differ from image to image."""

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        self.rows, self.columns = rows, columns

    def __call__(self, images: Tensor) -> Tensor:
        return self.rows @ (images @ self.columns.mT)


def compute_ssim_map(x: Tensor, y: Tensor, window: SeparableFilter) -> Tensor:
    """Return the SSIM at each pixel of images in [0, 1] with shape [..., height, width]."""
    mean_x, mean_y, squares, product = window(torch.stack([x, y, x * x + y * y, x * y]))
    mean_squares, mean_product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
    luminance = (2 * mean_product + C1) / (mean_squares + C1)
    return luminance * (2 * (product - mean_product) + C2) / (squares - mean_squares + C2)


def compute_batch_correlation(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """Return the correlation of each pair in [N, channels, height, width], over the pixels where `mask` is 1."""
    axes = (1, 2, 3)
    count = mask.expand_as(x).sum(axes, keepdim=True)
    x, y = ((images - (images * mask).sum(axes, keepdim=True) / count) * mask for images in (x, y))
    return (x * y).sum(axes) / ((x * x).sum(axes) * (y * y).sum(axes)).sqrt().clamp(min=1e-20)


def compute_ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Return the SSIM of two uint8 [channels, height, width] images. Tiling keeps time linear and memory bounded."""
    total = 0.0
    for top in range(0, first.shape[1], TILE_SIZE):
        for left in range(0, first.shape[2], TILE_SIZE):
            top_padding, left_padding = min(top, RADIUS), min(left, RADIUS)
            padded = np.s_[
                :, top - top_padding : top + TILE_SIZE + RADIUS, left - left_padding : left + TILE_SIZE + RADIUS
            ]
            x, y = (torch.from_numpy(image[padded] / 255) for image in (first, second))
            values = compute_ssim_map(
                x, y, SeparableFilter(build_window_matrix(x.shape[1]), build_window_matrix(x.shape[2]))
            )
            total += float(values[:, top_padding:, left_padding:][:, :TILE_SIZE, :TILE_SIZE].sum())
    return total / first.size


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation over all values of two uint8 images, or 0 if either is constant."""
    n = first.size
    sum_x, sum_y = int(first.sum(dtype=np.int64)), int(second.sum(dtype=np.int64))
    xy, xx, yy = (
        int(np.einsum("chw,chw->", a, b, dtype=np.int64))
        for a, b in ((first, second), (first, first), (second, second))
    )
    variance_product = (n * xx - sum_x**2) * (n * yy - sum_y**2)
    return (n * xy - sum_x * sum_y) / variance_product**0.5 if variance_product else 0.0
